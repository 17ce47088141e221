"""Meta's Llama, and the many models that use its architecture."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig, read
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import describe, with_defaults


def llama(raw: RawConfig) -> ModelConfig:
    fields = with_defaults(raw, "LlamaConfig")
    return replace(describe(fields), mlp_bias=read(fields, "mlp_bias", bool))
