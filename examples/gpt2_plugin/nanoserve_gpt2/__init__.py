"""GPT-2's config. The router imports this too, so torch stays in model.py."""

from collections.abc import Mapping
from typing import Any

from nanoserve import ModelConfig

_AS_RELEASED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    for key, value in _AS_RELEASED.items():
        if raw.get(key, value) != value:
            raise ValueError(f"{key} must be {value}")
    return ModelConfig(
        vocab_size=raw["vocab_size"],
        hidden_size=raw["n_embd"],
        intermediate_size=raw.get("n_inner") or 4 * raw["n_embd"],
        num_layers=raw["n_layer"],
        num_heads=raw["n_head"],
        num_kv_heads=raw["n_head"],
        head_size=raw["n_embd"] // raw["n_head"],
        max_positions=raw["n_positions"],
        norm_epsilon=raw["layer_norm_epsilon"],
        tied_embeddings=raw.get("tie_word_embeddings", True),
        model_class="nanoserve_gpt2.model:GPT2",
    )
