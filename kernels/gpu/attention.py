"""Causal attention over the paged cache, tile by tile, with an online softmax.

A tile's rows are (token, query head) pairs that read one KV head, so grouped queries share their
loads. Short queries (decoding, and a few drafts) are bound by memory and take small tiles; long
ones (prompts) are bound by arithmetic and take large tiles. Each kind has a launch of its own.
attention_work.py decides which program takes which rows and keys.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.attention_work import (
    SplitPlan,
    WorkList,
    list_work,
    load_merge,
    load_task,
)
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.int8 import split_cache
from nanoserve.kernels.interface import Batch, Heads

_SMALLEST_TILE = 16  # of a matrix instruction
# A multiprocessor runs three programs with small tiles at once. Twice as many tasks make two waves,
# so that little of the chip is idle at the end.
_SHORT_TASKS_PER_MULTIPROCESSOR = 6
_MERGED_AT_ONCE = 4096  # floats of partial results
_MERGE_PROGRAMS_PER_TILE = 8


@triton.jit
def _load_keys_and_values(
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor | None,
    value_scales: tl.tensor | None,
    entries: tl.tensor,
    is_cached: tl.tensor,
    query: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`entries` and `is_cached` are [keys, 1]. The results have the query's width and dtype."""
    i = tl.arange(0, query.shape[1])[None, :]
    key = tl.load(keys + entries * SIZE + i, is_cached & (i < SIZE), other=0)
    value = tl.load(values + entries * SIZE + i, is_cached & (i < SIZE), other=0)
    if key_scales is not None and value_scales is not None:
        key = (key * tl.load(key_scales + entries, is_cached, other=0.0)).to(query.dtype)
        value = (value * tl.load(value_scales + entries, is_cached, other=0.0)).to(query.dtype)
    return key, value


@triton.jit
def _add_to_softmax(
    peak: tl.tensor, total: tl.tensor, weighted: tl.tensor, scores: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax, in base 2. FlashAttention calls the three m, l and acc."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, axis=1)
    weighted *= decay[:, None]
    weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
    return new_peak, total, weighted


@triton.jit
def _head_offsets(
    rows: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr, TOKEN_HEADS: tl.constexpr
) -> tl.tensor:
    """Where each row's head is, counted in heads, in a tensor with TOKEN_HEADS for each token."""
    return ((rows // GROUP).to(tl.int64) * TOKEN_HEADS + kv_head * GROUP + rows % GROUP)[:, None]


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor | None,
    value_scales: tl.tensor | None,
    block_tables: tl.tensor,
    counts: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    table_width: int,
    scale: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    IS_SHORT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (tasks * KV heads,). A task's heads run together, because they share DRAM pages.

    A task of a split tile writes its result to `partials`, and its log-sum-exp to `log_totals`.
    """
    task = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    if task >= tl.load(counts):
        return
    first_row, end_row, position_offset, table_row, begin, end, partial = load_task(tasks, task)

    rows = first_row + tl.arange(0, ROWS)
    i = tl.arange(0, WIDTH)[None, :]
    is_real = (rows < end_row)[:, None] & (i < SIZE)
    at_query = _head_offsets(rows, kv_head, GROUP, (GROUP + 2) * KV_HEADS) * SIZE + i
    query = tl.load(qkv + at_query, is_real, other=0.0)
    positions = (rows // GROUP + position_offset)[:, None]
    table = block_tables + table_row.to(tl.int64) * table_width

    # The keys come in three parts: at the window's edge, seen by every row, and at the diagonal.
    # The middle one needs no mask. A short query takes all as one masked part: the mask costs it
    # little, and each further loop would have to fill its pipeline of loads.
    edge = begin
    diagonal = begin
    if not IS_SHORT:
        if WINDOW:
            last_position = (end_row - 1) // GROUP + position_offset
            edge = tl.cdiv(tl.maximum(last_position + 1 - WINDOW, 0), KEYS) * KEYS
            edge = tl.minimum(tl.maximum(edge, begin), end)
        diagonal = (first_row // GROUP + position_offset + 1) // KEYS * KEYS
        diagonal = tl.minimum(tl.maximum(diagonal, edge), end)
    bounds = begin, edge, diagonal, end

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a fully masked tile gives no NaN
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    first_part: tl.constexpr = 2 if IS_SHORT else 0 if WINDOW else 1  # earlier ones are empty
    for part in tl.static_range(first_part, 3):
        for first in range(bounds[part], bounds[part + 1], KEYS):
            at = first + tl.arange(0, KEYS)
            is_cached = tl.full([KEYS], True, tl.int1) if part == 1 else at < end
            blocks = tl.load(table + at // BLOCK_SIZE, is_cached, other=0).to(tl.int64)
            entries = ((blocks * BLOCK_SIZE + at % BLOCK_SIZE) * KV_HEADS + kv_head)[:, None]
            key, value = _load_keys_and_values(
                keys, values, key_scales, value_scales, entries, is_cached[:, None], query, SIZE
            )
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if part != 1:
                is_visible = at[None, :] <= positions
                if WINDOW:
                    is_visible &= at[None, :] > positions - WINDOW
                scores = tl.where(is_visible, scores, -float("inf"))
            peak, total, weighted = _add_to_softmax(peak, total, weighted, scores, value)

    # A row may see no key of its split. Its peak then gives it no weight in the merge.
    total = tl.where(total == 0, 1.0, total)
    weighted /= total[:, None]
    if partial < 0:
        at_out = _head_offsets(rows, kv_head, GROUP, GROUP * KV_HEADS) * SIZE + i
        tl.store(out + at_out, weighted.to(out.dtype.element_ty), is_real)
    else:
        parts = (partial * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(partials + parts[:, None] * SIZE + i, weighted, is_real)
        tl.store(log_totals + parts, peak + tl.log2(total), rows < end_row)


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    counts: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (blocks of a tile's rows, KV heads, split tiles). Works on [splits, rows, WIDTH]."""
    kv_head = tl.program_id(1)
    if tl.program_id(2) >= tl.load(counts + 1):
        return
    first_row, end_row, first_partial, num_splits = load_merge(merges, tl.program_id(2))
    if first_row + tl.program_id(0) * ROWS >= end_row:
        return
    in_tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = first_row + in_tile < end_row
    i = tl.arange(0, WIDTH)

    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, num_splits, SPLITS):
        splits = first + tl.arange(0, SPLITS)[:, None]
        parts = ((first_partial + splits) * KV_HEADS + kv_head) * TILE_ROWS + in_tile[None, :]
        is_part = (splits < num_splits) & is_row[None, :]
        logs = tl.load(log_totals + parts, is_part, other=-float("inf"))
        at_results = parts[:, :, None] * SIZE + i[None, None, :]
        is_result = is_part[:, :, None] & (i < SIZE)[None, None, :]
        results = tl.load(partials + at_results, is_result, other=0.0)

        new_peak = tl.maximum(peak, tl.max(logs, axis=0))
        weights = tl.exp2(logs - new_peak[None, :])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=0)
        weighted = weighted * decay[:, None] + tl.sum(results * weights[:, :, None], axis=0)
        peak = new_peak

    result = weighted / tl.where(is_row, total, 1.0)[:, None]
    heads = _head_offsets(first_row + in_tile, kv_head, GROUP, GROUP * KV_HEADS)
    is_real = is_row[:, None] & (i < SIZE)[None, :]
    tl.store(out + heads * SIZE + i[None, :], result.to(out.dtype.element_ty), is_real)


@dataclass(frozen=True)
class _Tiling:
    """The sizes of one launch of `_attend`."""

    plan: SplitPlan
    threads: int
    stages: int  # of the pipeline that loads keys and values ahead


def _tiling(chip: Chip, heads: Heads, itemsize: int, is_short: bool) -> _Tiling:
    """The largest tiles whose sums fit the registers, and whose operands fit shared memory."""
    row_bytes = _padded(heads.size) * itemsize
    short_rows = _padded(heads.query // heads.kv)
    if is_short:
        rows = short_rows
        threads = 128
        target_tasks = _SHORT_TASKS_PER_MULTIPROCESSOR * chip.multiprocessors
        shortest_split = 128
    else:
        rows = 128 if row_bytes <= 256 else 64
        threads = 128 if row_bytes <= 128 else 256
        target_tasks = chip.multiprocessors
        shortest_split = 512

    def fits(keys: int, buffers: int = 2) -> bool:
        """Shared memory holds the queries, and that many buffers each for keys and values."""
        return (rows + 2 * buffers * keys) * row_bytes <= chip.shared_bytes

    keys = 64 if row_bytes <= 256 else 32
    while keys > _SMALLEST_TILE and not fits(keys):
        keys //= 2
    # The load from the block table takes two stages of its own, so keys are loaded ahead only with
    # five. Large tiles then need a third buffer, because wgmma reads its operands asynchronously.
    loads_ahead = chip.warp_size == 32 and (is_short or fits(keys, buffers=3))
    stages = 5 if loads_ahead else 3
    tasks_per_head = max(target_tasks // heads.kv, 1)
    plan = SplitPlan(is_short, short_rows, rows, keys, tasks_per_head, shortest_split)
    return _Tiling(plan, threads, stages if fits(keys) else 1)


def _padded(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())


def cache_planes(cache: Tensor) -> tuple[Tensor | None, ...]:
    """Keys, values, and the scales of each."""
    if cache.dtype != torch.int8:
        return *cache, None, None
    entries, scales = split_cache(cache)
    return *entries, *scales


def paged_attention(chip: Chip, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
    """What is launched depends on the batch's shape alone, so a CUDA graph can hold it."""
    out = qkv.new_empty(len(qkv), heads.query * heads.size)
    longest_rows = batch.max_query_len * (heads.query // heads.kv)
    for is_short in False, True:
        tiling = _tiling(chip, heads, qkv.itemsize, is_short)
        if is_short or longest_rows > tiling.plan.short_rows:
            if (heads, tiling) not in batch.memo:
                batch.memo[heads, tiling] = list_work(batch, heads, tiling.plan)
            _launch(chip, qkv, heads, cache, batch, tiling, batch.memo[heads, tiling], out)
    return out


def _launch(
    chip: Chip,
    qkv: Tensor,
    heads: Heads,
    cache: Tensor,
    batch: Batch,
    tiling: _Tiling,
    work: WorkList,
    out: Tensor,
) -> None:
    group = heads.query // heads.kv
    rows = tiling.plan.rows
    width = _padded(heads.size)
    log_totals = qkv.new_empty(work.max_partials, heads.kv, rows, dtype=torch.float32)
    partials = log_totals.new_empty(*log_totals.shape, heads.size)
    _attend[(len(work.tasks) * heads.kv,)](
        qkv,
        *cache_planes(cache),
        batch.block_tables,
        work.counts,
        work.tasks,
        out,
        partials,
        log_totals,
        batch.block_tables.shape[1],
        math.log2(math.e) / math.sqrt(heads.size),
        GROUP=group,
        KV_HEADS=heads.kv,
        SIZE=heads.size,
        WINDOW=heads.window,
        BLOCK_SIZE=batch.block_size,
        IS_SHORT=tiling.plan.is_short,
        ROWS=rows,
        KEYS=tiling.plan.keys,
        WIDTH=width,
        num_warps=chip.warps(tiling.threads),
        num_stages=tiling.stages,
    )

    merged_rows = rows // _MERGE_PROGRAMS_PER_TILE
    row_blocks = triton.cdiv(min(rows, batch.max_query_len * group), merged_rows)
    _merge_splits[row_blocks, heads.kv, len(work.merges)](
        partials,
        log_totals,
        work.counts,
        work.merges,
        out,
        GROUP=group,
        KV_HEADS=heads.kv,
        SIZE=heads.size,
        TILE_ROWS=rows,
        ROWS=merged_rows,
        SPLITS=max(_MERGED_AT_ONCE // (merged_rows * width), 1),
        WIDTH=width,
    )
