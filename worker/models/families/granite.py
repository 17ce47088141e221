"""IBM's Granite: Llama with four multipliers, and with or without experts."""

from dataclasses import replace

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.config_fields import RawConfig, read, supported
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_count,
    read_experts,
    with_defaults,
)
from nanoserve.worker.models.naming import ExpertNames, MlpNames, TensorNames
from nanoserve.worker.models.rope_config import NO_ROPE

_SHARED_MLP = MlpNames("shared_mlp", gate="input_linear", up="input_linear", down="output_linear")
_MOE_NAMES = TensorNames(
    mlp=_SHARED_MLP,
    routers=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    experts=ExpertNames(
        gate="input_linear.weight", up="input_linear.weight", down="output_linear.weight"
    ),
    shared_expert=_SHARED_MLP,
)


def granite(raw: RawConfig) -> ModelConfig:
    fields = with_defaults(raw, "GraniteConfig")
    return replace(_describe_granite(fields), mlp_bias=read(fields, "mlp_bias", bool))


def granite_moe(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    return _describe_with_experts(with_defaults(raw, "GraniteMoeConfig"), shared_size=0)


def granite_moe_shared(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    fields = with_defaults(raw, "GraniteMoeSharedConfig")
    return _describe_with_experts(fields, read_count(fields, "shared_intermediate_size"))


def granite_moe_hybrid(raw: RawConfig) -> ModelConfig:
    """Granite 4.0, if all its layers are attention. Without experts, the shared MLP is the MLP."""
    check_layers(raw)
    fields = with_defaults(raw, "GraniteMoeHybridConfig")
    _check_attention_only(read(fields, "layer_types", list))
    position_type = fields.get("position_embedding_type") or "nope"
    has_rope = supported("position_embedding_type", position_type, "rope", "nope") == "rope"
    if not has_rope:
        fields["rope_parameters"] = {"rope_type": "default"}  # they must not stretch the context

    if read_count(fields, "num_local_experts"):
        config = _describe_with_experts(fields, read_count(fields, "shared_intermediate_size"))
    else:
        mlp_size = read(fields, "shared_intermediate_size", int)
        config = _describe_granite(fields)
        config = replace(config, intermediate_size=mlp_size, tensor_names=_MOE_NAMES)
    return config if has_rope else replace(config, rope=NO_ROPE)


def _describe_granite(fields: RawConfig) -> ModelConfig:
    return replace(
        describe(fields),
        embedding_scale=read(fields, "embedding_multiplier", float),
        attention_scale=read(fields, "attention_multiplier", float),
        update_scale=read(fields, "residual_multiplier", float),
        logits_divisor=read(fields, "logits_scaling", float),
        overflows_float16=True,
    )


def _describe_with_experts(fields: RawConfig, shared_size: int) -> ModelConfig:
    """Granite's softmax over the chosen logits equals the usual router's normalized scores."""
    config = _describe_granite(fields)
    layers = range(config.num_layers)
    experts = read_experts(fields, "num_local_experts", config.intermediate_size, layers)
    experts = replace(experts, shared_size=shared_size)
    return replace(config, experts=experts, tensor_names=_MOE_NAMES)


def _check_attention_only(layer_types: list[object]) -> None:
    """transformers renames the published types: mamba and attention."""
    for layer, layer_type in enumerate(layer_types):
        if layer_type in ("mamba", "linear_attention"):
            message = f"layer {layer} is a mamba layer, and only attention layers are supported"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
        supported("layer type", layer_type, "attention", "full_attention")
