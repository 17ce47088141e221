"""Translates a GGUF file's metadata into the config.json that its model had."""

from collections.abc import Mapping
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import CompleteConfig, read, supported
from nanoserve.worker.loading.gguf.architectures import ARCHITECTURES, Fields, Tensors
from nanoserve.worker.loading.gguf.header import GgufHeader
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.rope import read_rope_parameters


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
    return str(supported("architecture", architecture, *ARCHITECTURES))


def translate_config(header: GgufHeader) -> CompleteConfig:
    architecture = read_architecture(header.metadata)
    keys = ArchitectureKeys(header.metadata, architecture)
    # Without this key, the usual default would give Gemma wrong positions and no error.
    if architecture == "gemma3" and keys.get("rope.freq_base") is None:
        problem = "gemma3.rope.freq_base is missing, as in the files that Ollama converts"
        advice = "use a file from llama.cpp's converter"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; {advice}")
    config = _shared_fields(keys, header.tensors)
    config |= ARCHITECTURES[architecture](keys, header.tensors, config)
    if "partial_rotary_factor" not in config["rope_parameters"]:
        keys.expect("rope.dimension_count", config["head_dim"])
    keys.check_all_read()
    return CompleteConfig(config)


def _shared_fields(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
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
        "num_key_value_heads": _read_kv_heads(keys, num_heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.read("context_length", int),
        "rms_norm_eps": keys.read("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": read_rope_parameters(keys, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "hidden_act": "silu",
        "sliding_window": None,
    }


def _read_kv_heads(keys: ArchitectureKeys, num_heads: int) -> int:
    """A hybrid model has a count for each layer, which is 0 for a layer without attention."""
    key = "attention.head_count_kv"
    counts = keys.get(key)
    if not isinstance(counts, list):
        return int(keys.read(key, int, num_heads))
    if 0 in counts and keys.get("ssm.state_size"):
        problem = f"layer {counts.index(0)} is a mamba layer"
        message = f"{problem}, and only attention layers are supported; choose another model"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    if not counts or counts.count(counts[0]) < len(counts):
        raise keys.refusal(key)
    return int(read({key: counts[0]}, key, int))
