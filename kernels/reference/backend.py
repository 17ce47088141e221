"""The reference back end, which is written for clarity and not for speed."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.batch import Batch, BatchShape, SamplingMetadata
from nanoserve.kernels.int8 import (
    ACTIVATION_GROUP_SIZE,
    cached_head_bytes,
    quantize_fp8,
    quantize_int8,
    split_cache_blocks,
)
from nanoserve.kernels.interface import linear_by_segments
from nanoserve.kernels.layer_types import (
    Activation,
    AttentionHeads,
    AttentionParams,
    NormParams,
    PointwiseActivation,
)
from nanoserve.kernels.matrices import (
    ExpertWeights,
    FusedMatrix,
    LinearWeight,
    LoraWeights,
    Matrix,
    RowMajorQuantized,
    pack_row_major,
)
from nanoserve.kernels.quantized import QuantizedWeight, Weight, dequantize
from nanoserve.kernels.reference import encoder
from nanoserve.kernels.reference.delta_net import delta_net
from nanoserve.kernels.reference.experts import mix_experts, route

_ACTIVATIONS: dict[PointwiseActivation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class ReferenceKernels:
    """Implements `Kernels` in plain torch on the CPU, with float32 activations.

    The tests compare the other back ends with it. It also serves where the C++ was not built.
    """

    name = "reference"
    batch_invariant = False
    device = torch.device("cpu")
    activation_dtype = torch.float32
    min_block_size = 16
    needs_warmup = False

    def pack(
        self, weight: Weight, bias: Tensor | None = None, is_compute_bound: bool = False
    ) -> Matrix:
        return pack_row_major(weight, bias, self.device)

    def cache_bytes_per_token(self, heads: AttentionHeads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * cached_head_bytes(heads.size, dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        rows = token_ids - first_id
        clamped_rows = rows.clamp(0, table.outputs - 1)
        is_in_shard = rows == clamped_rows
        embeddings = _weight_rows(table, clamped_rows).float() * scale
        return torch.where(is_in_shard[:, None], embeddings, 0)

    add_embeddings = staticmethod(encoder.add_embeddings)

    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        gate: Activation | None = None,
        activation: PointwiseActivation | None = None,
    ) -> Tensor:
        if activation:
            return _ACTIVATIONS[activation](self.linear(x, weight))
        if isinstance(weight, FusedMatrix):
            return linear_by_segments(self, x, weight, gate)
        if isinstance(weight, RowMajorQuantized):
            product = _quantized_product(x.float(), weight.weight)
        else:
            product = functional.linear(x.to(weight.data.dtype), weight.data).float()
        if weight.bias is not None:
            product += weight.bias
        return self.act_and_mul(product, gate) if gate else product

    def stack_experts(
        self, gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix]
    ) -> ExpertWeights:
        return ExpertWeights(tuple(gate_ups), tuple(downs))

    route = staticmethod(route)
    experts = mix_experts

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first_column: int
    ) -> None:
        columns = slice(first_column, first_column + weight.outputs)
        for slot, lora_rank in enumerate(weight.lora_ranks.tolist()):
            down = weight.down[slot, :lora_rank, : x.shape[1]].float()
            up = weight.up[slot, :lora_rank, : weight.outputs].float()
            uses_slot = slots == slot
            out[uses_slot, columns] += x[uses_slot] @ down.T @ up

    def add_rms_norm(
        self,
        update: Tensor | None,
        residual: Tensor,
        norm: NormParams,
        update_scale: float = 1,
        sum_scale: float = 1,
    ) -> Tensor:
        if update is not None:
            residual += update * update_scale
            residual *= sum_scale
        return _rms_norm(residual, norm)

    add_layer_norm = staticmethod(encoder.add_layer_norm)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns).float()

    def apply_gate(
        self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu_tanh"]
    ) -> Tensor:
        return _ACTIVATIONS[activation](gate) * x

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return _ACTIVATIONS[activation](gate) * up

    def rope_and_cache(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        qk_norms: tuple[NormParams, NormParams] | None,
        rope_table: Tensor,
        cache: Tensor,
        batch: Batch,
        value_norm: NormParams | None = None,
    ) -> None:
        query_norm, key_norm = qk_norms or (None, None)
        cos_sin = rope_table[batch.rope_rows] if rope_table.shape[1] > 0 else None
        query, keys_and_values = _split_queries(qkv, heads)
        _norm_and_rope(query, query_norm, cos_sin)
        if keys_and_values.shape[1] == 0:
            return
        key, value = keys_and_values.chunk(2, dim=1)
        _norm_and_rope(key, key_norm, cos_sin)
        _norm_and_rope(value, value_norm, None)
        _write_cache(cache, heads, batch, key, value)

    def attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        queries, _ = _split_queries(qkv, heads)
        block_size = batch.block_size
        token_ranges = pairwise(batch.query_starts.tolist())
        results = []
        for (start, end), table_row in zip(token_ranges, batch.table_rows.tolist(), strict=True):
            query_positions = batch.positions[start:end]
            seq_len = int(query_positions[-1]) + 1
            first_key = max(int(query_positions[0]) + 1 - params.window, 0) if params.window else 0
            key_positions = torch.arange(first_key, seq_len)
            block_ids = batch.block_tables[table_row, key_positions // block_size]
            slots = block_ids * block_size + key_positions % block_size
            key, value = _read_cache(cache, heads, block_size, slots).permute(1, 2, 0, 3)

            # The letters are: query, key, KV head, query head in its group, and head dimension.
            query = queries[start:end].unflatten(1, (heads.kv, -1))
            products = torch.einsum("qhgd,hkd->hgqk", query, key).flatten(0, 1)
            offsets = key_positions - query_positions[:, None]
            weights = _attention_weights(products, offsets, params).unflatten(0, (heads.kv, -1))
            results.append(torch.einsum("hgqk,hkd->qhgd", weights, value).flatten(1))
        return torch.cat(results)

    def encoder_attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        scale: float,
        position_bias: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        params = AttentionParams(scale, causal=False, position_bias=position_bias)
        by_head = qkv.unflatten(1, (3, heads.query, heads.size))
        out = qkv.new_zeros(len(qkv), heads.query, heads.size)
        for start, end in pairwise(batch.query_starts.tolist()):
            query, key, value = by_head[start:end].permute(1, 2, 0, 3)
            positions = torch.arange(end - start)
            weights = _attention_weights(query @ key.mT, positions - positions[:, None], params)
            out[start:end] = (weights @ value).transpose(0, 1)
        return out.flatten(1)

    pool = staticmethod(encoder.pool)
    l2_normalize = staticmethod(encoder.l2_normalize)
    delta_net = staticmethod(delta_net)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        bits = (bitmask[:, token_ids // 8] >> (token_ids % 8)) & 1
        logits[rows] = logits[rows].masked_fill(bits == 0, -torch.inf)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        for row in range(len(logits)):
            out[row] = _sample_row(logits[row], metadata, row)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        return None

    def run_once(self, step: Callable[[], Tensor]) -> Tensor:
        return step()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step

    def drop_captures(self) -> None:
        pass


def _weight_rows(matrix: Matrix, rows: Tensor) -> Tensor:
    if isinstance(matrix, RowMajorQuantized):
        return dequantize(matrix.weight.select_outputs(rows))
    return matrix.data[rows]


def _quantized_product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """Integer codes are multiplied by int8 activations, as the C++ kernels multiply them."""
    if weight.input_order is not None:
        # UNUSED_COLUMN is the last index, which is that of the padding.
        x = functional.pad(x, (0, 1))[:, weight.input_order]
    if not weight.codes.is_floating_point():
        x = _fake_quantize(x)
    return functional.linear(x, weight.column_values())


def _fake_quantize(x: Tensor) -> Tensor:
    """Quantizes activations [tokens, inputs] to int8 in groups, and dequantizes them again."""
    num_inputs = x.shape[1]
    padded = functional.pad(x, (0, -num_inputs % ACTIVATION_GROUP_SIZE))
    values, scales = quantize_int8(padded.unflatten(1, (-1, ACTIVATION_GROUP_SIZE)))
    return (values * scales).flatten(1)[:, :num_inputs]


def _rms_norm(x: Tensor, norm: NormParams) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _split_queries(qkv: Tensor, heads: AttentionHeads) -> tuple[Tensor, Tensor]:
    """Returns views of the queries and of the other heads, both [tokens, heads, head size]."""
    by_head = qkv.view(len(qkv), -1, heads.size)
    return by_head[:, : heads.query], by_head[:, heads.query :]


def _norm_and_rope(x: Tensor, norm: NormParams | None, cos_sin: Tensor | None) -> None:
    """Changes `x` [tokens, heads, head size] in place. `cos_sin` is [tokens, rotary size]."""
    if norm is not None:
        x.copy_(_rms_norm(x, norm))
    if cos_sin is None:
        return
    rotary_size = cos_sin.shape[1]
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    x1, x2 = x[..., :rotary_size].chunk(2, dim=-1)
    x[..., :rotary_size] = torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1)


def _attention_weights(products: Tensor, offsets: Tensor, params: AttentionParams) -> Tensor:
    """Turns `products` [heads, queries, keys] into the softmax's weights, of the same shape.

    `offsets` [queries, keys] is each key's position minus each query's.
    """
    scores = products * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    if params.position_bias is not None:
        reach = params.position_bias.shape[1] // 2
        scores += params.position_bias[:, offsets.clamp(-reach, reach) + reach]
    if params.causal:
        scores.masked_fill_(offsets > 0, -torch.inf)
    if params.window:
        scores.masked_fill_(offsets.abs() >= params.window, -torch.inf)
    if params.sinks is None:
        return scores.softmax(dim=-1)
    sinks = params.sinks[:, None, None].expand(-1, len(offsets), 1)
    return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


def _write_cache(
    cache: Tensor, heads: AttentionHeads, batch: Batch, key: Tensor, value: Tensor
) -> None:
    """Writes keys and values, both [tokens, KV heads, head size], to the tokens' slots."""
    stored, scales = split_cache_blocks(cache, (batch.block_size, 2, heads.kv, heads.size))
    slots = batch.slot_mapping // batch.block_size, batch.slot_mapping % batch.block_size
    # A finite value can overflow in the cache's dtype, so it is checked after the conversion.
    stored_value = value.to(cache.dtype) if scales is None else value
    is_finite = stored_value.isfinite().all(-1, keepdim=True)
    entries = torch.stack((key.where(is_finite, torch.nan), value.where(is_finite, 0)), dim=1)
    if scales is None:
        stored[slots] = entries.to(cache.dtype)
    else:
        quantize = quantize_int8 if cache.dtype == torch.int8 else quantize_fp8
        stored[slots], scales[slots] = quantize(entries)


def _read_cache(cache: Tensor, heads: AttentionHeads, block_size: int, slots: Tensor) -> Tensor:
    """Returns float32 [slots, key or value, KV heads, head size]."""
    stored, scales = split_cache_blocks(cache, (block_size, 2, heads.kv, heads.size))
    places = slots // block_size, slots % block_size
    entries = stored[places].float()
    return entries if scales is None else entries * scales[places]


def _sample_row(logits: Tensor, metadata: SamplingMetadata, row: int) -> int:
    """Samples from one row's logits in the textbook way, with a sort."""
    logits = logits[: int(metadata.vocab_size[row])].double()
    if not logits.max().isfinite():  # The maximum of a row with a NaN is NaN.
        return -1
    if metadata.temperature[row] == 0:
        return int(logits.argmax())

    # The weights are probabilities, scaled so that the most likely token's is 1.
    weights = ((logits - logits.max()) / metadata.temperature[row]).exp()
    top_k = int(metadata.top_k[row])
    if 0 < top_k < len(logits):
        weights[logits < logits.topk(top_k).values[-1]] = 0
    if metadata.top_p[row] < 1:
        descending = weights.sort(descending=True).values
        last_kept = (descending.cumsum(0) < metadata.top_p[row] * descending.sum()).sum()
        weights[weights < descending[last_kept]] = 0
    weights[weights < metadata.min_p[row]] = 0
    noise = _exponential_noise(int(metadata.rng_keys[row]), len(weights))
    return int((weights / noise).argmax())


def _exponential_noise(rng_key: int, vocab_size: int) -> Tensor:
    """Returns the noise of each token id. The other back ends compute the same hash."""
    key_low = np.uint32(rng_key & 0xFFFFFFFF)
    key_high = np.uint32((rng_key >> 32) & 0xFFFFFFFF)
    token_ids = np.arange(vocab_size, dtype=np.uint32)
    bits = _murmur_mix(_murmur_mix(token_ids + key_low) ^ key_high)
    uniform = ((bits >> 9) + 0.5) * 2.0**-23  # It is never 0 or 1, and is exact in float32.
    return torch.from_numpy(-np.log(uniform))


def _murmur_mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))
