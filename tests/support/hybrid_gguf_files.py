"""Small GGUF files of the families in hybrid_families.py, without llama.cpp's converter.

The tensors are laid out as in the first files that were published, which the converter of today
no longer writes for every family.
"""

import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import edit_weights
from tests.support.gguf_files import tokenizer_metadata, write_gguf
from tests.support.hybrid_families import HYBRIDS, WINDOW, save_hybrid

# Rows of 256 are the shortest that K-quants have.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
# Reordering 2 x 4 value heads differs from putting them back.
_WIDER = {
    "global_head_dim": 64,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "swiglu_limit": 7.0,  # A file records neither of these two.
    "mlp_only_layers": [],
}
_SHARED_KEYS = {
    "context_length": 1024,
    "embedding_length": 256,
    "feed_forward_length": 256,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 500.0,
}
_EXPERT_KEYS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 256}
_GPT_OSS_KEYS = _EXPERT_KEYS | {
    "block_count": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": WINDOW,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 64,
}
_GEMMA_KEYS = {
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "attention.sliding_window": WINDOW,
    "rope.dimension_count": 64,
    "rope.freq_base": 5000.0,
    "rope.freq_base_swa": 100.0,
    "final_logit_softcapping": 9.0,
}
_GEMMA_SHARED_KEYS = _GEMMA_KEYS | {
    "block_count": 5,
    "feed_forward_length": [256, 256, 256, 512, 512],
    "attention.sliding_window_pattern": [True, True, False, True, False],
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 32,
}
_GEMMA_MOE_KEYS = {
    **_GEMMA_KEYS,
    **_EXPERT_KEYS,
    "block_count": 3,
    "attention.head_count_kv": [2, 2, 1],
    "attention.sliding_window_pattern": [True, True, False],
}
_QWEN_KEYS = {
    "block_count": 4,
    "full_attention_interval": 3,
    "rope.dimension_count": 16,
    "ssm.conv_kernel": 4,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 8,
    "ssm.state_size": 16,
    "ssm.inner_size": 256,
}
_QWEN_MOE_KEYS = _QWEN_KEYS | _EXPERT_KEYS | {"expert_shared_feed_forward_length": 256}
# The architecture and the keys of each checkpoint.
ARCHITECTURES = {
    "gpt-oss": ("gpt-oss", _GPT_OSS_KEYS),
    "gemma4-shared": ("gemma4", _GEMMA_SHARED_KEYS),
    "gemma4-moe": ("gemma4", _GEMMA_MOE_KEYS),
    "qwen3.5": ("qwen35", _QWEN_KEYS | {"rope.dimension_sections": [4, 2, 2, 0]}),
    "qwen3-next": ("qwen3next", _QWEN_MOE_KEYS),
}
# The names within a layer that the `gguf` package's map lacks.
_RENAMED = {
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
# transformers' numbers of the value heads, in the order of a Qwen3.5 file.
VALUE_HEADS = [0, 4, 1, 5, 2, 6, 3, 7]


def save_wide_hybrid(folder, name, with_towers=False):
    """Saves one of HYBRIDS in sizes that every GGUF type can hold."""
    wider = {key: value for key, value in _WIDER.items() if key in HYBRIDS[name]}
    if HYBRIDS[name].get("hidden_size_per_layer_input"):
        wider["hidden_size_per_layer_input"] = 32
    save_hybrid(folder, name, with_towers=with_towers, **_SIZES | wider)

    def shrink(tensors):
        """Keeps activations near 1 in rows of 256, so that no softmax magnifies rounding."""
        for tensor_name, tensor in tensors.items():
            if tensor.ndim >= 2 and "conv1d" not in tensor_name:
                tensor /= 4

    edit_weights(folder, shrink)
    return folder


class TinyHybridGguf:
    """`folder` is a checkpoint in float32, and `save` writes the same model as GGUF."""

    def __init__(self, folder, name):
        self.folder = save_wide_hybrid(folder, name)
        self.architecture, keys = ARCHITECTURES[name]
        self._keys = _SHARED_KEYS | keys
        self._tokenizer = tokenizer_metadata(folder)
        weights = load_file(folder / "model.safetensors")
        if name == "gpt-oss":
            _split_experts(weights)
        elif name.startswith("qwen"):
            _convert_qwen(weights, reorders_heads=name == "qwen3.5")
        else:
            weights["rope_freqs.weight"] = torch.tensor([1.0] * 8 + [1e30] * 24)

        [family] = [key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == self.architecture]
        name_map = gguf.get_tensor_name_map(family, keys["block_count"])
        self.tensors = {}  # by the file's names, each with its data and its type
        for original_name, weight in weights.items():
            stored_name = name_map.get_name(original_name, [".weight", ".bias"])
            in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", original_name)
            if in_layer and in_layer[2] in _RENAMED:
                stored_name = f"blk.{in_layer[1]}.{_RENAMED[in_layer[2]]}"
            data = np.ascontiguousarray(weight.numpy())
            self.tensors[stored_name] = data, gguf.GGMLQuantizationType.F32

    def metadata(self, keys=()):
        keys = self._keys | dict(keys)
        own = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return own | self._tokenizer

    def save(self, path, keys=(), tensors=()):
        """`keys` and `tensors` are changes, in which None removes an entry."""
        tensors = self.tensors | dict(tensors)
        return write_gguf(path, self.architecture, self.metadata(keys), tensors)


def _split_experts(weights):
    for name in [name for name in weights if ".experts." in name]:
        stack = weights.pop(name)
        module = name.removesuffix("_bias")
        suffix, stack = ("weight", stack.mT) if module == name else ("bias", stack)
        if module.endswith("down_proj"):
            weights[f"{module}.{suffix}"] = stack
        else:
            weights[f"{module.replace('gate_up', 'gate')}.{suffix}"] = stack[:, 0::2]
            weights[f"{module.replace('gate_up', 'up')}.{suffix}"] = stack[:, 1::2]


def _convert_qwen(weights, reorders_heads):
    for name, weight in list(weights.items()):
        if ".experts.0." in name:
            experts = [weights.pop(name.replace("experts.0", f"experts.{i}")) for i in range(5)]
            weights[name.replace("experts.0", "experts")] = torch.stack(experts)
        elif ".linear_attn." in name:
            weight = -weight.exp() if name.endswith("A_log") else weight.squeeze()
            weights[name] = _reorder_heads(name, weight) if reorders_heads else weight
        elif name.endswith("norm.weight"):
            weights[name] = weight + 1


def _reorder_heads(name, weight):
    def reorder(rows):
        return rows.unflatten(0, (8, -1))[VALUE_HEADS].flatten(0, 1)

    if "out_proj" in name:
        return reorder(weight.T).T
    if "in_proj_qkv" in name or "conv1d" in name:
        return torch.cat([weight[:-256], reorder(weight[-256:])])
    return weight if name.endswith("norm.weight") else reorder(weight)
