"""The decoder of every built-in family; ModelConfig says how they differ."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.interface import Batch, Norm
from nanoserve.worker.distributed.shards import fused
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.layers import (
    ColumnParallelLinear,
    PagedAttention,
    RowParallelLinear,
    Vocabulary,
)
from nanoserve.worker.models.moe import MixtureOfExperts
from nanoserve.worker.models.parts import Parts

_ROOTS = (
    "model",
    "language_model.model",
    "model.language_model",
)  # the last two, beside a vision tower


def _norm(parts: Parts, config: ModelConfig, name: str, size: int = 0, scale: float = 1) -> Norm:
    size = size or config.hidden_size
    return parts.norm(name, size, config.norm_epsilon, config.norm_offset, scale)


class Attention:
    def __init__(self, parts: Parts, config: ModelConfig, name: str, layer: int) -> None:
        width, norm, norms = config.hidden_size, partial(_norm, parts, config), None
        if config.qk_norm:
            query_norm = norm(f"{name}.q_norm", config.head_size, config.query_scale)
            norms = query_norm, norm(f"{name}.k_norm", config.head_size)
        self.attend = PagedAttention(parts, config, layer, norms)
        query, kv = self.attend.query, self.attend.kv
        projections = [(f"{name}.q_proj", query), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)]
        if config.fused_projections:
            projections = fused(f"{name}.qkv_proj", query, kv, kv)
        self.qkv = ColumnParallelLinear(parts, width, projections, config.qkv_bias)
        self.output = RowParallelLinear(parts, f"{name}.o_proj", query, width, config.output_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x, batch), batch), batch)


class FeedForward:
    def __init__(self, parts: Parts, config: ModelConfig, name: str) -> None:
        width, inner = config.hidden_size, parts.shard(config.intermediate_size)
        projections = [(f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)]
        if config.fused_projections:
            projections = fused(f"{name}.gate_up_proj", inner, inner)
        self.gated = partial(parts.kernels.gated, activation=config.activation)
        self.gate_up = ColumnParallelLinear(parts, width, projections, config.mlp_bias)
        self.down = RowParallelLinear(parts, f"{name}.down_proj", inner, width, config.mlp_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.gated(self.gate_up(x, batch)), batch)


class Block(NamedTuple):
    name: str
    before: Norm
    layer: Attention | FeedForward | MixtureOfExperts
    after: Norm | None = None


def _blocks(parts: Parts, config: ModelConfig, name: str, layer: int) -> list[Block]:
    def norm(place: str) -> Norm:
        return _norm(parts, config, f"{name}.{place}_layernorm")

    first, second, experts = f"{name}.self_attn", f"{name}.mlp", config.experts
    attention = Attention(parts, config, first, layer)
    mlp = (
        MixtureOfExperts(parts, config, experts, second)
        if experts and layer in experts.layers
        else FeedForward(parts, config, second)
    )
    if not config.output_norms:
        return [Block(first, norm("input"), attention), Block(second, norm("post_attention"), mlp)]
    return [
        Block(first, norm("input"), attention, norm("post_attention")),
        Block(second, norm("pre_feedforward"), mlp, norm("post_feedforward")),
    ]


class Decoder:
    def __init__(self, parts: Parts, config: ModelConfig) -> None:
        if config.rope is None:
            message = "a plug-in's ModelConfig must name its model_class"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
        root = next((each for each in _ROOTS if parts.has(f"{each}.norm.weight")), _ROOTS[0])
        head = "language_model.lm_head" if root == "language_model.model" else "lm_head"
        self.kernels, self._is_last_stage = parts.kernels, parts.group.is_last_stage
        self.vocabulary = Vocabulary(parts, config, f"{root}.embed_tokens", head)
        self.blocks = [
            block
            for layer in parts.layers
            for block in _blocks(parts, config, f"{root}.layers.{layer}", layer)
        ]
        self.norm = _norm(parts, config, f"{root}.norm")

    def __call__(self, batch: Batch) -> Tensor:
        if (residual := batch.residual) is None:
            residual = self.vocabulary.embed(batch.token_ids)
        update = self.run(self.blocks, residual, None, batch)
        hidden = self.kernels.add_rms_norm(update, residual, self.norm)
        return hidden if self._is_last_stage else residual

    def run(
        self, blocks: Sequence[Block], residual: Tensor, update: Tensor | None, batch: Batch
    ) -> Tensor | None:
        """Adds to `residual` in place. The last update is returned, for the next norm to add."""
        add_and_norm = self.kernels.add_rms_norm
        for _, before, layer, after in blocks:
            update = layer(add_and_norm(update, residual, before), batch)
            update = add_and_norm(None, update, after) if after else update
        return update
