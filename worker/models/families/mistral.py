"""Mistral AI's Mistral and Mixtral."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_experts,
    with_defaults,
)
from nanoserve.worker.models.naming import ExpertNames, TensorNames

_MIXTRAL_NAMES = TensorNames(
    routers=("block_sparse_moe.gate",),
    experts=ExpertNames(
        gate="experts.{}.w1.weight", up="experts.{}.w3.weight", down="experts.{}.w2.weight"
    ),
)


def mistral(raw: RawConfig) -> ModelConfig:
    return describe(with_defaults(raw, "MistralConfig"), has_window=True)


def mixtral(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    # In transformers a window applies to every layer, and attention has no biases.
    fields = with_defaults(raw, "MixtralConfig") | {"layer_types": None, "attention_bias": False}
    config = describe(fields, has_window=True)
    layers = range(config.num_layers)
    experts = read_experts(fields, "num_local_experts", config.intermediate_size, layers)
    return replace(config, experts=experts, tensor_names=_MIXTRAL_NAMES)
