"""Reads the parts of the metadata that several families have in common."""

from typing import Any, NoReturn

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.rope import read_rope_parameters

Fields = dict[str, Any]


def read_layer_count(keys: ArchitectureKeys, tensors: Tensors) -> int:
    """The count includes any layers for multi-token prediction."""
    num_layers: int = keys.read("block_count", int)
    if num_layers > len(tensors):
        problem = f"block_count is {num_layers:,}, but there are only {len(tensors):,} tensors"
        raise NanoserveError(Reason.BAD_CHECKPOINT, f"{problem}; download the file again")
    return num_layers


def shared_fields(
    keys: ArchitectureKeys,
    tensors: Tensors,
    intermediate_size: int | None = None,
    num_kv_heads: int | None = None,
) -> Fields:
    """A family passes the last two if its files may lack them, or vary them by layer."""
    num_layers = read_layer_count(keys, tensors)
    hidden_size = keys.read("embedding_length", int)
    num_heads = keys.read("attention.head_count", int)
    head_size = keys.read("attention.key_length", int, hidden_size // num_heads)
    keys.expect("attention.value_length", head_size)
    if num_kv_heads is None:
        num_kv_heads, *others = keys.read_by_layer("attention.head_count_kv", num_layers, num_heads)
        if set(others) - {num_kv_heads}:
            raise keys.refusal("attention.head_count_kv")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size or keys.read("feed_forward_length", int),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.read("context_length", int),
        "rms_norm_eps": keys.read("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": read_rope_parameters(keys, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "hidden_act": "silu",
        "sliding_window": None,
    }


def without_mtp_layers(keys: ArchitectureKeys, shared: Fields) -> Fields:
    """A file counts the layers for multi-token prediction with the others."""
    num_mtp_layers = keys.read_optional("nextn_predict_layers", int) or 0
    if num_mtp_layers >= shared["num_hidden_layers"]:
        raise keys.refusal("nextn_predict_layers")
    return shared | {
        "num_hidden_layers": shared["num_hidden_layers"] - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
    }


def window_layer_types(
    keys: ArchitectureKeys, num_layers: int, window: int | None, usual_period: int
) -> list[str]:
    """The last layer of each period has full attention, unless the file lists the layers."""
    key = "attention.sliding_window_pattern"
    has_window = keys.get(key)
    if not isinstance(has_window, list):
        period = keys.read(key, int, usual_period)
        has_window = [(layer + 1) % period != 0 for layer in range(num_layers)]
    if len(has_window) != num_layers:
        raise keys.refusal(key)
    return ["sliding_attention" if window and each else "full_attention" for each in has_window]


def expert_counts(keys: ArchitectureKeys) -> Fields:
    return {
        "num_local_experts": keys.read("expert_count", int),
        "num_experts_per_tok": keys.read("expert_used_count", int),
    }


def partial_rope(keys: ArchitectureKeys, shared: Fields) -> Fields:
    rotary_size = keys.read("rope.dimension_count", int, shared["head_dim"])
    return {**shared["rope_parameters"], "partial_rotary_factor": rotary_size / shared["head_dim"]}


def has_qkv_bias(tensors: Tensors) -> bool:
    return "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors


def refuse_ollama_file(sign: str) -> NoReturn:
    """Ollama has a converter of its own, whose files have the same architectures' names."""
    problem = f"{sign}, as in the files that Ollama converts"
    advice = "use a file from llama.cpp's converter"
    raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; {advice}")
