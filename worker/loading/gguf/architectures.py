"""The fields of config.json that are a family's own, for each architecture of GGUF.

The converter leaves out whatever llama.cpp assumes for an architecture, so we assume the same.
"""

from collections.abc import Callable, Mapping
from typing import Any

from gguf import ExpertGatingFuncType

from nanoserve.worker.loading.gguf.header import StoredTensor
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.rope import DEFAULT_THETA

Fields = dict[str, Any]
Tensors = Mapping[str, StoredTensor]

_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62
# The converter writes these for every Granite 4.0, even if none of its layers is a mamba layer.
_MAMBA_KEYS = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"


def _llama(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    """Mistral and Mixtral are stored as Llama, from which a window or experts set them apart."""
    window = keys.read_optional("attention.sliding_window", int)
    if keys.get("expert_count"):
        return {"architectures": ["MixtralForCausalLM"], "sliding_window": window, **_experts(keys)}
    if window:
        return {"architectures": ["MistralForCausalLM"], "sliding_window": window}
    return {"architectures": ["LlamaForCausalLM"], "mlp_bias": "blk.0.ffn_down.bias" in tensors}


def _qwen2(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    return {"architectures": ["Qwen2ForCausalLM"]}


def _qwen3(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    return {"architectures": ["Qwen3ForCausalLM"]}


def _qwen2_moe(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    fields = _qwen_experts(keys, tensors, shared)
    shared_size = keys.read("expert_shared_feed_forward_length", int, shared["intermediate_size"])
    return fields | {
        "architectures": ["Qwen2MoeForCausalLM"],
        "num_experts": fields["num_local_experts"],
        "norm_topk_prob": keys.read("expert_weights_norm", bool, False),
        "shared_expert_intermediate_size": shared_size,
        "qkv_bias": _has_qkv_bias(tensors),
    }


def _qwen3_moe(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    fields = _qwen_experts(keys, tensors, shared)
    return fields | {"architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}


def _qwen_experts(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    experts = _experts(keys)
    usual_size = shared["intermediate_size"] // experts["num_experts_per_tok"]
    layers = range(shared["num_hidden_layers"])
    return experts | {
        "moe_intermediate_size": keys.read("expert_feed_forward_length", int, usual_size),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_down.weight" in tensors],
    }


def _glm4_moe(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    keys.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    # The file counts the layers for multi-token prediction with the others.
    num_mtp_layers = keys.read_optional("nextn_predict_layers", int) or 0
    if num_mtp_layers >= shared["num_hidden_layers"]:
        raise keys.refusal("nextn_predict_layers")
    experts = _experts(keys)
    return experts | {
        "architectures": ["Glm4MoeForCausalLM"],
        "num_hidden_layers": shared["num_hidden_layers"] - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "rope_parameters": _partial_rope(keys, shared),
        "attention_bias": _has_qkv_bias(tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        "first_k_dense_replace": keys.read_optional("leading_dense_block_count", int),
        "n_routed_experts": experts["num_local_experts"],
        "n_shared_experts": keys.read_optional("expert_shared_count", int),
        "moe_intermediate_size": keys.read("expert_feed_forward_length", int),
        "n_group": keys.read_optional("expert_group_count", int) or 1,
        "topk_group": keys.read_optional("expert_group_used_count", int) or 1,
        "norm_topk_prob": keys.read("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.read_optional("expert_weights_scale", float) or 1.0,
    }


def _granite(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    """The converter's three names for Granite do not match its four families, but the keys do."""
    has_experts = bool(keys.get("expert_count"))
    shared_size = keys.read_optional("expert_shared_feed_forward_length", int)
    mamba_sizes = [keys.get(f"ssm.{key}") for key in _MAMBA_KEYS]
    has_rope = keys.read("rope.scaling.finetuned", bool, True)  # llama.cpp's switch for RoPE
    fields = {
        "embedding_multiplier": keys.read_optional("embedding_scale", float) or 1.0,
        "attention_multiplier": keys.read("attention.scale", float, shared["head_dim"] ** -0.5),
        "residual_multiplier": keys.read_optional("residual_scale", float) or 1.0,
        "logits_scaling": keys.read_optional("logit_scale", float) or 1.0,
        "shared_intermediate_size": shared_size,
    }
    if has_experts:
        fields |= _experts(keys)
    else:
        fields["shared_intermediate_size"] = shared_size or shared["intermediate_size"]

    if any(mamba_sizes) or not has_rope:
        return fields | {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "layer_types": ["attention"] * shared["num_hidden_layers"],
            "position_embedding_type": "rope" if has_rope else "nope",
        }
    if has_experts:
        family = "GraniteMoeSharedForCausalLM" if shared_size else "GraniteMoeForCausalLM"
        return fields | {"architectures": [family]}
    has_mlp_bias = "blk.0.ffn_down.bias" in tensors
    return fields | {"architectures": ["GraniteForCausalLM"], "mlp_bias": has_mlp_bias}


def _phi3(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    return {
        "architectures": ["Phi3ForCausalLM"],
        "rope_parameters": _partial_rope(keys, shared),
        "sliding_window": keys.read_optional("attention.sliding_window", int),
    }


def _gemma2(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    """The first files lack the window and the caps, which are then those of Google's models."""
    window = keys.read("attention.sliding_window", int, 4096)
    return _gemma(shared, _GEMMA2_27B_LAYERS) | {
        "architectures": ["Gemma2ForCausalLM"],
        "sliding_window": window,
        "layer_types": _layer_types(keys, shared, window, usual_period=2),
        "attn_logit_softcapping": keys.read("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.read("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: ArchitectureKeys, tensors: Tensors, shared: Fields) -> Fields:
    window = keys.read_optional("attention.sliding_window", int)
    window_theta = keys.read("rope.freq_base_swa", float, DEFAULT_THETA)
    return _gemma(shared, _GEMMA3_27B_LAYERS) | {
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window": window,
        "layer_types": _layer_types(keys, shared, window, usual_period=6),
        "final_logit_softcapping": keys.read_optional("final_logit_softcapping", float),
        "rope_parameters": {
            "full_attention": shared["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
        },
    }


def _gemma(shared: Fields, layers_of_27b: int) -> Fields:
    # The file lacks the scale of attention. llama.cpp knows the one exception by its depth.
    query_scalar = shared["head_dim"]
    if shared["num_hidden_layers"] == layers_of_27b:
        query_scalar = shared["hidden_size"] // shared["num_attention_heads"]
    return {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": query_scalar}


def _layer_types(
    keys: ArchitectureKeys, shared: Fields, window: int | None, usual_period: int
) -> list[str]:
    """The last layer of each period has full attention, unless the file lists the layers."""
    has_window = keys.get("attention.sliding_window_pattern")
    if not isinstance(has_window, list):
        period = keys.read("attention.sliding_window_pattern", int, usual_period)
        has_window = [(layer + 1) % period != 0 for layer in range(shared["num_hidden_layers"])]
    return ["sliding_attention" if window and each else "full_attention" for each in has_window]


def _experts(keys: ArchitectureKeys) -> Fields:
    return {
        "num_local_experts": keys.read("expert_count", int),
        "num_experts_per_tok": keys.read("expert_used_count", int),
    }


def _partial_rope(keys: ArchitectureKeys, shared: Fields) -> Fields:
    rotary_size = keys.read("rope.dimension_count", int, shared["head_dim"])
    return {**shared["rope_parameters"], "partial_rotary_factor": rotary_size / shared["head_dim"]}


def _has_qkv_bias(tensors: Tensors) -> bool:
    return "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors


# By general.architecture. Each function gives the fields that are the family's own.
ARCHITECTURES: Mapping[str, Callable[[ArchitectureKeys, Tensors, Fields], Fields]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite,
    "glm4moe": _glm4_moe,
}
