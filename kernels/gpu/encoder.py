"""The kernels of encoders and of pooling, each followed by the function that launches it.

Row offsets are int64 throughout, because a tensor may have more than 2**31 elements.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.gpu.attention_kernels import LOG2_E, load_position_bias, online_softmax_step
from nanoserve.kernels.gpu.chip import MIN_TILE, Chip, pad_to_tile
from nanoserve.kernels.interface import MIN_L2_NORM
from nanoserve.kernels.layer_types import AttentionHeads, LayerNormParams, PoolingMode

_QUERY_TILE_BYTES = 16 << 10  # The queries of one attention program take at most this much.
_POOLED_TOKENS = 32  # A pooling program loads this many tokens at once,
_POOLED_COLUMNS = 64  # and this many columns of each.


def _row_options(chip: Chip, size: int) -> dict[str, int]:
    """The constants and options of a kernel whose programs each take a whole row."""
    block = triton.next_power_of_2(size)
    return {"SIZE": size, "BLOCK": block, "num_warps": chip.num_warps(min(block // 8, 1024))}


@triton.jit(do_not_specialize=["num_ids"], do_not_specialize_on_alignment=["ids"])
def _add_embeddings(
    x: tl.tensor,  # [tokens, SIZE]
    table: tl.tensor,  # [num_ids, SIZE]
    ids: tl.tensor,  # [tokens]
    num_ids: int,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (tokens,)."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + token).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_added = (columns < SIZE) & (row >= 0) & (row < num_ids)
    pointers = x + token * SIZE + columns
    total = tl.load(pointers, is_added) + tl.load(table + row * SIZE + columns, is_added)
    tl.store(pointers, total, is_added)


def add_embeddings(chip: Chip, x: Tensor, table: Tensor, ids: Tensor) -> None:
    _add_embeddings[(len(x),)](x, table, ids, len(table), **_row_options(chip, x.shape[1]))


@triton.jit
def _add_layer_norm(
    update: tl.tensor | None,  # [tokens, SIZE]
    residual: tl.tensor,  # [tokens, SIZE]
    weight: tl.tensor,  # [SIZE]
    bias: tl.tensor,  # [SIZE]
    out: tl.tensor,  # [tokens, SIZE]
    epsilon: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (tokens,)."""
    columns = tl.arange(0, BLOCK)
    is_column = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(residual + offsets, is_column, other=0.0)
    if update is not None:
        x += tl.load(update + offsets, is_column, other=0.0).to(tl.float32)
    x = tl.where(is_column, x - tl.sum(x) / SIZE, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + epsilon)
    x = x * tl.load(weight + columns, is_column) + tl.load(bias + columns, is_column)
    tl.store(residual + offsets, x, is_column)
    tl.store(out + offsets, x.to(out.dtype.element_ty), is_column)


def add_layer_norm(
    chip: Chip, update: Tensor | None, residual: Tensor, norm: LayerNormParams, dtype: torch.dtype
) -> Tensor:
    out = torch.empty_like(residual, dtype=dtype)
    options = _row_options(chip, out.shape[1])
    epsilon = float(norm.epsilon)
    _add_layer_norm[(len(out),)](update, residual, norm.weight, norm.bias, out, epsilon, **options)
    return out


@triton.jit(do_not_specialize_on_alignment=["query_starts"])
def _encoder_attention(
    qkv: tl.tensor,  # [tokens, 3, HEADS, HEAD_SIZE]
    out: tl.tensor,  # [tokens, HEADS, HEAD_SIZE]
    query_starts: tl.tensor,  # [sequences + 1]
    position_bias: tl.tensor | None,  # [HEADS, 2 * BIAS_REACH + 1]
    softmax_scale: float,  # times log2(e)
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Computes a tile of one head's queries. The grid is (sequences, heads, most tiles of one)."""
    first_token = tl.load(query_starts + tl.program_id(0))
    length = tl.load(query_starts + tl.program_id(0) + 1) - first_token
    if tl.program_id(2) * BLOCK_ROWS >= length:
        return
    head = tl.program_id(1)
    width: tl.constexpr = HEADS * HEAD_SIZE
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    first_query = qkv + first_token.to(tl.int64) * 3 * width + head * HEAD_SIZE + dims
    positions = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_query = (positions < length) & (dims < HEAD_SIZE)
    query = tl.load(first_query + positions * 3 * width, is_query, other=0.0)

    max_score = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_DIMS], tl.float32)
    for start in range(0, length, BLOCK_KEYS):
        key_positions = start + tl.arange(0, BLOCK_KEYS)
        is_key = (key_positions[:, None] < length) & (dims < HEAD_SIZE)
        keys = first_query + key_positions[:, None] * 3 * width + width
        key = tl.load(keys, is_key, other=0.0)
        value = tl.load(keys + width, is_key, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * softmax_scale
        if position_bias is not None:
            heads = head + tl.zeros([BLOCK_ROWS], tl.int32)
            offsets = key_positions[None, :] - positions
            scores += load_position_bias(position_bias, heads, offsets, BIAS_REACH)
        scores = tl.where(key_positions[None, :] < length, scores, -float("inf"))
        max_score, weight_sum, accumulator = online_softmax_step(
            max_score, weight_sum, accumulator, scores, value
        )
    results = out + (first_token + positions).to(tl.int64) * width + head * HEAD_SIZE + dims
    tl.store(results, (accumulator / weight_sum[:, None]).to(out.dtype.element_ty), is_query)


def encoder_attention(
    chip: Chip,
    qkv: Tensor,
    heads: AttentionHeads,
    scale: float,
    position_bias: Tensor | None,
    batch: Batch,
) -> Tensor:
    """The launch depends only on the batch's shape, so a CUDA graph can capture it."""
    out = qkv.new_empty(len(qkv), heads.query * heads.size)
    block_dims = pad_to_tile(heads.size)
    tile_rows = min(max(_QUERY_TILE_BYTES // (block_dims * qkv.itemsize), MIN_TILE), 64)
    grid = len(batch.query_starts) - 1, heads.query, triton.cdiv(batch.max_query_len, tile_rows)
    _encoder_attention[grid](
        qkv,
        out,
        batch.query_starts,
        position_bias,
        scale * LOG2_E.value,
        HEADS=heads.query,
        HEAD_SIZE=heads.size,
        BIAS_REACH=0 if position_bias is None else position_bias.shape[1] // 2,
        BLOCK_ROWS=tile_rows,
        BLOCK_KEYS=max(tile_rows // 2, MIN_TILE),
        BLOCK_DIMS=block_dims,
        num_warps=chip.num_warps(128),
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["starts", "ends"])
def _pool(
    hidden: tl.tensor,  # [tokens, SIZE]
    starts: tl.tensor,  # [sequences]
    ends: tl.tensor,  # [sequences]
    out: tl.tensor,  # [sequences, SIZE]
    MODE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (sequences, blocks of a row)."""
    sequence = tl.program_id(0).to(tl.int64)
    start = tl.load(starts + sequence)
    end = tl.load(ends + sequence)
    if MODE == "first":
        end = tl.minimum(end, start + 1)
    elif MODE == "last":
        start = tl.maximum(start, end - 1)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    neutral: tl.constexpr = -float("inf") if MODE == "max" else 0.0
    partials = tl.full([BLOCK_TOKENS, BLOCK], neutral, tl.float32)
    for first in range(start, end, BLOCK_TOKENS):
        tokens = first + tl.arange(0, BLOCK_TOKENS)[:, None].to(tl.int64)
        in_bounds = (tokens < end) & (columns[None, :] < SIZE)
        values = tl.load(hidden + tokens * SIZE + columns[None, :], in_bounds, other=neutral)
        if MODE == "max":
            partials = tl.maximum(partials, values.to(tl.float32), tl.PropagateNan.ALL)
        else:
            partials += values.to(tl.float32)
    if MODE == "max":
        # tl.max skips NaN, so the sum of the NaNs brings it back.
        nans = tl.where(partials == partials, 0.0, partials)
        result = tl.max(partials, axis=0) + tl.sum(nans, axis=0)
    else:
        result = tl.sum(partials, axis=0) / (end - start)
    tl.store(out + sequence * SIZE + columns, tl.where(start < end, result, 0.0), columns < SIZE)


def pool(hidden: Tensor, starts: Tensor, ends: Tensor, mode: PoolingMode) -> Tensor:
    size = hidden.shape[1]
    out = hidden.new_empty(len(starts), size, dtype=torch.float32)
    grid = len(out), triton.cdiv(size, _POOLED_COLUMNS)
    _pool[grid](hidden, starts, ends, out, mode, size, _POOLED_TOKENS, _POOLED_COLUMNS)
    return out


@triton.jit
def _l2_normalize(
    x: tl.tensor,  # [rows, SIZE]
    out: tl.tensor,  # [rows, SIZE]
    min_norm: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (rows,)."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    values = tl.load(x + offsets, columns < SIZE, other=0.0).to(tl.float32)
    norm = tl.maximum(tl.sqrt(tl.sum(values * values)), min_norm, tl.PropagateNan.ALL)
    tl.store(out + offsets, values / norm, columns < SIZE)


def l2_normalize(chip: Chip, x: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.float32)
    _l2_normalize[(len(x),)](x, out, MIN_L2_NORM, **_row_options(chip, x.shape[1]))
    return out
