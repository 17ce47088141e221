"""Split-KV scheduling: divides a step's attention among programs, by its sequences' lengths.

A row is a (token, query head) pair. For one KV head, rows are numbered token * group size + the
query head's index in its group. A tile is consecutive rows of one sequence, and a task is a tile
with a range of keys. A tile with too many keys for one task is split into several tasks. Each of
those gives a partial result, and a merge combines them afterwards.

The lists of tasks and merges are built on the device, because one CUDA graph must serve sequences
of any length. The host knows only an upper bound for each list, and launches that many programs.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.batch import Batch

_BLOCK_TILES = 256  # The kernel that builds the lists handles this many tiles at once.
_TASK_FIELDS = tl.constexpr(7)
_MERGE_FIELDS = tl.constexpr(4)


@dataclass(frozen=True)
class KeyRange:
    """The fields of `AttentionParams` that decide which keys a query sees."""

    causal: bool
    window: int


@dataclass(frozen=True)
class SplitPlan:
    """How one launch of the attention kernel divides its sequences into tasks."""

    is_short: bool  # Whether the launch takes the short queries (decode, drafts) or the long ones.
    max_short_rows: int  # A query of at most this many rows is short.
    tile_rows: int
    block_keys: int  # A program reads this many keys at once. Splits start at multiples of it.
    target_tasks: int  # For each KV head, this many tasks of equal length would fill the GPU.
    min_split_keys: int  # A shorter split would cost more to merge than it saves.


@dataclass(frozen=True)
class WorkList:
    """The tasks and merges of one launch. They are the same for every KV head."""

    counts: Tensor  # int32 [2]: how many of the tasks, and how many of the merges, are in use.
    tasks: Tensor  # int32 [max tasks, _TASK_FIELDS]. `load_task` names the fields.
    merges: Tensor  # int32 [max split tiles, _MERGE_FIELDS]. `load_merge` names the fields.
    max_partials: int  # An upper bound on the number of tasks that belong to split tiles.


@triton.jit
def load_task(tasks: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the fields of one task of `WorkList.tasks`.

    A token's position is its index in the batch plus `position_offset`. `partial` is the index of
    the task's partial result, or -1 if its tile is not split.
    """
    task = tasks + index * _TASK_FIELDS
    first_row = tl.load(task)
    end_row = tl.load(task + 1)
    position_offset = tl.load(task + 2)
    table_row = tl.load(task + 3)
    first_key = tl.load(task + 4)
    end_key = tl.load(task + 5)
    partial = tl.load(task + 6)
    return first_row, end_row, position_offset, table_row, first_key, end_key, partial


@triton.jit
def load_merge(merges: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the fields of one merge of `WorkList.merges`. Its partial results are consecutive."""
    merge = merges + index * _MERGE_FIELDS
    first_row = tl.load(merge)
    end_row = tl.load(merge + 1)
    first_partial = tl.load(merge + 2)
    num_splits = tl.load(merge + 3)
    return first_row, end_row, first_partial, num_splits


@triton.jit
def _find_sequences(
    query_starts: tl.tensor,  # [num_sequences + 1]
    num_sequences: int,
    tiles: tl.tensor,  # [BLOCK_TILES]
    group_size: int,
    tile_rows: int,
) -> tl.tensor:
    """Returns the sequence that each tile number belongs to, by binary search.

    The numbers of sequence s start at query_starts[s] * group_size // tile_rows + s. That gives
    every tile a number without a prefix sum, and wastes at most one number for each sequence.
    """
    low = tl.zeros_like(tiles)
    high = low + num_sequences
    while tl.max(high - low) > 1:
        middle = (low + high) // 2
        first_tile = tl.load(query_starts + middle) * group_size // tile_rows + middle
        is_in_upper_half = first_tile <= tiles
        low = tl.where(is_in_upper_half, middle, low)
        high = tl.where(is_in_upper_half, high, middle)
    return low


@triton.jit
def _describe_tiles(
    query_starts: tl.tensor,  # [num_sequences + 1]
    seq_lens: tl.tensor,  # [num_sequences]
    num_sequences: int,
    num_tiles: int,
    indices: tl.tensor,  # [BLOCK_TILES]: places in the order in which the tiles will run
    group_size: int,
    window: int,
    max_short_rows: int,
    tile_rows: int,
    block_keys: int,
    IS_SHORT: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each tile's sequence, rows, position offset and keys, all as [BLOCK_TILES].

    An index that stands for no tile of this launch gets an empty range of keys.
    """
    # The order is reversed, so that a prompt's last tiles, which have the most keys, start first.
    tiles = tl.maximum(num_tiles - 1 - indices, 0)
    if IS_SHORT:  # A short query is exactly one tile.
        sequences = tiles
    else:
        sequences = _find_sequences(query_starts, num_sequences, tiles, group_size, tile_rows)
    query_start = tl.load(query_starts + sequences)
    query_end = tl.load(query_starts + sequences + 1)
    seq_len = tl.load(seq_lens + sequences)
    position_offset = seq_len - query_end

    first_row = query_start * group_size
    if not IS_SHORT:
        first_tile = query_start * group_size // tile_rows + sequences
        first_row += (tiles - first_tile) * tile_rows
    end_row = tl.minimum(first_row + tile_rows, query_end * group_size)
    is_short = (query_end - query_start) * group_size <= max_short_rows
    is_tile = (indices < num_tiles) & (first_row < end_row) & (is_short == IS_SHORT)

    first_position = first_row // group_size + position_offset
    window_start = tl.where(window > 0, tl.maximum(first_position + 1 - window, 0), 0)
    first_key = window_start // block_keys * block_keys
    last_position = (end_row - 1) // group_size + position_offset
    if IS_CAUSAL:
        end_key = last_position + 1
    else:
        end_key = tl.where(window > 0, tl.minimum(last_position + window, seq_len), seq_len)
    end_key = tl.where(is_tile, end_key, first_key)
    return sequences, first_row, end_row, position_offset, first_key, end_key


@triton.jit(
    do_not_specialize=[
        "num_sequences",
        "num_tiles",
        "group_size",
        "window",
        "max_short_rows",
        "tile_rows",
        "block_keys",
        "target_tasks",
        "min_split_keys",
    ]
)
def _build_work_list(
    query_starts: tl.tensor,  # [num_sequences + 1]
    seq_lens: tl.tensor,  # [num_sequences]
    table_rows: tl.tensor,  # [num_sequences]
    counts: tl.tensor,  # WorkList.counts
    tasks: tl.tensor,  # WorkList.tasks
    merges: tl.tensor,  # WorkList.merges
    num_sequences: int,
    num_tiles: int,
    group_size: int,
    window: int,
    max_short_rows: int,
    tile_rows: int,
    block_keys: int,
    target_tasks: int,
    min_split_keys: int,
    IS_SHORT: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    """Fills in a WorkList. The grid is a single program.

    Work is counted in iterations of the attention kernel's loop, which each read `block_keys` keys.
    """
    batch = query_starts, seq_lens, num_sequences, num_tiles
    sizes = group_size, window, max_short_rows, tile_rows, block_keys

    # The first pass adds up the work of all the tiles, to find how much one task should have.
    total_iterations = tl.zeros([], tl.int64)
    for start in range(0, num_tiles, BLOCK_TILES):
        indices = start + tl.arange(0, BLOCK_TILES)
        _, _, _, _, first_key, end_key = _describe_tiles(
            *batch, indices, *sizes, IS_SHORT, IS_CAUSAL
        )
        total_iterations += tl.sum(tl.cdiv(end_key - first_key, block_keys).to(tl.int64))
    even_share = tl.cdiv(total_iterations, target_tasks).to(tl.int32)
    iterations_per_task = tl.maximum(even_share, min_split_keys // block_keys)

    # The second pass splits each tile into tasks of at most that size, and writes the lists.
    num_tasks = tl.zeros([], tl.int32)
    num_merges = tl.zeros([], tl.int32)
    num_partials = tl.zeros([], tl.int32)
    for start in range(0, num_tiles, BLOCK_TILES):
        indices = start + tl.arange(0, BLOCK_TILES)
        sequences, first_row, end_row, position_offset, first_key, end_key = _describe_tiles(
            *batch, indices, *sizes, IS_SHORT, IS_CAUSAL
        )
        table_row = tl.load(table_rows + sequences)
        iterations = tl.cdiv(end_key - first_key, block_keys)
        num_splits = tl.cdiv(iterations, iterations_per_task)
        keys_per_split = tl.cdiv(iterations, tl.maximum(num_splits, 1)) * block_keys
        is_split = num_splits > 1
        tile_partials = tl.where(is_split, num_splits, 0)
        first_task = num_tasks + tl.cumsum(num_splits) - num_splits
        first_partial = num_partials + tl.cumsum(tile_partials) - tile_partials

        for split in range(tl.max(num_splits)):
            task = tasks + (first_task + split) * _TASK_FIELDS
            exists = split < num_splits
            split_first_key = first_key + split * keys_per_split
            tl.store(task, first_row, exists)
            tl.store(task + 1, end_row, exists)
            tl.store(task + 2, position_offset, exists)
            tl.store(task + 3, table_row, exists)
            tl.store(task + 4, split_first_key, exists)
            tl.store(task + 5, tl.minimum(split_first_key + keys_per_split, end_key), exists)
            tl.store(task + 6, tl.where(is_split, first_partial + split, -1), exists)

        merge = merges + (num_merges + tl.cumsum(is_split.to(tl.int32)) - 1) * _MERGE_FIELDS
        tl.store(merge, first_row, is_split)
        tl.store(merge + 1, end_row, is_split)
        tl.store(merge + 2, first_partial, is_split)
        tl.store(merge + 3, num_splits, is_split)

        num_tasks += tl.sum(num_splits)
        num_merges += tl.sum(is_split.to(tl.int32))
        num_partials += tl.sum(tile_partials)
    tl.store(counts, num_tasks)
    tl.store(counts + 1, num_merges)


def build_work_list(
    batch: Batch, group_size: int, key_range: KeyRange, plan: SplitPlan
) -> WorkList:
    """Allocates the lists for the worst case of the batch's shape, and fills them on the device."""
    num_sequences = len(batch.table_rows)
    # `num_tiles` counts tile numbers, some of which are unused. `max_real_tiles` bounds the rest.
    if plan.is_short:
        num_tiles = num_sequences
        max_real_tiles = num_sequences
    else:
        num_rows = len(batch.positions) * group_size
        num_tiles = num_rows // plan.tile_rows + num_sequences
        max_long_sequences = min(num_sequences, num_rows // (plan.max_short_rows + 1))
        max_real_tiles = num_rows // plan.tile_rows + max_long_sequences

    # The work fills at most `target_tasks` tasks of full length, and each tile adds at most one
    # shorter task. A split tile has more keys than a full task, so at most `target_tasks` tiles
    # are split.
    max_tasks = max_real_tiles + plan.target_tasks
    max_merges = min(max_real_tiles, plan.target_tasks)
    device = batch.seq_lens.device
    work = WorkList(
        counts=torch.empty(2, dtype=torch.int32, device=device),
        tasks=torch.empty(max_tasks, _TASK_FIELDS.value, dtype=torch.int32, device=device),
        merges=torch.empty(max_merges, _MERGE_FIELDS.value, dtype=torch.int32, device=device),
        max_partials=max_merges + plan.target_tasks,
    )
    _build_work_list[(1,)](
        batch.query_starts,
        batch.seq_lens,
        batch.table_rows,
        work.counts,
        work.tasks,
        work.merges,
        num_sequences,
        num_tiles,
        group_size,
        key_range.window,
        plan.max_short_rows,
        plan.tile_rows,
        plan.block_keys,
        plan.target_tasks,
        plan.min_split_keys,
        IS_SHORT=plan.is_short,
        IS_CAUSAL=key_range.causal,
        BLOCK_TILES=_BLOCK_TILES,
    )
    return work
