"""The decoder that runs every built-in family. families.py describes each one as a ModelConfig."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.interface import Batch, NormParams
from nanoserve.worker.distributed.shards import fused
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.layers import (
    ColumnParallelLinear,
    GatedLinear,
    PagedAttention,
    RowParallelLinear,
    Vocabulary,
)
from nanoserve.worker.models.moe import MixtureOfExperts
from nanoserve.worker.models.parts import Parts

# The prefixes of the tensors' names. The last two are for checkpoints with a vision tower.
_ROOTS = "model", "language_model.model", "model.language_model"


class Attention:
    """Self-attention, with its input and output projections."""

    def __init__(self, parts: Parts, config: ModelConfig, name: str, layer: int) -> None:
        qk_norms = None
        if config.qk_norm:
            size = config.head_size
            query_norm = _norm(parts, config, f"{name}.q_norm", size)
            qk_norms = query_norm, _norm(parts, config, f"{name}.k_norm", size)
        self.attend = PagedAttention(parts, config, layer, qk_norms)
        query = self.attend.query
        kv = self.attend.kv
        projections = [(f"{name}.q_proj", query), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)]
        if config.fused_projections:
            projections = fused(f"{name}.qkv_proj", query, kv, kv)
        width = config.hidden_size
        self.qkv = ColumnParallelLinear(parts, width, projections, config.qkv_bias)
        self.output = RowParallelLinear(parts, f"{name}.o_proj", query, width, config.output_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x, batch), batch), batch)


class FeedForward:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    def __init__(self, parts: Parts, config: ModelConfig, name: str) -> None:
        inner = parts.shard(config.intermediate_size)
        projections = [(f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)]
        if config.fused_projections:
            projections = fused(f"{name}.gate_up_proj", inner, inner)
        width = config.hidden_size
        self.gate_up = GatedLinear(parts, width, projections, config.mlp_bias, config.activation)
        self.down = RowParallelLinear(parts, f"{name}.down_proj", inner, width, config.mlp_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.gate_up(x, batch), batch)


class Sublayer(NamedTuple):
    """Half of a decoder layer. It adds post_norm(module(pre_norm(residual))) to the residual."""

    name: str
    pre_norm: NormParams
    module: Attention | FeedForward | MixtureOfExperts
    post_norm: NormParams | None = None


class Decoder:
    """The layers of one pipeline stage, between the embedding and the final norm."""

    def __init__(self, parts: Parts, config: ModelConfig) -> None:
        # Every family sets `rope`. Without it, this is a plug-in that kept the default model_class.
        if config.rope is None:
            message = "a plug-in's ModelConfig must name its model_class"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
        root = next((root for root in _ROOTS if parts.has(f"{root}.norm.weight")), _ROOTS[0])
        lm_head = "language_model.lm_head" if root == "language_model.model" else "lm_head"
        self.kernels = parts.kernels
        self._is_last_stage = parts.group.is_last_stage
        self.vocabulary = Vocabulary(parts, config, f"{root}.embed_tokens", lm_head)
        self.sublayers: list[Sublayer] = []
        for layer in parts.layers:
            self.sublayers += _build_layer(parts, config, f"{root}.layers.{layer}", layer)
        self.norm = _norm(parts, config, f"{root}.norm", config.hidden_size)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the final hidden states, or on an earlier stage the residual for the next."""
        residual = batch.residual
        if residual is None:
            residual = self.vocabulary.embed(batch.token_ids)
        update = self.run(self.sublayers, residual, None, batch)
        # This also adds the last update to `residual`, so every stage needs the call.
        hidden = self.kernels.add_rms_norm(update, residual, self.norm)
        return hidden if self._is_last_stage else residual

    def run(
        self, sublayers: Sequence[Sublayer], residual: Tensor, update: Tensor | None, batch: Batch
    ) -> Tensor | None:
        """Runs the sublayers, adding to `residual` in place.

        Each addition is fused with the norm after it. So `update` is the output of the sublayer
        before these, still to be added, and the last one's output is returned in the same way.
        """
        add_and_norm = self.kernels.add_rms_norm
        for _, pre_norm, module, post_norm in sublayers:
            update = module(add_and_norm(update, residual, pre_norm), batch)
            if post_norm:
                update = add_and_norm(None, update, post_norm)
        return update


def _build_layer(parts: Parts, config: ModelConfig, name: str, layer: int) -> list[Sublayer]:
    def norm(place: str) -> NormParams:
        return _norm(parts, config, f"{name}.{place}_layernorm", config.hidden_size)

    attention_name = f"{name}.self_attn"
    attention = Attention(parts, config, attention_name, layer)
    mlp_name = f"{name}.mlp"
    mlp: FeedForward | MixtureOfExperts
    if config.experts and layer in config.experts.layers:
        mlp = MixtureOfExperts(parts, config, config.experts, mlp_name)
    else:
        mlp = FeedForward(parts, config, mlp_name)
    if config.output_norms:
        return [
            Sublayer(attention_name, norm("input"), attention, norm("post_attention")),
            Sublayer(mlp_name, norm("pre_feedforward"), mlp, norm("post_feedforward")),
        ]
    return [
        Sublayer(attention_name, norm("input"), attention),
        Sublayer(mlp_name, norm("post_attention"), mlp),
    ]


def _norm(parts: Parts, config: ModelConfig, name: str, size: int) -> NormParams:
    weight = parts.tensor(f"{name}.weight", size)
    return NormParams(weight + config.norm_offset, config.norm_epsilon)
