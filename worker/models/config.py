"""The description of a model that the worker builds it from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.config_fields import RawConfig, read, refuse, supported
from nanoserve.worker.models.cache_specs import AttentionSpec, CacheSpec
from nanoserve.worker.models.naming import TensorNames

_OWN_PACKAGE = "nanoserve.worker.models."
TRANSFORMERS_MODEL_CLASS = "nanoserve.worker.models.transformers_model.model:TransformersModel"

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# The supported RoPE types, each with the numbers that it needs and those that it may have.
_ROPE_TYPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH), ()),
    "yarn": (
        ("factor", _ORIGINAL_LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
    "longrope": (("factor", _ORIGINAL_LENGTH), ("attention_factor",)),
    "proportional": ((), ("factor",)),
}


@dataclass(frozen=True)
class Rope:
    """The parameters of a rotary position embedding."""

    kind: str  # a key of _ROPE_TYPES
    theta: float
    scaling: Mapping[str, Any]  # the parameters of that type, by their names in config.json
    rotary_fraction: float = 1.0  # the part of each head that is rotated

    @property
    def short_length(self) -> int:
        """Under longrope, sequences up to this length use other angles. Otherwise it is 0."""
        return int(self.scaling[_ORIGINAL_LENGTH]) if self.kind == "longrope" else 0


# For a model without position embeddings (NoPE). It rotates no part of a head.
NO_ROPE = Rope("default", theta=1.0, scaling={}, rotary_fraction=0.0)


def read_rope(
    parameters: RawConfig, max_positions: int, head_size: int, may_be_partial: bool = False
) -> Rope:
    """Checks transformers' `rope_parameters`, for most of which the library itself only warns.

    `may_be_partial` is for a family whose attention can rotate only a part of each head.
    """
    kind = supported("RoPE type", parameters.get("rope_type"), *_ROPE_TYPES)
    if kind in ("yarn", "longrope") and parameters.get("factor") is None:
        factor = max_positions / read(parameters, _ORIGINAL_LENGTH, int)
        parameters = {**parameters, "factor": factor}
    needed, optional = _ROPE_TYPES[kind]
    names = [*needed, *(name for name in optional if parameters.get(name))]
    scaling = {name: read(parameters, name, float) for name in names}

    fraction = read(parameters, "partial_rotary_factor", float, 1.0)
    if kind == "proportional" and fraction <= 1:
        # Its pairs of elements span the whole head, and only the fastest of them turn.
        scaling["partial_rotary_factor"] = fraction
        fraction = 1.0
    # For other families transformers ignores the factor, or fails on it if RoPE is scaled.
    if not may_be_partial:
        fraction = 1.0 if kind == "default" else supported("partial_rotary_factor", fraction, 1.0)
    rotary_size = int(head_size * min(fraction, 1))
    if fraction > 1 or rotary_size % 2 or rotary_size == 0:
        refuse("partial_rotary_factor", "a share of the head that is an even size", fraction)

    if kind == "yarn":
        scaling["truncate"] = read(parameters, "truncate", bool, True)
    if kind == "longrope":
        for name in "short_factor", "long_factor":
            scaling[name] = _read_factors(parameters, name, rotary_size // 2)
    # This key is our own. A GGUF file stores a divisor for each frequency, under any type.
    if "frequency_factors" in parameters:
        factors = _read_factors(parameters, "frequency_factors", rotary_size // 2)
        scaling["frequency_factors"] = factors
    return Rope(kind, read(parameters, "rope_theta", float, 10000.0), scaling, fraction)


def _read_factors(parameters: RawConfig, name: str, count: int) -> list[float]:
    factors = read(parameters, name, list)
    if len(factors) != count:
        refuse(name, f"a list of {count} numbers", factors)
    return [read({name: factor}, name, float) for factor in factors]


@dataclass(frozen=True)
class AttentionShape:
    """What may differ between the attention layers of one model."""

    num_kv_heads: int
    head_size: int
    rope: Rope | None
    window: int = 0  # 0 means that a query sees all the tokens before it
    kv_source: int | None = None  # set if the layer has no keys and values, and reads that layer's

    @property
    def cache_spec(self) -> AttentionSpec:
        return AttentionSpec(self.num_kv_heads, self.head_size, self.window)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The mixture-of-experts layers of a model."""

    count: int
    per_token: int
    intermediate_size: int
    layers: tuple[int, ...]  # the other layers are dense
    has_router_bias: bool = False
    clamped_swiglu: tuple[float, float] | None = None  # its alpha and limit, as their activation

    # The router. The kernels' RoutingParams explains these.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes_weights: bool = True
    scale: float = 1.0
    has_selection_bias: bool = False
    num_groups: int = 1
    groups_per_token: int = 1

    # The shared expert is an MLP that every token goes to. With a size of 0 there is none.
    shared_size: int = 0
    has_shared_gate: bool = False  # a sigmoid gate weighs its output


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's sizes and options. A built-in family or a plug-in makes it from config.json.

    A family with layers of its own has a subclass, which describes and counts them.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_epsilon: float = 1e-6
    tied_embeddings: bool = False
    dtype: str | None = None
    # The model's class, as MODULE:CLASS, so that describing a model does not import torch.
    model_class: str = "nanoserve.worker.models.decoder:Decoder"
    extra: Mapping[str, Any] = field(default_factory=dict)  # for a plug-in's own values

    # The ways in which the built-in decoder can differ from Llama. These fields are not public.
    rope: Rope | None = None
    window: int = 0  # the size of the sliding window of `window_layers`
    window_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None  # set if those layers have a RoPE of their own
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None  # None means 1 / sqrt(head_size)
    attention_softcap: float = 0.0  # 0 means that scores are not capped
    attention_sinks: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    norm_offset: float = 0.0  # this is added to every norm's weights
    output_norms: bool = False  # the outputs of attention and of the MLP are normalized too
    embedding_scale: float = 1.0
    embeds_on_every_stage: bool = False  # layers after the first need the tokens' embeddings too
    update_scale: float = 1.0  # for the outputs of attention and the MLP, as they join the residual
    logits_divisor: float = 1.0
    logits_softcap: float = 0.0  # 0 means that logits are not capped
    experts: Experts | None = None
    tensor_names: TensorNames = field(default_factory=TensorNames)
    # The checkpoint may have this many more layers, for multi-token prediction. They stay unread.
    num_mtp_layers: int = 0
    overflows_float16: bool = False  # the family's activations need the range of bfloat16

    def __post_init__(self) -> None:
        if self.head_size % 2:
            refuse("the head size", "even", self.head_size)
        if self.num_heads % self.num_kv_heads:
            heads = f"{self.num_heads} heads of size {self.head_size}"
            message = f"{heads} cannot share {self.num_kv_heads} KV heads"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message)

    @property
    def is_built_in(self) -> bool:
        return self.implementation == "native"

    @property
    def implementation(self) -> Literal["native", "transformers", "plug-in"]:
        """Whose code runs the model."""
        if self.model_class == TRANSFORMERS_MODEL_CLASS:
            return "transformers"
        return "native" if self.model_class.startswith(_OWN_PACKAGE) else "plug-in"

    def attention_shape(self, layer: int) -> AttentionShape:
        if layer not in self.window_layers:
            return AttentionShape(self.num_kv_heads, self.head_size, self.rope)
        rope = self.window_rope or self.rope
        return AttentionShape(self.num_kv_heads, self.head_size, rope, self.window)

    @property
    def max_tp_size(self) -> int:
        """The most ranks that a stage can have. Each needs an index of every sharded dimension."""
        sizes = [self.num_heads, self.vocab_size]
        num_moe_layers = len(self.experts.layers) if self.experts else 0
        if num_moe_layers < self.num_layers:
            sizes.append(self.intermediate_size)
        if self.experts and num_moe_layers:
            sizes += filter(None, (self.experts.intermediate_size, self.experts.shared_size))
        return min(sizes)

    @property
    def max_stages(self) -> int:
        """The most pipeline stages. The last stage begins at one of so many first layers."""
        return self.num_layers

    def cache_specs(self) -> list[CacheSpec]:
        """What the built-in decoder's layers cache, on all stages and before any sharding.

        All ranks derive the same cache groups from this.
        """
        shapes = map(self.attention_shape, range(self.num_layers))
        return [shape.cache_spec for shape in shapes if shape.kv_source is None]

    def stage_layers(self, stage: int, num_stages: int) -> range:
        """The layers of a pipeline stage, chosen so that the stages take equally long.

        The last stage gets fewer, because it also runs the LM head. That counts half, because only
        tokens that sample reach it, and about half of all tokens are assumed to be prompt tokens.
        """
        all_layer_parameters = self._layer_parameters(self._experts_per_token)
        lm_head_share = self.vocab_size * self.hidden_size / 2 / all_layer_parameters
        total_work = self.num_layers * (1 + lm_head_share)  # in units of one layer

        def first_layer(index: int) -> int:
            if index == num_stages:
                return self.num_layers
            latest = self.max_stages - (num_stages - index)  # leaves a layer for each later stage
            return min(round(index * total_work / num_stages), latest)

        return range(first_layer(stage), first_layer(stage + 1))

    @property
    def num_parameters(self) -> int:
        """Counts the matrices, which are nearly all of the model."""
        tables = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return tables + self._layer_parameters(self.experts.count if self.experts else 0)

    @property
    def num_unpacked_parameters(self) -> int:
        """Those of `num_parameters` that every rank holds whole, in the activations' dtype."""
        return 0

    @property
    def keys_per_token_of_work(self) -> int:
        """Attention over this many keys takes as many FLOPs as one token's linear layers do."""
        products_per_token = self._layer_parameters(self._experts_per_token)
        return max(products_per_token // max(self.products_per_key, 1), 1)

    @property
    def products_per_key(self) -> int:
        """Attending to a token multiplies by its key and its value, in each layer's query heads."""
        return 2 * self.num_heads * self.head_size * self.num_layers

    @property
    def _experts_per_token(self) -> int:
        return self.experts.per_token if self.experts else 0

    def _layer_parameters(self, num_experts: int) -> int:
        """The size of all the layers' matrices, with `num_experts` routed experts in a layer."""
        attention_rows = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        mlp_rows = 3 * self._mlp_width(num_experts)
        return self.hidden_size * (self.num_layers * attention_rows + mlp_rows)

    def _mlp_width(self, num_experts: int) -> int:
        """The inner sizes of all the layers' MLPs and experts, added up."""
        width = self.num_layers * self.intermediate_size
        if self.experts:
            moe_width = num_experts * self.experts.intermediate_size + self.experts.shared_size
            width += len(self.experts.layers) * (moe_width - self.intermediate_size)
        return width
