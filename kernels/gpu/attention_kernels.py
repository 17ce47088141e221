"""The kernels of attention over the paged KV cache: in tiles, with an online softmax and split-KV.

A tile's rows are (token, query head) pairs of one KV head, so grouped-query heads share their
loads. Short queries (decode, or a few draft tokens) are bound by memory, and use small tiles. Long
queries (prefill) are bound by arithmetic, and use large tiles. Each kind has its own launch.

attention_work.py decides which program takes which rows and keys. `attend_tiles` computes those
tasks, and `merge_splits` combines the results of tiles whose keys were split over several tasks.
attention.py chooses the tile sizes, and launches both.

An option of `AttentionParams` that is off reaches the kernels as None or as a constant, so no code
is compiled for it. The values of the scale and the softcap are arguments, and cause no recompile.
Scores are multiplied by log2(e), which lets the softmax use exp2.

In the kernels, GROUP_SIZE is the number of query heads for each KV head, and BLOCK_DIMS is the head
size padded to a power of two. BLOCK_SIZE is the number of tokens in a block of the KV cache.
"""

import math

import triton
import triton.language as tl

from nanoserve.kernels.gpu.attention_work import load_merge, load_task
from nanoserve.kernels.gpu.eight_bit import widen
from nanoserve.kernels.gpu.kv_cache import locate_keys
from nanoserve.kernels.gpu.pointwise import apply_softcap

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _multiply_keys_and_load_values(
    keys: tl.tensor,  # [keys, 1]: this and the next are the results of `locate_keys`.
    key_scales: tl.tensor,
    is_cached: tl.tensor,  # [keys, 1]
    query: tl.tensor,  # [rows, BLOCK_DIMS]
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns query @ keys.T as float32 [rows, keys], and the values as [keys, BLOCK_DIMS]."""
    dims = tl.arange(0, query.shape[1])[None, :]
    in_bounds = is_cached & (dims < HEAD_SIZE)
    key = tl.load(keys + dims, in_bounds, other=0.0)
    value = tl.load(keys + KV_HEADS * HEAD_SIZE + dims, in_bounds, other=0.0)
    if key.dtype.primitive_bitwidth == 8:
        # The keys' codes are exact in the query's dtype, so their scales go on the products.
        products = tl.dot(query, tl.trans(widen(key).to(query.dtype)), input_precision="ieee")
        products *= tl.trans(tl.load(key_scales, is_cached, other=0.0))
        value_scale = tl.load(key_scales + KV_HEADS, is_cached, other=0.0)
        value = (widen(value) * value_scale).to(query.dtype)
    else:
        products = tl.dot(query, tl.trans(key), input_precision="ieee")
    return products, value


@triton.jit
def online_softmax_step(
    max_score: tl.tensor,  # [rows]: FlashAttention's m
    weight_sum: tl.tensor,  # [rows]: FlashAttention's l
    accumulator: tl.tensor,  # [rows, BLOCK_DIMS]
    scores: tl.tensor,  # [rows, keys]
    value: tl.tensor,  # [keys, BLOCK_DIMS]
) -> tuple[tl.tensor, ...]:
    """Returns the first three arguments, updated with more keys. The softmax is in base 2."""
    new_max = tl.maximum(max_score, tl.max(scores, axis=1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    weight_sum = weight_sum * rescale + tl.sum(weights, axis=1)
    accumulator *= rescale[:, None]
    accumulator = tl.dot(weights.to(value.dtype), value, accumulator, input_precision="ieee")
    return new_max, weight_sum, accumulator


@triton.jit
def _head_offsets(
    rows: tl.tensor,
    kv_head: tl.tensor,
    token_stride: int,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, 1]: where each row's head begins in a tensor [tokens, token_stride]."""
    tokens = (rows // GROUP_SIZE).to(tl.int64)
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    return (tokens * token_stride + heads * HEAD_SIZE)[:, None]


@triton.jit
def load_position_bias(
    position_bias: tl.tensor,  # [query heads, 2 * REACH + 1]
    heads: tl.tensor,  # [rows]: each row's query head
    offsets: tl.tensor,  # [rows, keys]: the key's position minus the query's
    REACH: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, keys]: what the position bias adds to each score."""
    columns = REACH + tl.minimum(tl.maximum(offsets, -REACH), REACH)
    indices = heads[:, None] * (2 * REACH + 1) + columns
    return tl.load(position_bias + indices) * LOG2_E


@triton.jit
def _sink_weights(sinks: tl.tensor, heads: tl.tensor, max_score: tl.tensor) -> tl.tensor:
    """Returns [rows]: what each row's sink adds to a sum of weights relative to `max_score`.

    Only the kernel that writes a row to `out` adds this, so a sink counts once however the keys
    are split. If a weight overflows, the row's result is zero, which is also its limit.
    """
    return tl.exp2(tl.load(sinks + heads) * LOG2_E - max_score)


@triton.jit(do_not_specialize=["table_width"])
def attend_tiles(
    qkv: tl.tensor,  # [tokens, qkv_width], with the queries first
    cache: tl.tensor,  # kv_cache.py describes it.
    block_tables: tl.tensor,  # [max sequences, table_width]
    counts: tl.tensor,  # WorkList.counts
    tasks: tl.tensor,  # WorkList.tasks
    out: tl.tensor,  # [tokens, GROUP_SIZE * KV_HEADS, HEAD_SIZE]
    partial_out: tl.tensor,  # [max partials, KV_HEADS, BLOCK_ROWS, HEAD_SIZE]
    partial_lse: tl.tensor,  # [max partials, KV_HEADS, BLOCK_ROWS]
    sinks: tl.tensor | None,  # [GROUP_SIZE * KV_HEADS]
    position_bias: tl.tensor | None,  # [GROUP_SIZE * KV_HEADS, 2 * BIAS_REACH + 1]
    qkv_width: int,
    block_stride: int,
    table_width: int,
    softmax_scale: float,  # times log2(e)
    softcap: float | None,  # times log2(e)
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    IS_SHORT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Computes one task for one KV head. The grid is (max tasks * KV heads,).

    A task's KV heads have consecutive program ids, because their keys share DRAM pages. If the
    task's tile is split, it writes its result to `partial_out` and its log-sum-exp to
    `partial_lse`. Otherwise it writes to `out`.
    """
    task = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    if task >= tl.load(counts):
        return
    first_row, end_row, position_offset, table_row, first_key, end_key, partial = load_task(
        tasks, task
    )

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    in_bounds = (rows < end_row)[:, None] & (dims < HEAD_SIZE)
    query_offsets = _head_offsets(rows, kv_head, qkv_width, GROUP_SIZE, HEAD_SIZE) + dims
    query = tl.load(qkv + query_offsets, in_bounds, other=0.0)
    query_positions = (rows // GROUP_SIZE + position_offset)[:, None]
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    block_table = block_tables + table_row.to(tl.int64) * table_width

    # The keys fall into three parts. Part 0 is at the start of the sliding window, and every row
    # sees all of part 1. Part 2 is at the causal diagonal, or else at the end of the window or of
    # the sequence. Part 1 needs no mask. A short query puts all its keys in part 2, because the
    # mask costs it little, and each further loop would have to fill its own pipeline of loads.
    unmasked_start = first_key
    unmasked_end = first_key
    if not IS_SHORT:
        if WINDOW:
            last_position = (end_row - 1) // GROUP_SIZE + position_offset
            last_window_start = tl.maximum(last_position + 1 - WINDOW, 0)
            unmasked_start = tl.cdiv(last_window_start, BLOCK_KEYS) * BLOCK_KEYS
            unmasked_start = tl.minimum(tl.maximum(unmasked_start, first_key), end_key)
        first_position = first_row // GROUP_SIZE + position_offset
        if IS_CAUSAL:
            first_row_end_key = first_position + 1
        elif WINDOW:
            first_row_end_key = tl.minimum(first_position + WINDOW, end_key)
        else:
            first_row_end_key = end_key
        unmasked_end = first_row_end_key // BLOCK_KEYS * BLOCK_KEYS
        unmasked_end = tl.minimum(tl.maximum(unmasked_end, unmasked_start), end_key)
    part_bounds = first_key, unmasked_start, unmasked_end, end_key

    # The maximum starts finite, so that a fully masked block of keys gives no NaN.
    max_score = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_DIMS], tl.float32)
    # The parts before this one are empty, so no code is compiled for them.
    first_part: tl.constexpr = 2 if IS_SHORT else (0 if WINDOW else 1)
    for part in tl.static_range(first_part, 3):
        for start in range(part_bounds[part], part_bounds[part + 1], BLOCK_KEYS):
            key_positions = start + tl.arange(0, BLOCK_KEYS)
            is_cached = (
                tl.full([BLOCK_KEYS], True, tl.int1) if part == 1 else key_positions < end_key
            )
            block_ids = tl.load(block_table + key_positions // BLOCK_SIZE, is_cached, other=0)
            keys, key_scales = locate_keys(
                cache,
                block_stride,
                block_ids[:, None],
                key_positions[:, None] % BLOCK_SIZE,
                kv_head,
                KV_HEADS,
                HEAD_SIZE,
                BLOCK_SIZE,
            )
            products, value = _multiply_keys_and_load_values(
                keys, key_scales, is_cached[:, None], query, KV_HEADS, HEAD_SIZE
            )
            scores = products * softmax_scale
            if softcap is not None:
                scores = apply_softcap(scores, softcap)
            if position_bias is not None:
                offsets = key_positions[None, :] - query_positions
                scores += load_position_bias(position_bias, heads, offsets, BIAS_REACH)
            if part != 1:
                if IS_CAUSAL:
                    is_visible = key_positions[None, :] <= query_positions
                else:
                    is_visible = is_cached[None, :]
                    if WINDOW:
                        is_visible &= key_positions[None, :] < query_positions + WINDOW
                if WINDOW:
                    is_visible &= key_positions[None, :] > query_positions - WINDOW
                scores = tl.where(is_visible, scores, -float("inf"))
            max_score, weight_sum, accumulator = online_softmax_step(
                max_score, weight_sum, accumulator, scores, value
            )

    if sinks is not None:
        weight_sum += tl.where(partial < 0, _sink_weights(sinks, heads, max_score), 0.0)
    # A row may see no key of its split. Its max_score then stays so low that the merge gives it no
    # weight.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    accumulator /= weight_sum[:, None]
    if partial < 0:
        out_width = GROUP_SIZE * KV_HEADS * HEAD_SIZE
        out_offsets = _head_offsets(rows, kv_head, out_width, GROUP_SIZE, HEAD_SIZE) + dims
        tl.store(out + out_offsets, accumulator.to(out.dtype.element_ty), in_bounds)
    else:
        partial_rows = (partial * KV_HEADS + kv_head) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        tl.store(partial_out + partial_rows[:, None] * HEAD_SIZE + dims, accumulator, in_bounds)
        tl.store(partial_lse + partial_rows, max_score + tl.log2(weight_sum), rows < end_row)


@triton.jit
def merge_splits(
    partial_out: tl.tensor,  # [max partials, KV_HEADS, TILE_ROWS, HEAD_SIZE]
    partial_lse: tl.tensor,  # [max partials, KV_HEADS, TILE_ROWS]
    counts: tl.tensor,  # WorkList.counts
    merges: tl.tensor,  # WorkList.merges
    out: tl.tensor,  # [tokens, GROUP_SIZE * KV_HEADS, HEAD_SIZE]
    sinks: tl.tensor | None,  # [GROUP_SIZE * KV_HEADS]
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Averages a split tile's partial results, weighted by a softmax of their log-sum-exps.

    The grid is (blocks of a tile's rows, KV heads, max split tiles).
    """
    kv_head = tl.program_id(1)
    if tl.program_id(2) >= tl.load(counts + 1):
        return
    first_row, end_row, first_partial, num_splits = load_merge(merges, tl.program_id(2))
    if first_row + tl.program_id(0) * BLOCK_ROWS >= end_row:
        return
    rows_in_tile = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_row = first_row + rows_in_tile < end_row
    dims = tl.arange(0, BLOCK_DIMS)

    max_lse = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_DIMS], tl.float32)
    for first_split in range(0, num_splits, BLOCK_SPLITS):
        # The tensors in this loop are [splits, rows] and [splits, rows, dims].
        splits = first_split + tl.arange(0, BLOCK_SPLITS)[:, None]
        partial_tiles = (first_partial + splits) * KV_HEADS + kv_head
        partial_rows = partial_tiles * TILE_ROWS + rows_in_tile[None, :]
        is_partial = (splits < num_splits) & is_row[None, :]
        lse = tl.load(partial_lse + partial_rows, is_partial, other=-float("inf"))
        result_offsets = partial_rows[:, :, None] * HEAD_SIZE + dims[None, None, :]
        is_result = is_partial[:, :, None] & (dims < HEAD_SIZE)[None, None, :]
        results = tl.load(partial_out + result_offsets, is_result, other=0.0)

        new_max = tl.maximum(max_lse, tl.max(lse, axis=0))
        weights = tl.exp2(lse - new_max[None, :])
        rescale = tl.exp2(max_lse - new_max)
        weight_sum = weight_sum * rescale + tl.sum(weights, axis=0)
        accumulator = accumulator * rescale[:, None] + tl.sum(results * weights[:, :, None], axis=0)
        max_lse = new_max

    if sinks is not None:
        heads = kv_head * GROUP_SIZE + (first_row + rows_in_tile) % GROUP_SIZE
        weight_sum += _sink_weights(sinks, heads, max_lse)
    merged = accumulator / tl.where(is_row, weight_sum, 1.0)[:, None]
    out_width = GROUP_SIZE * KV_HEADS * HEAD_SIZE
    out_heads = _head_offsets(first_row + rows_in_tile, kv_head, out_width, GROUP_SIZE, HEAD_SIZE)
    in_bounds = is_row[:, None] & (dims < HEAD_SIZE)[None, :]
    tl.store(out + out_heads + dims[None, :], merged.to(out.dtype.element_ty), in_bounds)
