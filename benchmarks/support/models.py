"""The models that the benchmarks use by default, and the sizes of a model."""

from pathlib import Path
from typing import Any

from benchmarks import ROOT
from nanoserve import ModelConfig
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.cache_specs import AttentionSpec, StateSpec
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
    specs = [spec for spec in config.cache_specs() if isinstance(spec, AttentionSpec)]
    num_values = sum(2 * spec.num_kv_heads * spec.head_size for spec in specs)
    return 2 * num_values


def state_bytes(config: ModelConfig) -> int:
    """Returns the size of one sequence's float32 state in all the recurrent layers."""
    specs = [spec for spec in config.cache_specs() if isinstance(spec, StateSpec)]
    return 4 * sum(spec.num_rows * spec.row_size for spec in specs)
