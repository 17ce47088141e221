"""Attention over the paged KV cache, in tiles, with an online softmax and split-KV.

A tile's rows are (token, query head) pairs of one KV head, so grouped-query heads share their
loads. Short queries (decode, or a few draft tokens) are bound by memory, and use small tiles. Long
queries (prefill) are bound by arithmetic, and use large tiles. Each kind has its own launch.

attention_work.py decides which program takes which rows and keys. `_paged_attention` computes those
tasks, and `_merge_splits` combines the results of tiles whose keys were split over several tasks.

An option of `AttentionParams` that is off reaches the kernels as None or as a constant, so no code
is compiled for it. The values of the scale and the softcap are arguments, and cause no recompile.
Scores are multiplied by log2(e), which lets the softmax use exp2.

In the kernels, GROUP_SIZE is the number of query heads for each KV head, and BLOCK_DIMS is the head
size padded to a power of two. BLOCK_SIZE is the number of tokens in a block of the KV cache.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.attention_work import (
    KeyRange,
    SplitPlan,
    WorkList,
    build_work_list,
    load_merge,
    load_task,
)
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.int8 import split_int8_cache
from nanoserve.kernels.interface import AttentionHeads, AttentionParams, Batch

_LOG2_E = tl.constexpr(math.log2(math.e))
_MIN_TILE = 16  # A matrix instruction needs at least this many rows and columns.
# A multiprocessor runs three programs with small tiles at once. Twice as many tasks make two waves,
# so that little of the GPU is idle at the end.
_SHORT_TASKS_PER_MULTIPROCESSOR = 6
# Above this head size, the sums of the 64 rows that wgmma needs would spill from the registers.
_MAX_NARROW_HEAD_SIZE = 256
_WIDE_HEAD_TILE_BYTES = 32 << 10  # A tile of wider heads holds this many bytes of queries.
_MERGE_BLOCK_FLOATS = 4096  # A merging program loads this many floats of partial results at once.
_MERGE_PROGRAMS_PER_TILE = 8


@triton.jit
def _load_keys_and_values(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_scales: tl.tensor | None,
    value_scales: tl.tensor | None,
    entries: tl.tensor,  # [keys, 1]: slot * KV heads + KV head
    is_cached: tl.tensor,  # [keys, 1]
    query: tl.tensor,  # [rows, BLOCK_DIMS]
    HEAD_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns keys and values, both [keys, BLOCK_DIMS]. Int8 is dequantized to `query.dtype`."""
    dims = tl.arange(0, query.shape[1])[None, :]
    key = tl.load(key_cache + entries * HEAD_SIZE + dims, is_cached & (dims < HEAD_SIZE), other=0)
    value = tl.load(
        value_cache + entries * HEAD_SIZE + dims, is_cached & (dims < HEAD_SIZE), other=0
    )
    if key_scales is not None and value_scales is not None:
        key = (key * tl.load(key_scales + entries, is_cached, other=0.0)).to(query.dtype)
        value = (value * tl.load(value_scales + entries, is_cached, other=0.0)).to(query.dtype)
    return key, value


@triton.jit
def _online_softmax_step(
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
def _head_indices(
    rows: tl.tensor, kv_head: tl.tensor, GROUP_SIZE: tl.constexpr, HEADS_PER_TOKEN: tl.constexpr
) -> tl.tensor:
    """Returns [rows, 1]: the index of each row's head in a flat [tokens * HEADS_PER_TOKEN]."""
    tokens = (rows // GROUP_SIZE).to(tl.int64)
    return (tokens * HEADS_PER_TOKEN + kv_head * GROUP_SIZE + rows % GROUP_SIZE)[:, None]


@triton.jit
def _apply_softcap(scores: tl.tensor, softcap: float) -> tl.tensor:
    """Returns softcap * tanh(scores / softcap), with an error of about softcap * float32's epsilon.

    Triton has no portable tanh, so this uses tanh(z) = 2 sigmoid(2z) - 1.
    """
    return 2 * softcap * tl.sigmoid(scores * (2 / softcap)) - softcap


@triton.jit
def _load_position_bias(
    position_bias: tl.tensor,  # [query heads, 2 * REACH + 1]
    heads: tl.tensor,  # [rows]: each row's query head
    offsets: tl.tensor,  # [rows, keys]: the key's position minus the query's
    REACH: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, keys]: what the position bias adds to each score."""
    columns = REACH + tl.minimum(tl.maximum(offsets, -REACH), REACH)
    indices = heads[:, None] * (2 * REACH + 1) + columns
    return tl.load(position_bias + indices) * _LOG2_E


@triton.jit
def _sink_weights(sinks: tl.tensor, heads: tl.tensor, max_score: tl.tensor) -> tl.tensor:
    """Returns [rows]: what each row's sink adds to a sum of weights relative to `max_score`.

    Only the kernel that writes a row to `out` adds this, so a sink counts once however the keys
    are split. If a weight overflows, the row's result is zero, which is also its limit.
    """
    return tl.exp2(tl.load(sinks + heads) * _LOG2_E - max_score)


@triton.jit(do_not_specialize=["table_width"])
def _paged_attention(
    qkv: tl.tensor,  # [tokens, (GROUP_SIZE + 2) * KV_HEADS, HEAD_SIZE]
    key_cache: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    value_cache: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    key_scales: tl.tensor | None,  # [slots, KV_HEADS], for an int8 cache
    value_scales: tl.tensor | None,  # [slots, KV_HEADS], for an int8 cache
    block_tables: tl.tensor,  # [max sequences, table_width]
    counts: tl.tensor,  # WorkList.counts
    tasks: tl.tensor,  # WorkList.tasks
    out: tl.tensor,  # [tokens, GROUP_SIZE * KV_HEADS, HEAD_SIZE]
    partial_out: tl.tensor,  # [max partials, KV_HEADS, BLOCK_ROWS, HEAD_SIZE]
    partial_lse: tl.tensor,  # [max partials, KV_HEADS, BLOCK_ROWS]
    sinks: tl.tensor | None,  # [GROUP_SIZE * KV_HEADS]
    position_bias: tl.tensor | None,  # [GROUP_SIZE * KV_HEADS, 2 * BIAS_REACH + 1]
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
    query_heads = _head_indices(rows, kv_head, GROUP_SIZE, (GROUP_SIZE + 2) * KV_HEADS)
    query_offsets = query_heads * HEAD_SIZE + dims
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
            slots = block_ids.to(tl.int64) * BLOCK_SIZE + key_positions % BLOCK_SIZE
            entries = (slots * KV_HEADS + kv_head)[:, None]
            key, value = _load_keys_and_values(
                key_cache,
                value_cache,
                key_scales,
                value_scales,
                entries,
                is_cached[:, None],
                query,
                HEAD_SIZE,
            )
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * softmax_scale
            if softcap is not None:
                scores = _apply_softcap(scores, softcap)
            if position_bias is not None:
                offsets = key_positions[None, :] - query_positions
                scores += _load_position_bias(position_bias, heads, offsets, BIAS_REACH)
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
            max_score, weight_sum, accumulator = _online_softmax_step(
                max_score, weight_sum, accumulator, scores, value
            )

    if sinks is not None:
        weight_sum += tl.where(partial < 0, _sink_weights(sinks, heads, max_score), 0.0)
    # A row may see no key of its split. Its max_score then stays so low that the merge gives it no
    # weight.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    accumulator /= weight_sum[:, None]
    if partial < 0:
        out_heads = _head_indices(rows, kv_head, GROUP_SIZE, GROUP_SIZE * KV_HEADS)
        out_offsets = out_heads * HEAD_SIZE + dims
        tl.store(out + out_offsets, accumulator.to(out.dtype.element_ty), in_bounds)
    else:
        partial_rows = (partial * KV_HEADS + kv_head) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        tl.store(partial_out + partial_rows[:, None] * HEAD_SIZE + dims, accumulator, in_bounds)
        tl.store(partial_lse + partial_rows, max_score + tl.log2(weight_sum), rows < end_row)


@triton.jit
def _merge_splits(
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
    out_heads = _head_indices(first_row + rows_in_tile, kv_head, GROUP_SIZE, GROUP_SIZE * KV_HEADS)
    in_bounds = is_row[:, None] & (dims < HEAD_SIZE)[None, :]
    out_pointers = out + out_heads * HEAD_SIZE + dims[None, :]
    tl.store(out_pointers, merged.to(out.dtype.element_ty), in_bounds)


@dataclass(frozen=True)
class _LaunchConfig:
    """The tile sizes and launch options for one launch of `_paged_attention`."""

    plan: SplitPlan
    num_threads: int
    num_stages: int  # The depth of the software pipeline that prefetches keys and values.


def _launch_config(
    chip: Chip, heads: AttentionHeads, itemsize: int, has_bias: bool, is_short: bool
) -> _LaunchConfig:
    """Picks the largest tiles whose sums fit the registers and whose operands fit shared memory."""
    head_bytes = _pad_to_tile(heads.size) * itemsize
    max_short_rows = _pad_to_tile(heads.query // heads.kv)
    if is_short:
        tile_rows = max_short_rows
        num_threads = 128
        target_programs = _SHORT_TASKS_PER_MULTIPROCESSOR * chip.multiprocessors
        min_split_keys = 128
    else:
        tile_rows = 128 if head_bytes <= 256 else 64
        num_threads = 128 if head_bytes <= 128 else 256
        target_programs = chip.multiprocessors
        min_split_keys = 512
    block_keys = 64 if head_bytes <= 256 else 32

    if heads.size > _MAX_NARROW_HEAD_SIZE:
        # If one token's group has more rows than this, even its decode counts as a long query.
        max_rows = _WIDE_HEAD_TILE_BYTES // head_bytes
        max_short_rows = min(max_short_rows, max_rows)
        tile_rows = min(tile_rows, max_rows)
        num_threads = 256
        block_keys = _MIN_TILE
    elif has_bias and not is_short:
        # Each score needs further registers for its bias and for the address of that bias.
        num_threads = 256
        block_keys //= 2

    def fits(block_keys: int, num_buffers: int = 2) -> bool:
        """Whether shared memory holds the queries and the operands of `num_buffers` blocks."""
        bias_bytes = tile_rows * block_keys * torch.float32.itemsize if has_bias else 0
        buffer_bytes = 2 * block_keys * head_bytes + bias_bytes
        return tile_rows * head_bytes + num_buffers * buffer_bytes <= chip.shared_bytes

    while block_keys > _MIN_TILE and not fits(block_keys):
        block_keys //= 2

    # The load from the block table takes two stages of its own, so keys are prefetched only with
    # five. Large tiles then need a third buffer, because wgmma reads its operands asynchronously.
    can_prefetch_keys = chip.warp_size == 32 and (is_short or fits(block_keys, num_buffers=3))
    if not fits(block_keys):
        num_stages = 1
    elif can_prefetch_keys:
        num_stages = 5
    else:
        num_stages = 3

    plan = SplitPlan(
        is_short=is_short,
        max_short_rows=max_short_rows,
        tile_rows=tile_rows,
        block_keys=block_keys,
        target_tasks=max(target_programs // heads.kv, 1),
        min_split_keys=min_split_keys,
    )
    return _LaunchConfig(plan, num_threads, num_stages)


def _pad_to_tile(size: int) -> int:
    """Rounds up to a power of two that a matrix instruction accepts."""
    return max(_MIN_TILE, 1 << (size - 1).bit_length())


class CacheViews(NamedTuple):
    """The parts of one layer's KV cache, in the order in which the kernels take them."""

    keys: Tensor  # [slots, KV heads, head size]
    values: Tensor  # [slots, KV heads, head size]
    key_scales: Tensor | None = None  # [slots, KV heads, 1], for an int8 cache
    value_scales: Tensor | None = None  # [slots, KV heads, 1], for an int8 cache


def split_cache(cache: Tensor) -> CacheViews:
    if cache.dtype != torch.int8:
        return CacheViews(*cache)
    quantized, scales = split_int8_cache(cache)
    return CacheViews(*quantized, *scales)


def paged_attention(
    chip: Chip,
    qkv: Tensor,
    heads: AttentionHeads,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
) -> Tensor:
    """Implements `Kernels.attention`.

    The launches depend only on the batch's shape, so a CUDA graph can capture them.
    """
    out = qkv.new_empty(len(qkv), heads.query * heads.size)
    group_size = heads.query // heads.kv
    max_query_rows = batch.max_query_len * group_size
    key_range = KeyRange(params.causal, params.window)
    has_bias = params.position_bias is not None
    for is_short in (False, True):
        config = _launch_config(chip, heads, qkv.itemsize, has_bias, is_short)
        may_have_long_queries = max_query_rows > config.plan.max_short_rows
        if not is_short and not may_have_long_queries:
            continue
        # Layers share a work list if they would build it from the same arguments.
        arguments = group_size, key_range, config.plan
        if arguments not in batch.attention_metadata:
            batch.attention_metadata[arguments] = build_work_list(batch, *arguments)
        work = batch.attention_metadata[arguments]
        _launch(chip, qkv, heads, params, cache, batch, config, work, out)
    return out


def _launch(
    chip: Chip,
    qkv: Tensor,
    heads: AttentionHeads,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    config: _LaunchConfig,
    work: WorkList,
    out: Tensor,
) -> None:
    """Runs a work list's tasks, and then its merges."""
    group_size = heads.query // heads.kv
    tile_rows = config.plan.tile_rows
    block_dims = _pad_to_tile(heads.size)
    partial_lse = qkv.new_empty(work.max_partials, heads.kv, tile_rows, dtype=torch.float32)
    partial_out = partial_lse.new_empty(*partial_lse.shape, heads.size)
    softmax_scale = params.scale * _LOG2_E.value
    softcap = params.softcap * _LOG2_E.value if params.softcap else None
    sinks = None if params.sinks is None else params.sinks.contiguous()
    position_bias = None if params.position_bias is None else params.position_bias.contiguous()
    bias_reach = 0 if position_bias is None else position_bias.shape[1] // 2
    _paged_attention[(len(work.tasks) * heads.kv,)](
        qkv,
        *split_cache(cache),
        batch.block_tables,
        work.counts,
        work.tasks,
        out,
        partial_out,
        partial_lse,
        sinks,
        position_bias,
        batch.block_tables.shape[1],
        softmax_scale,
        softcap,
        GROUP_SIZE=group_size,
        KV_HEADS=heads.kv,
        HEAD_SIZE=heads.size,
        IS_CAUSAL=params.causal,
        WINDOW=params.window,
        BIAS_REACH=bias_reach,
        BLOCK_SIZE=batch.block_size,
        IS_SHORT=config.plan.is_short,
        BLOCK_ROWS=tile_rows,
        BLOCK_KEYS=config.plan.block_keys,
        BLOCK_DIMS=block_dims,
        num_warps=chip.num_warps(config.num_threads),
        num_stages=config.num_stages,
    )

    merge_rows = tile_rows // _MERGE_PROGRAMS_PER_TILE
    max_used_rows = min(tile_rows, batch.max_query_len * group_size)
    _merge_splits[triton.cdiv(max_used_rows, merge_rows), heads.kv, len(work.merges)](
        partial_out,
        partial_lse,
        work.counts,
        work.merges,
        out,
        sinks,
        GROUP_SIZE=group_size,
        KV_HEADS=heads.kv,
        HEAD_SIZE=heads.size,
        TILE_ROWS=tile_rows,
        BLOCK_ROWS=merge_rows,
        BLOCK_SPLITS=max(_MERGE_BLOCK_FLOATS // (merge_rows * block_dims), 1),
        BLOCK_DIMS=block_dims,
    )
