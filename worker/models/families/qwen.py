"""Alibaba's Qwen2 and Qwen3, dense and with experts."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig, read
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_experts,
    with_defaults,
)


def qwen2(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    config = describe(with_defaults(raw, "Qwen2Config"), has_window=True)
    return replace(config, qkv_bias=True, output_bias=False)


def qwen2_moe(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    fields = with_defaults(raw, "Qwen2MoeConfig")
    # For this family, transformers marks an unused window with a size of 0.
    has_window = any(kind != "full_attention" for kind in read(fields, "layer_types", list, []))
    config = describe(fields, has_window)
    experts = replace(
        read_sparse_layers(fields, "num_experts", config.num_layers),
        shared_size=read(fields, "shared_expert_intermediate_size", int),
        has_shared_gate=True,
    )
    qkv_bias = read(fields, "qkv_bias", bool, True)
    return replace(config, qkv_bias=qkv_bias, output_bias=False, experts=experts)


def qwen3(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    config = describe(with_defaults(raw, "Qwen3Config"), has_window=True)
    return replace(config, qk_norm=True)


def qwen3_moe(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    fields = with_defaults(raw, "Qwen3MoeConfig")
    config = describe(fields, has_window=True)
    experts = read_sparse_layers(fields, "num_local_experts", config.num_layers)
    return replace(config, qk_norm=True, experts=experts)


def read_sparse_layers(fields: RawConfig, count_key: str, num_layers: int) -> Experts:
    sparse_step = read(fields, "decoder_sparse_step", int)
    dense_layers = read(fields, "mlp_only_layers", list)
    candidates = range(sparse_step - 1, num_layers, sparse_step)
    layers = [layer for layer in candidates if layer not in dense_layers]
    experts = read_experts(fields, count_key, read(fields, "moe_intermediate_size", int), layers)
    return replace(experts, normalizes_weights=read(fields, "norm_topk_prob", bool))
