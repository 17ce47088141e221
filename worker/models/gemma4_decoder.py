"""The decoder of Gemma 4, whose layers have more parts than two sublayers in a row."""

import re

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import NormParams
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.attention import TokenMixer
from nanoserve.worker.models.config import Experts
from nanoserve.worker.models.expert_weights import load_experts
from nanoserve.worker.models.families.gemma4 import Gemma4Config
from nanoserve.worker.models.layers import (
    ColumnParallelLinear,
    ColumnSelection,
    PagedAttention,
    RowParallelLinear,
    load_norm,
)
from nanoserve.worker.models.mlp import FeedForward
from nanoserve.worker.models.moe import ExpertRouter
from nanoserve.worker.models.naming import find_root
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.per_layer_embeddings import PerLayerEmbeddings, PerLayerGate
from nanoserve.worker.models.vocabulary import Vocabulary


class Gemma4Decoder:
    """The layers of one pipeline stage, between the embedding and the final norm."""

    def __init__(self, parts: Parts, config: Gemma4Config) -> None:
        root, lm_head = find_root(parts.has)
        self._kernels = parts.kernels
        self._is_last_stage = parts.group.is_last_stage
        self.vocabulary = Vocabulary(parts, config, f"{root}.embed_tokens", lm_head)
        self.vocabulary.accept_adapters(parts, f"{root}.embed_tokens", lm_head)
        self._embed_per_layer = None
        if config.per_layer_size:
            self._embed_per_layer = PerLayerEmbeddings(parts, config, root)
        self._layers = [
            _Layer(parts, config, f"{root}.layers.{layer}", layer) for layer in parts.layers
        ]
        self._norm = load_norm(parts, config, f"{root}.norm", config.hidden_size)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the final hidden states, or on an earlier stage the residual for the next."""
        residual = batch.residual
        per_layer_inputs = None
        if residual is None or self._embed_per_layer:
            embeddings = self.vocabulary.embed(batch.token_ids, batch)
            if self._embed_per_layer:
                per_layer_inputs = self._embed_per_layer(embeddings, batch)
            residual = embeddings if residual is None else residual

        # A layer's last addition and its scalar are fused with the norm after it.
        update = None
        scalar = 1.0
        for layer in self._layers:
            x = self._kernels.add_rms_norm(update, residual, layer.input_norm, sum_scale=scalar)
            update = layer(x, residual, per_layer_inputs, batch)
            scalar = layer.scalar
        hidden = self._kernels.add_rms_norm(update, residual, self._norm, sum_scale=scalar)
        return hidden if self._is_last_stage else residual


class _Layer:
    """Attention, an MLP with or without experts beside it, and maybe an embedding of its own.

    Each one's output is normalized and added to the residual, which is then scaled by `scalar`.
    """

    def __init__(self, parts: Parts, config: Gemma4Config, name: str, layer: int) -> None:
        def norm(place: str) -> NormParams:
            return load_norm(parts, config, f"{name}.{place}_layernorm", config.hidden_size)

        self._add_norm = parts.kernels.add_rms_norm
        self.input_norm = norm("input")
        self._attention = _Gemma4Attention(parts, config, name, layer)
        self._post_attention_norm = norm("post_attention")
        self._pre_mlp_norm = norm("pre_feedforward")
        mlp_size = config.mlp_size(layer)
        self._mlp = FeedForward(parts, config, name, config.tensor_names.mlp, mlp_size)
        self._experts = config.experts and _ExpertsBesideMlp(parts, config, config.experts, name)
        self._post_mlp_norm = norm("post_feedforward")
        self._gate = PerLayerGate(parts, config, name, layer) if config.per_layer_size else None
        self.scalar = parts.number(f"{name}.layer_scalar")

    def __call__(
        self, x: Tensor, residual: Tensor, per_layer_inputs: Tensor | None, batch: Batch
    ) -> Tensor:
        """`x` is the norm of `residual`, which changes in place. Returns the last update to add."""
        update = self._add_norm(None, self._attention(x, batch), self._post_attention_norm)
        dense = self._mlp(self._add_norm(update, residual, self._pre_mlp_norm), batch)
        if self._experts:
            dense, routed = self._experts(dense, residual)
            update = self._add_norm(routed, dense, self._post_mlp_norm)
        else:
            update = self._add_norm(None, dense, self._post_mlp_norm)
        if self._gate is None or per_layer_inputs is None:
            return update
        # The gate takes the residual itself, so only the addition counts here, and not the norm.
        self._add_norm(update, residual, self._post_mlp_norm)
        return self._gate(residual, per_layer_inputs, batch)


class _Gemma4Attention(TokenMixer):
    """Attention that normalizes its values too, and may lack v_proj, or both k_proj and v_proj."""

    def __init__(self, parts: Parts, config: Gemma4Config, layer_name: str, layer: int) -> None:
        self.name = name = f"{layer_name}.self_attn"
        shape = config.attention_shape(layer)
        kv_projections = config.kv_projections(layer)
        query_norm = load_norm(parts, config, f"{name}.q_norm", shape.head_size)
        if kv_projections:
            key_norm = load_norm(parts, config, f"{name}.k_norm", shape.head_size)
        else:
            key_norm = query_norm  # There is no key for it to apply to.
            # The published checkpoints keep these tensors, although nothing uses them.
            parts.ignore(rf"^{re.escape(name)}\.(k_proj|v_proj|k_norm)\.")
            if parts.adapters:
                parts.adapters.allow_unused(f"{name}.k_proj", f"{name}.v_proj")
        value_norm = NormParams(torch.ones_like(key_norm.weight), config.norm_epsilon)
        self._attend = PagedAttention(parts, config, layer, (query_norm, key_norm), value_norm)

        query = self._attend.query
        kv = self._attend.kv
        projections: list[tuple[str, Shard]] = [(f"{name}.q_proj", query)]
        projections += [(f"{name}.{each}", kv) for each in kv_projections]
        width = config.hidden_size
        self._project = ColumnParallelLinear(parts, width, projections, config.qkv_bias)
        self.output = RowParallelLinear(parts, f"{name}.o_proj", query, width, config.output_bias)

        # Without v_proj, the values are the keys as they are before their norm and RoPE.
        self._repeat_keys = None
        if kv_projections == ("k_proj",):
            keys = range(len(query.part), len(query.part) + len(kv.part))
            self._repeat_keys = ColumnSelection(parts, range(keys.stop), keys)

    def run_heads(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self._project(x, batch)
        return self._attend(self._repeat_keys(qkv) if self._repeat_keys else qkv, batch)


class _ExpertsBesideMlp:
    """Routed experts. They and their router each normalize the residual in their own way."""

    def __init__(self, parts: Parts, config: Gemma4Config, experts: Experts, name: str) -> None:
        def norm(module: str) -> NormParams:
            return load_norm(parts, config, f"{name}.{module}", config.hidden_size)

        self._kernels = parts.kernels
        self._group = parts.group
        self._activation = config.activation
        router_scale = parts.tensor(f"{name}.router.scale", config.hidden_size)
        self._router_norm = NormParams(router_scale * config.hidden_size**-0.5, config.norm_epsilon)
        expert_scales = parts.tensor(f"{name}.router.per_expert_scale", experts.count)
        self._route = ExpertRouter(parts, config, experts, f"{name}.router.proj", expert_scales)
        self._input_norm = norm("pre_feedforward_layernorm_2")
        # Some quantizers move the experts into a module of their own.
        is_stacked = parts.has(f"{name}.experts.down_proj")
        is_moved = not is_stacked and parts.has(f"{name}.moe.experts.0.down_proj.weight")
        self._weights = load_experts(parts, config, experts, f"{name}.moe" if is_moved else name)
        self._dense_norm = norm("post_feedforward_layernorm_1")
        self._routed_norm = norm("post_feedforward_layernorm_2")

    def __call__(self, dense: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the dense MLP's output. Returns that and the experts' sum, each normalized."""

        def normalize(x: Tensor, norm: NormParams) -> Tensor:
            return self._kernels.add_rms_norm(None, x, norm)

        routing = self._route(normalize(residual, self._router_norm))
        x = normalize(residual, self._input_norm)
        own_term = self._kernels.experts(x, self._weights, routing, self._activation)
        routed = self._group.all_reduce(own_term)
        return normalize(dense, self._dense_norm), normalize(routed, self._routed_norm)
