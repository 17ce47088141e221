"""Microsoft's Phi-3, whose architecture Phi-3.5-mini and Phi-4 share."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import describe, with_defaults
from nanoserve.worker.models.naming import MlpNames, TensorNames

_NAMES = TensorNames(
    has_fused_qkv=True, mlp=MlpNames("mlp", gate="gate_up_proj", up="gate_up_proj")
)


def phi3(raw: RawConfig) -> ModelConfig:
    fields = with_defaults(raw, "Phi3Config")
    config = describe(fields, has_window=True, has_partial_rope=True)
    return replace(config, tensor_names=_NAMES)
