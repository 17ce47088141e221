"""Gemma 4, dense and with experts. Unlike the earlier Gemmas, it has no shifted norms."""

import re
from dataclasses import replace
from typing import ClassVar

import numpy as np
from gguf import GGMLQuantizationType

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.gguf.architectures.shared import (
    Fields,
    expert_counts,
    read_layer_count,
    shared_fields,
    window_layer_types,
)
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.rope import DEFAULT_THETA
from nanoserve.worker.loading.gguf.tensor_names import TensorLocation, TensorLocator, layer_of

_KV_HEADS = "attention.head_count_kv"
_KV_TENSOR = re.compile(r"\.attn_(k|v|k_norm)\.")
_NO_ROTATION = 1e20  # The converter stops a pair from rotating by dividing its frequency by 1e30.


def gemma4(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    num_layers = read_layer_count(keys, tensors)
    window = keys.read("attention.sliding_window", int)
    layer_types = window_layer_types(keys, num_layers, window, usual_period=6)
    num_shared_layers = keys.read_optional("attention.shared_kv_layers", int) or 0
    if num_shared_layers >= num_layers:
        raise keys.refusal("attention.shared_kv_layers")
    own_kv_layers = range(num_layers - num_shared_layers)

    kv_heads = _read_kv_heads(keys, layer_types)
    intermediate_size, is_double_wide = _read_mlp_size(keys, num_layers, len(own_kv_layers))
    fields = shared_fields(keys, tensors, intermediate_size, kv_heads["sliding_attention"])
    # The usual keys describe the layers with full attention, and transformers' the others.
    full_head_size = fields["head_dim"]
    head_size = keys.read("attention.key_length_swa", int)
    keys.expect("attention.value_length_swa", head_size)
    keys.expect("rope.dimension_count_swa", head_size)
    keys.expect("rope.dimension_count", full_head_size)
    full_layers = [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
    full_sizes = {"head_dim": full_head_size, "num_key_value_heads": kv_heads["full_attention"]}
    window_theta = keys.read("rope.freq_base_swa", float, DEFAULT_THETA)
    fields |= {
        "architectures": ["Gemma4ForCausalLM"],
        "hidden_activation": "gelu_pytorch_tanh",
        "head_dim": head_size,
        "per_layer_config": {str(layer): full_sizes for layer in full_layers},
        "layer_types": layer_types,
        "sliding_window": window,
        "rope_parameters": {
            "full_attention": _proportional_rope(keys, fields["rope_parameters"], full_head_size),
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
        },
        "attention_k_eq_v": any(
            f"blk.{layer}.attn_k.weight" in tensors and f"blk.{layer}.attn_v.weight" not in tensors
            for layer in own_kv_layers
        ),
        "num_kv_shared_layers": num_shared_layers,
        "use_double_wide_mlp": is_double_wide,
        "final_logit_softcapping": keys.read_optional("final_logit_softcapping", float),
    }
    return fields | _per_layer_embeddings(keys, tensors) | _experts(keys, tensors)


def _read_kv_heads(keys: ArchitectureKeys, layer_types: list[str]) -> dict[str, int]:
    """Returns the number for each type of layer."""
    counts = keys.read_by_layer(_KV_HEADS, len(layer_types))
    by_type = dict.fromkeys(("sliding_attention", "full_attention"), counts[0])
    by_type.update(zip(layer_types, counts, strict=True))
    if counts != [by_type[kind] for kind in layer_types]:
        raise keys.refusal(_KV_HEADS)
    return by_type


def _read_mlp_size(keys: ArchitectureKeys, num_layers: int, first_shared: int) -> tuple[int, bool]:
    """Returns the MLPs' size, and whether the layers that share a KV cache have twice that."""
    sizes = keys.read_by_layer("feed_forward_length", num_layers)
    is_double_wide = sizes[-1] != sizes[0]
    shared_size = 2 * sizes[0] if is_double_wide else sizes[0]
    if sizes != [sizes[0]] * first_shared + [shared_size] * (num_layers - first_shared):
        raise keys.refusal("feed_forward_length")
    return sizes[0], is_double_wide


def _proportional_rope(keys: ArchitectureKeys, stored: Fields, head_size: int) -> Fields:
    """The file has a divisor for each pair of a head, which is 1 for the pairs that rotate."""
    if stored["rope_type"] != "default":
        raise keys.refusal("rope.scaling.type")
    divisors = stored.get("frequency_factors", [])
    num_rotated = divisors.count(1)
    others_stand_still = all(each > _NO_ROTATION for each in divisors[num_rotated:])
    if 2 * len(divisors) != head_size or not others_stand_still:
        problem = "tensor rope_freqs.weight is missing, or does not describe a proportional RoPE"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; convert the model again")
    return {
        "rope_type": "proportional",
        "rope_theta": stored["rope_theta"],
        "partial_rotary_factor": num_rotated / len(divisors),
    }


def _per_layer_embeddings(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    size = keys.read_optional("embedding_length_per_layer_input", int) or 0
    table = tensors.get("per_layer_token_embd.weight")
    if size and table is None:
        problem = "tensor per_layer_token_embd.weight is missing"
        message = f"{problem}; use a file that was converted without --no-ple"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    return {
        "hidden_size_per_layer_input": size,
        "vocab_size_per_layer_input": (table or tensors["token_embd.weight"]).shape[0],
    }


def _experts(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    """A dense model may have the experts' keys too, so the tensors decide."""
    if "blk.0.ffn_gate_inp.weight" not in tensors:
        keys.allow("expert_count", "expert_used_count", "expert_feed_forward_length")
        return {"enable_moe_block": False}
    counts = expert_counts(keys)
    return counts | {
        "enable_moe_block": True,
        "num_experts": counts["num_local_experts"],
        "top_k_experts": counts["num_experts_per_tok"],
        "moe_intermediate_size": keys.read("expert_feed_forward_length", int),
    }


class Gemma4Locator(TensorLocator):
    """Finds Gemma 4's scales, and knows that its heads differ by layer."""

    _RENAMED: ClassVar = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def locate(self, name: str) -> TensorLocation:
        location = super().locate(name)
        if name.endswith(".per_expert_scale"):
            # For NVFP4 the same tensor is the weights' own scale, so they have it already.
            stack = self._tensors.get(location.name.removesuffix("scale") + "weight")
            if stack and stack.type == GGMLQuantizationType.NVFP4:
                return replace(location, restore=np.ones_like)
        return location

    def is_needed(self, stored_name: str) -> bool:
        """Google's checkpoints have keys and values even for the layers that share another's."""
        first_shared = self._config["num_hidden_layers"] - self._config["num_kv_shared_layers"]
        is_shared = (layer_of(stored_name) or 0) >= first_shared
        return not (is_shared and _KV_TENSOR.search(stored_name))

    def _qkv_rows(self, layer: int) -> tuple[int, int]:
        sizes = {**self._config, **self._config["per_layer_config"].get(str(layer), {})}
        head_size = sizes["head_dim"]
        return sizes["num_attention_heads"] * head_size, sizes["num_key_value_heads"] * head_size
