"""Alibaba's Qwen3.5 and Qwen3-Next, in which most layers are gated delta nets."""

from dataclasses import dataclass, replace

from nanoserve.kernels.delta_net_sizes import delta_net_channels, delta_net_state_rows
from nanoserve.worker.loading.config_fields import RawConfig, read, refuse, refuse_if_set, supported
from nanoserve.worker.models.cache_specs import CacheSpec, StateSpec
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.families.qwen import read_sparse_layers
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_experts,
    text_config,
    with_defaults,
)


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    """The gated delta net layers of a model."""

    layers: tuple[int, ...]  # the other layers have attention
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    is_stored_by_key_head: bool  # Qwen3-Next's layout: in_proj_qkvz and in_proj_ba

    @property
    def channels(self) -> int:
        return delta_net_channels(self.key_heads, self.value_heads, self.key_size, self.value_size)

    def state_spec(self, key_heads: int, value_heads: int) -> StateSpec:
        """The state of one layer, or of a rank's shard of it, with these numbers of heads."""
        sizes = self.key_size, self.value_size, self.conv_width
        return StateSpec(delta_net_state_rows(key_heads, value_heads, *sizes), self.value_size)


@dataclass(frozen=True, kw_only=True)
class HybridConfig(ModelConfig):
    """A model for hybrid_decoder.py. The inherited heads are those of its attention layers."""

    delta_net: DeltaNetShape

    @property
    def max_tp_size(self) -> int:
        return min(super().max_tp_size, self.delta_net.value_heads)

    def cache_specs(self) -> list[CacheSpec]:
        shape = self.delta_net
        state = shape.state_spec(shape.key_heads, shape.value_heads)
        specs = enumerate(super().cache_specs())
        return [state if layer in shape.layers else spec for layer, spec in specs]

    @property
    def products_per_key(self) -> int:
        return 2 * self.num_heads * self.head_size * self._num_attention_layers

    @property
    def _num_attention_layers(self) -> int:
        return self.num_layers - len(self.delta_net.layers)

    def _layer_parameters(self, num_experts: int) -> int:
        shape = self.delta_net
        # A query head has rows for its query, its gate and its output.
        attention_rows = (3 * self.num_heads + 2 * self.num_kv_heads) * self.head_size
        # Beside its channels, a value head has rows for z, its output, b and a.
        delta_net_rows = shape.channels + shape.value_heads * (2 * shape.value_size + 2)
        rows = self._num_attention_layers * attention_rows + len(shape.layers) * delta_net_rows
        return self.hidden_size * (rows + 3 * self._mlp_width(num_experts))


def qwen3_5(raw: RawConfig) -> ModelConfig:
    return _describe_hybrid(_text_fields(raw, "Qwen3_5TextConfig"))


def qwen3_5_moe(raw: RawConfig) -> ModelConfig:
    fields = _text_fields(raw, "Qwen3_5MoeTextConfig")
    # These are Qwen3-Next's options, which transformers would overlook here.
    refuse_if_set(fields, "mlp_only_layers")
    supported("decoder_sparse_step", read(fields, "decoder_sparse_step", int, 1), 1)
    supported("norm_topk_prob", read(fields, "norm_topk_prob", bool, True), True)
    expert_size = read(fields, "moe_intermediate_size", int)
    config = _describe_hybrid({**fields, "intermediate_size": expert_size})  # no layer is dense
    experts = read_experts(fields, "num_experts", expert_size, range(config.num_layers))
    return replace(config, experts=_with_shared_expert(experts, fields))


def qwen3_next(raw: RawConfig) -> ModelConfig:
    fields = _text_fields(raw, "Qwen3NextConfig")
    config = _describe_hybrid(fields, is_stored_by_key_head=True)
    experts = read_sparse_layers(fields, "num_experts", config.num_layers)
    return replace(config, experts=_with_shared_expert(experts, fields))


def _text_fields(raw: RawConfig, config_class: str) -> RawConfig:
    text = text_config(raw) if "text_config" in raw else raw
    check_layers(text)
    return with_defaults(text, config_class, needs_sizes=False)


def _describe_hybrid(fields: RawConfig, is_stored_by_key_head: bool = False) -> HybridConfig:
    supported("attn_output_gate", read(fields, "attn_output_gate", bool, True), True)
    supported("output_gate_type", read(fields, "output_gate_type", str, "silu"), "silu", "swish")
    # Multimodal RoPE has three positions for a token. In text they are equal, so it is plain RoPE.
    config = describe(fields, has_partial_rope=True)
    assert config.rope is not None
    supported("RoPE type", config.rope.kind, "default", "linear", "llama3", "yarn")
    config = replace(
        config,
        model_class="nanoserve.worker.models.hybrid_decoder:HybridDecoder",
        qk_norm=True,
        norm_offset=1.0,
    )
    return HybridConfig(**vars(config), delta_net=_read_delta_net(fields, is_stored_by_key_head))


def _read_delta_net(fields: RawConfig, is_stored_by_key_head: bool) -> DeltaNetShape:
    layer_types = read(fields, "layer_types", list)
    for layer_type in layer_types:
        supported("layer type", layer_type, "full_attention", "linear_attention")
    shape = DeltaNetShape(
        layers=tuple(layer for layer, kind in enumerate(layer_types) if kind == "linear_attention"),
        key_heads=read(fields, "linear_num_key_heads", int),
        value_heads=read(fields, "linear_num_value_heads", int),
        key_size=read(fields, "linear_key_head_dim", int),
        value_size=read(fields, "linear_value_head_dim", int),
        conv_width=read(fields, "linear_conv_kernel_dim", int),
        is_stored_by_key_head=is_stored_by_key_head,
    )
    if shape.value_heads % shape.key_heads:
        expected = f"a multiple of the {shape.key_heads} key heads"
        refuse("linear_num_value_heads", expected, shape.value_heads)
    return shape


def _with_shared_expert(experts: Experts, fields: RawConfig) -> Experts:
    shared_size = read(fields, "shared_expert_intermediate_size", int)
    return replace(experts, shared_size=shared_size, has_shared_gate=True)
