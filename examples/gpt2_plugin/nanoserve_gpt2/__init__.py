"""Reads GPT-2's config.

`nanoserve serve` imports this to check the model before it starts any worker, so torch is imported
only in model.py.
"""

from collections.abc import Mapping
from typing import Any

from nanoserve import ModelConfig

# model.py implements only these values, which are those of the released checkpoints.
_SUPPORTED_OPTIONS = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Translates config.json. pyproject.toml registers this function as an entry point."""
    for key, value in _SUPPORTED_OPTIONS.items():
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
