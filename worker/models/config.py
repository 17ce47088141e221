"""The description of a model that the worker builds it from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.config_fields import refuse
from nanoserve.worker.loading.pooling_config import PoolingConfig
from nanoserve.worker.models.cache_specs import AttentionSpec, CacheSpec
from nanoserve.worker.models.naming import TensorNames
from nanoserve.worker.models.rope_config import Rope

_OWN_PACKAGE = "nanoserve.worker.models."
TRANSFORMERS_MODEL_CLASS = "nanoserve.worker.models.transformers_model.model:TransformersModel"
# A logit's share of the softmax and the top-k takes about as long as this many products on a CPU.
_SOFTMAX_PRODUCTS = 100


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
    pooling: PoolingConfig | None = None  # set for a model that embeds or reranks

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

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether tokens see those after them, so that a prompt cannot be split between steps."""
        return False

    @property
    def default_max_seq_len(self) -> int:
        """A model that pools may have been trained on shorter texts than it has positions for."""
        trained_length = self.pooling.max_seq_len if self.pooling else None
        return min(trained_length or self.max_positions, self.max_positions)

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
        """The most pipeline stages. The last stage must begin before the layer of this index."""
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
        lm_head_size = 0 if self.pooling else self.vocab_size * self.hidden_size
        lm_head_share = lm_head_size / 2 / all_layer_parameters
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
    def prompt_logprob_work(self) -> float:
        """What one row's logits and their softmax cost, in tokens' linear layers."""
        products = self.vocab_size * (self.hidden_size + _SOFTMAX_PRODUCTS)
        return products / max(self._layer_parameters(self._experts_per_token), 1)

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
