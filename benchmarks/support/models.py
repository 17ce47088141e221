"""The models that the benchmarks use by default, and the sizes of a model."""

from pathlib import Path
from typing import Any

from benchmarks import ROOT
from nanoserve import ModelConfig
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import load_config

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each folder here has only a config.json, so it needs load_format="dummy".
CONFIGS = ROOT / "benchmarks/configs"
# This model's steps are so short that the work around them dominates.
TINY_MODEL = CONFIGS / "tiny"


def model_config(model: str | Path) -> ModelConfig:
    return load_config(open_checkpoint(str(model)))


def raw_model_config(model: str) -> dict[str, Any]:
    """Returns the contents of the model's config.json."""
    return dict(open_checkpoint(model).read_config())


def kv_bytes_per_token(config: ModelConfig) -> int:
    """Returns the size of one token's keys and values in all layers, in a 16-bit KV cache."""
    num_values = 2 * config.num_layers * config.num_kv_heads * config.head_size
    return 2 * num_values
