"""OpenAI's gpt-oss."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig, read
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_experts,
    with_defaults,
)
from nanoserve.worker.models.naming import TensorNames

_NAMES = TensorNames(routers=("mlp.router",), has_transposed_experts=True)


def gpt_oss(raw: RawConfig) -> ModelConfig:
    """Its softmax over the chosen logits equals the usual router's normalized scores."""
    check_layers(raw)
    fields = with_defaults(raw, "GptOssConfig")
    config = describe(fields, has_window=True)
    layers = range(config.num_layers)
    alpha = read(fields, "swiglu_alpha", float, 1.702)
    limit = read(fields, "swiglu_limit", float, 7.0)
    experts = replace(
        read_experts(fields, "num_local_experts", config.intermediate_size, layers),
        has_router_bias=True,
        clamped_swiglu=(alpha, limit),
    )
    return replace(
        config, attention_sinks=True, experts=experts, tensor_names=_NAMES, overflows_float16=True
    )
