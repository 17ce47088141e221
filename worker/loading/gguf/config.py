"""Translates a GGUF file's metadata into the config.json that its model had.

The converter leaves out whatever llama.cpp assumes for an architecture, so we assume the same.
"""

from collections.abc import Callable, Mapping
from typing import Any

from gguf import GGMLQuantizationType

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import CompleteConfig, read, supported
from nanoserve.worker.loading.gguf.header import GgufHeader, StoredTensor
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.rope import DEFAULT_THETA, read_rope_parameters

_Config = dict[str, Any]
_Tensors = Mapping[str, StoredTensor]

_GEMMA_27B_LAYERS = 62
_GEMMA_WINDOW_PERIOD = 6  # Every sixth layer has full attention.


def read_architecture(metadata: Mapping[str, Any]) -> str:
    """Refuses a file that does not hold a model of a built-in family."""
    file_kind = metadata.get("general.type", "model")
    if file_kind != "model":
        advice = "name the language model's file"
        if file_kind == "adapter":
            advice = "serve its base model, with the adapter in PEFT's format in lora_dir"
        message = f"general.type is {quote(file_kind)}, so this is not a model; {advice}"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    architecture = read(metadata, "general.architecture", str)
    return str(supported("architecture", architecture, *_ARCHITECTURES))


def translate_config(header: GgufHeader) -> CompleteConfig:
    architecture = read_architecture(header.metadata)
    keys = ArchitectureKeys(header.metadata, architecture)
    # Without this key, the usual default would give Gemma wrong positions and no error.
    if architecture == "gemma3" and keys.get("rope.freq_base") is None:
        problem = "gemma3.rope.freq_base is missing, as in the files that Ollama converts"
        advice = "use a file from llama.cpp's converter"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; {advice}")
    config = _shared_fields(keys, header.tensors)
    config |= _ARCHITECTURES[architecture](keys, header.tensors, config)
    if "partial_rotary_factor" not in config["rope_parameters"]:
        keys.expect("rope.dimension_count", config["head_dim"])
    keys.check_all_read()
    return CompleteConfig(config)


def _shared_fields(keys: ArchitectureKeys, tensors: _Tensors) -> _Config:
    if "token_embd.weight" not in tensors:
        message = "tensor token_embd.weight is missing; name a file that holds a whole model"
        raise NanoserveError(Reason.BAD_CHECKPOINT, message)
    num_layers = keys.read("block_count", int)
    if num_layers > len(tensors):
        problem = f"block_count is {num_layers:,}, but there are only {len(tensors):,} tensors"
        raise NanoserveError(Reason.BAD_CHECKPOINT, f"{problem}; download the file again")
    hidden_size = keys.read("embedding_length", int)
    num_heads = keys.read("attention.head_count", int)
    head_size = keys.read("attention.key_length", int, hidden_size // num_heads)
    keys.expect("attention.value_length", head_size)
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.read("feed_forward_length", int),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.read("attention.head_count_kv", int, num_heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.read("context_length", int),
        "rms_norm_eps": keys.read("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": read_rope_parameters(keys, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "hidden_act": "silu",
        "sliding_window": None,
    }


def _llama(keys: ArchitectureKeys, tensors: _Tensors, shared: _Config) -> _Config:
    """Mistral is stored as Llama, from which it differs only by its window."""
    if window := keys.read_optional("attention.sliding_window", int):
        return {"architectures": ["MistralForCausalLM"], "sliding_window": window}
    return {"architectures": ["LlamaForCausalLM"], "mlp_bias": "blk.0.ffn_down.bias" in tensors}


def _qwen2(keys: ArchitectureKeys, tensors: _Tensors, shared: _Config) -> _Config:
    return {"architectures": ["Qwen2ForCausalLM"]}


def _qwen3(keys: ArchitectureKeys, tensors: _Tensors, shared: _Config) -> _Config:
    return {"architectures": ["Qwen3ForCausalLM"]}


def _qwen3_moe(keys: ArchitectureKeys, tensors: _Tensors, shared: _Config) -> _Config:
    per_token = keys.read("expert_used_count", int)
    usual_size = shared["intermediate_size"] // per_token
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_local_experts": keys.read("expert_count", int),
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": keys.read("expert_feed_forward_length", int, usual_size),
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _phi3(keys: ArchitectureKeys, tensors: _Tensors, shared: _Config) -> _Config:
    rotary_size = keys.read("rope.dimension_count", int, shared["head_dim"])
    fraction = rotary_size / shared["head_dim"]
    return {
        "architectures": ["Phi3ForCausalLM"],
        "rope_parameters": shared["rope_parameters"] | {"partial_rotary_factor": fraction},
        "sliding_window": keys.read_optional("attention.sliding_window", int),
    }


def _gemma3(keys: ArchitectureKeys, tensors: _Tensors, shared: _Config) -> _Config:
    num_layers = shared["num_hidden_layers"]
    window = keys.read_optional("attention.sliding_window", int)
    has_window = keys.get("attention.sliding_window_pattern")
    if not isinstance(has_window, list):
        period = keys.read("attention.sliding_window_pattern", int, _GEMMA_WINDOW_PERIOD)
        has_window = [(layer + 1) % period != 0 for layer in range(num_layers)]
    window_theta = keys.read("rope.freq_base_swa", float, DEFAULT_THETA)
    # The file lacks the scale of attention. llama.cpp knows the one exception by its depth.
    query_scalar = shared["head_dim"]
    if num_layers == _GEMMA_27B_LAYERS:
        query_scalar = shared["hidden_size"] // shared["num_attention_heads"]
    is_float16 = tensors["token_embd.weight"].type == GGMLQuantizationType.F16
    return {
        "architectures": ["Gemma3ForCausalLM"],
        # Gemma was trained in bfloat16, and its activations overflow float16.
        "dtype": "bfloat16" if is_float16 else None,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": query_scalar,
        "sliding_window": window,
        "layer_types": [
            "sliding_attention" if window and each else "full_attention" for each in has_window
        ],
        "rope_parameters": {
            "full_attention": shared["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
        },
    }


# By general.architecture. Each function gives the fields that are the family's own.
_ARCHITECTURES: Mapping[str, Callable[[ArchitectureKeys, _Tensors, _Config], _Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma3": _gemma3,
}
