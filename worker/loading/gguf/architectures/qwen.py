"""Qwen2 and Qwen3, dense and with experts."""

from nanoserve.worker.loading.gguf.architectures.shared import (
    Fields,
    expert_counts,
    has_qkv_bias,
    shared_fields,
)
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys


def qwen2(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    return shared_fields(keys, tensors) | {"architectures": ["Qwen2ForCausalLM"]}


def qwen3(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    return shared_fields(keys, tensors) | {"architectures": ["Qwen3ForCausalLM"]}


def qwen2_moe(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    fields = _with_experts(keys, tensors)
    shared_size = keys.read("expert_shared_feed_forward_length", int, fields["intermediate_size"])
    return fields | {
        "architectures": ["Qwen2MoeForCausalLM"],
        "num_experts": fields["num_local_experts"],
        "norm_topk_prob": keys.read("expert_weights_norm", bool, False),
        "shared_expert_intermediate_size": shared_size,
        "qkv_bias": has_qkv_bias(tensors),
    }


def qwen3_moe(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    fields = _with_experts(keys, tensors)
    return fields | {"architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}


def _with_experts(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    fields = shared_fields(keys, tensors) | expert_counts(keys)
    usual_size = fields["intermediate_size"] // fields["num_experts_per_tok"]
    layers = range(fields["num_hidden_layers"])
    return fields | {
        "moe_intermediate_size": keys.read("expert_feed_forward_length", int, usual_size),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_down.weight" in tensors],
    }
