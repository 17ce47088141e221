"""Granite, dense and with experts, where every layer is an attention layer."""

import re

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.gguf.architectures.llama import LlamaLocator
from nanoserve.worker.loading.gguf.architectures.shared import Fields, expert_counts, shared_fields
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.tensor_names import PROJECTIONS, TensorLocation

# The converter writes these for every Granite 4.0, even if none of its layers is a mamba layer.
_MAMBA_KEYS = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"
_SHARED_MLP = re.compile(rf"model\.layers\.(\d+)\.shared_mlp\.({'|'.join(PROJECTIONS)})\.weight")


def granite(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    """The converter's three names for Granite do not match its four families, but the keys do."""
    _refuse_mamba_layers(keys)
    fields = shared_fields(keys, tensors)
    has_experts = bool(keys.get("expert_count"))
    shared_size = keys.read_optional("expert_shared_feed_forward_length", int)
    mamba_sizes = [keys.get(f"ssm.{key}") for key in _MAMBA_KEYS]
    has_rope = keys.read("rope.scaling.finetuned", bool, True)  # llama.cpp's switch for RoPE
    fields |= {
        "embedding_multiplier": keys.read_optional("embedding_scale", float) or 1.0,
        "attention_multiplier": keys.read("attention.scale", float, fields["head_dim"] ** -0.5),
        "residual_multiplier": keys.read_optional("residual_scale", float) or 1.0,
        "logits_scaling": keys.read_optional("logit_scale", float) or 1.0,
        "shared_intermediate_size": shared_size,
    }
    if has_experts:
        fields |= expert_counts(keys)
    else:
        fields["shared_intermediate_size"] = shared_size or fields["intermediate_size"]

    if any(mamba_sizes) or not has_rope:
        return fields | {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "layer_types": ["attention"] * fields["num_hidden_layers"],
            "position_embedding_type": "rope" if has_rope else "nope",
        }
    if has_experts:
        family = "GraniteMoeSharedForCausalLM" if shared_size else "GraniteMoeForCausalLM"
        return fields | {"architectures": [family]}
    has_mlp_bias = "blk.0.ffn_down.bias" in tensors
    return fields | {"architectures": ["GraniteForCausalLM"], "mlp_bias": has_mlp_bias}


def _refuse_mamba_layers(keys: ArchitectureKeys) -> None:
    """A hybrid model has a count of KV heads for each layer, which is 0 for a mamba layer."""
    counts = keys.get("attention.head_count_kv")
    if isinstance(counts, list) and 0 in counts:
        problem = f"layer {counts.index(0)} is a mamba layer"
        message = f"{problem}, and only attention layers are supported; choose another model"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)


class GraniteLocator(LlamaLocator):
    """Granite's shared MLP is stored as a shared expert, or as the MLP if there are no experts."""

    def locate(self, name: str) -> TensorLocation:
        if mlp := _SHARED_MLP.fullmatch(name):
            suffix = "_shexp" if self._config.get("num_local_experts") else ""
            return TensorLocation(f"blk.{mlp[1]}.ffn_{PROJECTIONS[mlp[2]]}{suffix}.weight")
        return super().locate(name)
