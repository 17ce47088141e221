"""The kernels in plain torch, as the others' oracle. Activations are float32."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.host_memory import untouched_zeros
from nanoserve.kernels.int8 import (
    INT8_GROUP,
    Int8Weight,
    Weight,
    as_float,
    round_to_int8,
    split_cache,
    vector_bytes,
)
from nanoserve.kernels.interface import (
    Activation,
    Batch,
    BatchShape,
    Heads,
    LoraWeights,
    Matrix,
    Norm,
    SamplingMetadata,
    plain_matrix,
)
from nanoserve.kernels.reference.sampling import sample_row


class ReferenceKernels:
    name = "reference"
    batch_invariant = False
    device = torch.device("cpu")
    activation_dtype = torch.float32
    smallest_block = 16
    compiles = False

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return plain_matrix(weight, bias, self.device)

    def new_cache(
        self, num_layers: int, num_tokens: int, heads: Heads, dtype: torch.dtype
    ) -> list[Tensor]:
        width = vector_bytes(heads.size, dtype) // dtype.itemsize
        return list(untouched_zeros((num_layers, num_tokens, 2, heads.kv, width), dtype))

    def cache_bytes_per_token(self, heads: Heads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * vector_bytes(heads.size, dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        rows = token_ids - first_id
        held = rows.clamp(0, table.outputs - 1)
        return torch.where((rows == held)[:, None], _rows(table, held).float() * scale, 0)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.scales is not None:
            groups = functional.pad(x, (0, -weight.inputs % INT8_GROUP)).unflatten(
                1, (-1, INT8_GROUP)
            )
            x = torch.mul(*round_to_int8(groups)).flatten(1)[:, : weight.inputs]
        rows = _rows(weight, slice(None))
        product = functional.linear(x.to(rows.dtype), rows).float()
        return product if weight.bias is None else product + weight.bias

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first: int
    ) -> None:
        for slot, rank in enumerate(weight.lora_ranks.tolist()):
            down, up = (
                weight.down[slot, :rank, : x.shape[1]],
                weight.up[slot, :rank, : weight.outputs],
            )
            rows = slots == slot
            out[rows, first : first + weight.outputs] += x[rows] @ down.float().T @ up.float()

    def add_rms_norm(self, update: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, norm)

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        if activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def rotate_and_cache(
        self,
        qkv: Tensor,
        heads: Heads,
        qk_norms: tuple[Norm, Norm] | None,
        rotations: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> None:
        query, key, value = _split(qkv, heads)
        for part, norm in zip((query, key), qk_norms or (None, None), strict=True):
            part.copy_(_rms_norm(part, norm) if norm else part)
            if size := rotations.shape[1]:
                cos, sin = rotations[batch.rotation_rows, None].chunk(2, dim=-1)
                x, y = part[..., :size].chunk(2, dim=-1)
                part[..., :size] = torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)
        is_int8 = cache.dtype == torch.int8
        is_finite = (value if is_int8 else value.to(cache.dtype)).isfinite().all(-1, keepdim=True)
        entries = torch.stack((key.where(is_finite, torch.nan), value.where(is_finite, 0)), dim=1)
        if is_int8:
            values, scales = split_cache(cache)
            values[batch.slot_mapping], scales[batch.slot_mapping] = round_to_int8(entries)
        else:
            cache[batch.slot_mapping] = entries.to(cache.dtype)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        queries = _split(qkv, heads)[0]
        results = []
        bounds = pairwise(batch.query_starts.tolist())
        for (start, end), row in zip(bounds, batch.table_rows.tolist(), strict=True):
            positions = batch.positions[start:end]
            length = int(positions[-1]) + 1
            at, size = torch.arange(length), batch.block_size
            slots = batch.block_tables[row, at // size] * size + at % size
            key, value = _cached(cache, slots).permute(1, 2, 0, 3)
            query = queries[start:end].unflatten(1, (heads.kv, -1))
            scores = torch.einsum("qhgd,hkd->hgqk", query, key) * heads.size**-0.5
            distance = positions[:, None] - at
            is_hidden = (distance < 0) | (distance >= (heads.window or length))
            weights = scores.masked_fill_(is_hidden, -torch.inf).softmax(dim=-1)
            results.append(torch.einsum("hgqk,hkd->qhgd", weights, value).flatten(1))
        return torch.cat(results)

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        ids = torch.arange(logits.shape[1], device=logits.device)
        is_banned = allowed[:, ids // 8] >> ids % 8 & 1 == 0
        logits[rows] = logits[rows].masked_fill(is_banned, -torch.inf)

    def sample(self, logits: Tensor, draws: SamplingMetadata, out: Tensor) -> None:
        for row in range(len(logits)):
            out[row] = sample_row(logits[row], draws, row)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        return None

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step

    def drop_captures(self) -> None:
        pass


def _rows(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    if matrix.scales is None:
        return matrix.data[rows]
    return as_float(Int8Weight(matrix.data[rows], matrix.scales.T[rows], matrix.span))


def _cached(cache: Tensor, slots: Tensor) -> Tensor:
    if cache.dtype != torch.int8:
        return cache[slots].float()
    values, scales = split_cache(cache)
    return values[slots] * scales[slots]


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of queries, keys and values, each [tokens, heads, size]."""
    by_head = qkv.view(len(qkv), -1, heads.size)
    return torch.split(by_head, [heads.query, heads.kv, heads.kv], dim=1)
