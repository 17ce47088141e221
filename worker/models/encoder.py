"""BERT and its descendants, in which every token sees its whole sequence and nothing is cached."""

import math

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import AttentionHeads, LayerNormParams
from nanoserve.worker.models.families.bert import EncoderConfig
from nanoserve.worker.models.layers import ActivatedLinear, ColumnParallelLinear, RowParallelLinear
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.vocabulary import Vocabulary

# The heads that a checkpoint was trained with, and buffers that follow from the config.
_UNUSED = r"^(cls|lm_head|classifier)\.|(^|\.)pooler\.|embeddings\.(position|token_type)_ids$"
_BIAS_REACH = 128  # All of MPNet's distances from this one on share a bucket.


class Encoder:
    """The embeddings and the layers. A norm follows each addition to the residual."""

    def __init__(self, parts: Parts, config: EncoderConfig) -> None:
        root = f"{config.names.root}."
        if not parts.has(f"{root}embeddings.word_embeddings.weight"):
            root = ""
        parts.ignore(_UNUSED)
        self._kernels = parts.kernels

        def table(name: str, rows: int) -> Tensor:
            return parts.tensor(f"{root}embeddings.{name}.weight", rows, config.hidden_size)

        self.vocabulary = Vocabulary(parts, config, f"{root}embeddings.word_embeddings", None)
        self._positions = table("position_embeddings", config.num_position_rows)
        self._token_types = None
        if config.num_token_types:
            self._token_types = table("token_type_embeddings", config.num_token_types)
        self._norm = _load_layer_norm(parts, config, f"{root}embeddings.LayerNorm")

        position_bias = None
        if config.num_position_buckets:
            position_bias = _load_position_bias(parts, config, f"{root}encoder")
        self._layers = [
            _EncoderLayer(parts, config, f"{root}encoder.layer.{layer}", position_bias)
            for layer in parts.layers
        ]

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the final hidden states in float32."""
        assert batch.encoder is not None
        residual = self.vocabulary.embed(batch.token_ids)
        if self._token_types is not None:
            self._kernels.add_embeddings(residual, self._token_types, batch.encoder.token_types)
        self._kernels.add_embeddings(residual, self._positions, batch.encoder.position_rows)
        x = self._kernels.add_layer_norm(None, residual, self._norm)
        for layer in self._layers:
            x = layer(x, residual, batch)
        return residual


class _EncoderLayer:
    """Self-attention, and then an MLP without a gate."""

    def __init__(
        self, parts: Parts, config: EncoderConfig, name: str, position_bias: Tensor | None
    ) -> None:
        names = config.names
        width = config.hidden_size
        self._kernels = parts.kernels
        self._position_bias = position_bias

        heads = parts.shard(config.num_heads)
        features = heads.times(config.head_size)
        self._heads = AttentionHeads(len(heads.part), len(heads.part), config.head_size)
        self._scale = config.head_size**-0.5
        projections = [(f"{name}.{each}", features) for each in names.qkv]
        self._qkv = ColumnParallelLinear(parts, width, projections, bias=True)
        output_name = f"{name}.{names.attention_output}"
        self._output = RowParallelLinear(parts, output_name, features, width, bias=True)
        self._attention_norm = _load_layer_norm(parts, config, f"{name}.{names.attention_norm}")

        inner = parts.shard(config.intermediate_size)
        up_name = f"{name}.intermediate.dense"
        self._up = ActivatedLinear(parts, up_name, width, inner, config.mlp_activation)
        self._down = RowParallelLinear(parts, f"{name}.output.dense", inner, width, bias=True)
        self._mlp_norm = _load_layer_norm(parts, config, f"{name}.output.LayerNorm")

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Updates `residual` in place. `x` and the result are it, in the activations' dtype."""
        kernels = self._kernels
        qkv = self._qkv(x, batch)
        heads = kernels.encoder_attention(qkv, self._heads, self._scale, self._position_bias, batch)
        x = kernels.add_layer_norm(self._output(heads, batch), residual, self._attention_norm)
        update = self._down(self._up(x, batch), batch)
        return kernels.add_layer_norm(update, residual, self._mlp_norm)


def _load_layer_norm(parts: Parts, config: EncoderConfig, name: str) -> LayerNormParams:
    # The first BERT checkpoints keep TensorFlow's names.
    weight, bias = ("weight", "bias")
    if not parts.has(f"{name}.weight") and parts.has(f"{name}.gamma"):
        weight, bias = ("gamma", "beta")
    return LayerNormParams(
        weight=parts.tensor(f"{name}.{weight}", config.hidden_size),
        bias=parts.tensor(f"{name}.{bias}", config.hidden_size),
        epsilon=config.norm_epsilon,
    )


def _load_position_bias(parts: Parts, config: EncoderConfig, name: str) -> Tensor:
    """Returns MPNet's bias for each of this rank's heads, and each offset of a key from a query.

    Half the buckets are for earlier keys, and half for later ones. In each half, a short distance
    has a bucket of its own, and the longer ones share buckets on a logarithmic scale.
    """
    shape = config.num_position_buckets, config.num_heads
    table = parts.tensor(f"{name}.relative_attention_bias.weight", *shape)
    half = config.num_position_buckets // 2
    num_exact = half // 2

    offsets = torch.arange(-_BIAS_REACH, _BIAS_REACH + 1)
    distances = offsets.abs()
    ratios = distances.clamp(min=num_exact) / num_exact
    far_share = ratios.log() / math.log(_BIAS_REACH / num_exact)  # from 0 to 1
    far_buckets = (num_exact + (far_share * (half - num_exact)).long()).clamp(max=half - 1)
    buckets = torch.where(distances < num_exact, distances, far_buckets) + half * (offsets > 0)

    heads = parts.shard(config.num_heads).part
    return table[buckets.to(table.device), heads.start : heads.stop].T.contiguous()
