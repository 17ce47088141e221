"""Google's Gemma 4: dense or with experts, and in transformers' "unified" classes too."""

import copy
from dataclasses import dataclass, replace

from nanoserve.worker.loading.config_fields import RawConfig, read, read_values, refuse, supported
from nanoserve.worker.models.config import AttentionShape, Experts, ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_count,
    read_experts,
    read_softcap,
    text_config,
    with_defaults,
)
from nanoserve.worker.models.naming import STACKED_EXPERTS, TensorNames
from nanoserve.worker.models.rope_config import read_rope

_NAMES = TensorNames(routers=("router.proj",), experts=STACKED_EXPERTS)
_PER_LAYER_KEYS = "head_dim", "num_key_value_heads"


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    """A model for gemma4_decoder.py. Its layers differ, and `head_size` is the largest of theirs.

    Experts do not replace a layer's MLP, but stand beside it.
    """

    attention_shapes: tuple[AttentionShape, ...]
    values_are_keys: bool  # in the layers without a window, which then have no v_proj
    has_double_wide_mlp: bool  # in the layers that read another layer's keys and values
    per_layer_size: int  # of each layer's own embedding. With 0 there is none.
    per_layer_vocab_size: int

    def attention_shape(self, layer: int) -> AttentionShape:
        return self.attention_shapes[layer]

    def kv_projections(self, layer: int) -> tuple[str, ...]:
        shape = self.attention_shapes[layer]
        if shape.kv_source is not None:
            return ()
        return ("k_proj",) if self.values_are_keys and not shape.window else ("k_proj", "v_proj")

    def mlp_size(self, layer: int) -> int:
        is_wide = self.has_double_wide_mlp and self.attention_shapes[layer].kv_source is not None
        return self.intermediate_size * (2 if is_wide else 1)

    @property
    def max_tp_size(self) -> int:
        return min(super().max_tp_size, self.intermediate_size)

    @property
    def max_stages(self) -> int:
        """The last stage holds every layer whose keys and values another layer reads."""
        sources = [each.kv_source for each in self.attention_shapes if each.kv_source is not None]
        return min(sources, default=self.num_layers - 1) + 1

    @property
    def num_parameters(self) -> int:
        per_layer_table = self.per_layer_vocab_size * self.num_layers * self.per_layer_size
        return super().num_parameters + per_layer_table

    @property
    def products_per_key(self) -> int:
        return 2 * self.num_heads * sum(shape.head_size for shape in self.attention_shapes)

    def _layer_parameters(self, num_experts: int) -> int:
        experts_width = num_experts * self.experts.intermediate_size if self.experts else 0
        rows = 0
        for layer, shape in enumerate(self.attention_shapes):
            heads = 2 * self.num_heads + len(self.kv_projections(layer)) * shape.num_kv_heads
            rows += heads * shape.head_size
            rows += 3 * (self.mlp_size(layer) + experts_width + self.per_layer_size)
        return self.hidden_size * rows


def gemma4(raw: RawConfig) -> ModelConfig:
    return _describe_gemma4(raw, "Gemma4TextConfig")


def gemma4_unified(raw: RawConfig) -> ModelConfig:
    """Its language model is Gemma 4's with other defaults. Only its other modalities differ."""
    return _describe_gemma4(raw, "Gemma4UnifiedTextConfig")


def _describe_gemma4(raw: RawConfig, config_class: str) -> Gemma4Config:
    text = text_config(raw) if "text_config" in raw else raw
    check_layers(text)
    # `_read_overrides` reads this key, which the other families refuse.
    uniform = copy.copy(text)
    assert isinstance(uniform, dict)
    uniform.pop("per_layer_config", None)
    fields = with_defaults(uniform, config_class, needs_sizes=False)
    # With "vision", only the tokens of an image see later ones.
    is_bidirectional = fields.get("use_bidirectional_attention")
    supported("use_bidirectional_attention", is_bidirectional, None, "vision")

    # Each layer type has a RoPE of its own, which `_read_attention` reads.
    config = describe({**fields, "rope_parameters": {"rope_type": "default"}}, has_gelu=True)
    shapes = _read_attention(fields, _read_overrides(text, fields), config)
    per_layer_size = read_count(fields, "hidden_size_per_layer_input")
    config = replace(
        config,
        model_class="nanoserve.worker.models.gemma4_decoder:Gemma4Decoder",
        head_size=max(shape.head_size for shape in shapes),
        rope=shapes[-1].rope,
        attention_scale=1.0,
        embedding_scale=config.hidden_size**0.5,
        embeds_on_every_stage=per_layer_size > 0,
        logits_softcap=read_softcap(fields, "final_logit_softcapping"),
        experts=_read_experts(fields, config.num_layers),
        tensor_names=_NAMES,
        overflows_float16=True,
    )
    return Gemma4Config(
        **vars(config),
        attention_shapes=_share_keys_and_values(shapes, fields),
        values_are_keys=read(fields, "attention_k_eq_v", bool, False),
        has_double_wide_mlp=read(fields, "use_double_wide_mlp", bool, False),
        per_layer_size=per_layer_size,
        per_layer_vocab_size=_read_per_layer_vocab_size(fields) if per_layer_size else 0,
    )


def _read_overrides(raw: RawConfig, fields: RawConfig) -> dict[int, RawConfig]:
    """The keys in which each layer differs from the config.

    transformers saves them as `per_layer_config`. Google's files have keys for the global layers.
    """
    if "per_layer_config" not in raw:
        overrides = {"head_dim": read(raw, "global_head_dim", int, 512)}
        if fields.get("attention_k_eq_v") and raw.get("num_global_key_value_heads") is not None:
            overrides["num_key_value_heads"] = read(raw, "num_global_key_value_heads", int)
        layer_types = enumerate(read(fields, "layer_types", list))
        return {layer: overrides for layer, kind in layer_types if kind == "full_attention"}

    stored = read(raw, "per_layer_config", dict, {})
    for entry in read_values(stored):
        for key in entry:
            supported("in per_layer_config, the key", key, *_PER_LAYER_KEYS)
    for layer in map(str, stored):
        if not (layer.isdecimal() and float(layer) < fields["num_hidden_layers"]):
            refuse("a key of per_layer_config", "a layer's number", layer)
    return {int(layer): entry for layer, entry in stored.items()}


def _read_attention(
    fields: RawConfig, overrides: dict[int, RawConfig], config: ModelConfig
) -> list[AttentionShape]:
    shapes = []
    for layer, kind in enumerate(read(fields, "layer_types", list)):
        supported("layer type", kind, "full_attention", "sliding_attention")
        own = overrides.get(layer, {})
        head_size = read(own, "head_dim", int, config.head_size)
        num_kv_heads = read(own, "num_key_value_heads", int, config.num_kv_heads)
        replace(config, head_size=head_size, num_kv_heads=num_kv_heads)  # this checks the sizes
        rope_parameters = read(read(fields, "rope_parameters", dict), kind, dict)
        rope = read_rope(rope_parameters, config.max_positions, head_size)
        # Longrope and dynamic RoPE recompute a whole sequence, and so cannot differ by layer.
        supported("RoPE type", rope.kind, "default", "proportional", "linear", "llama3", "yarn")
        window = read(fields, "sliding_window", int) if kind == "sliding_attention" else 0
        shapes.append(AttentionShape(num_kv_heads, head_size, rope, window))
    return shapes


def _share_keys_and_values(
    shapes: list[AttentionShape], fields: RawConfig
) -> tuple[AttentionShape, ...]:
    """The last layers read the cache of the last layer of their type that has one."""
    num_shared = read_count(fields, "num_kv_shared_layers")
    num_own = max(len(shapes) - num_shared, 0)
    sources = {shape.window: layer for layer, shape in enumerate(shapes[:num_own])}
    shared = []
    for shape in shapes[num_own:]:
        source = sources.get(shape.window)
        if source is None or shapes[source] != shape:
            expected = "so few that each has an earlier layer of its type and shape"
            refuse("num_kv_shared_layers", expected, num_shared)
        shared.append(replace(shape, kv_source=source))
    return (*shapes[:num_own], *shared)


def _read_experts(fields: RawConfig, num_layers: int) -> Experts | None:
    if not read(fields, "enable_moe_block", bool, False):
        return None
    expert_size = read(fields, "moe_intermediate_size", int)
    return read_experts(fields, "num_experts", expert_size, range(num_layers), "top_k_experts")


def _read_per_layer_vocab_size(fields: RawConfig) -> int:
    size: int = read(fields, "vocab_size_per_layer_input", int)
    if size < fields["vocab_size"]:
        refuse("vocab_size_per_layer_input", f"{fields['vocab_size']:,} at least", size)
    return size
