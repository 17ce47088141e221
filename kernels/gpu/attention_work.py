"""Split-KV: divides a step's attention among programs, by the lengths of its sequences.

A row is a (token, query head) pair, numbered token * group + the head's place in its group. A tile
is a run of one sequence's rows, and a task is a tile with a range of keys. A tile with more keys
than one task should have is split into several tasks, whose results are merged afterwards.

The lists are made on the device, because a CUDA graph must serve any lengths. The host only knows
an upper bound for each list, and launches that many programs.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.interface import Batch, Heads

_TILES_AT_ONCE = 256
_TASK_WORDS = tl.constexpr(7)
_MERGE_WORDS = tl.constexpr(4)


@dataclass(frozen=True)
class SplitPlan:
    """How one launch of the attention kernel divides its sequences into tasks."""

    is_short: bool  # whether it takes the short queries (decoding, drafts) or the long ones
    short_rows: int  # a query of at most this many rows is short
    rows: int  # in a tile
    keys: int  # that a program reads at once; a split is a multiple of it
    target_tasks: int  # tasks of equal length that would keep the chip busy, for each KV head
    shortest_split: int  # in keys; a shorter one would cost more to merge than it saves


@dataclass(frozen=True)
class WorkList:
    """The tasks of one launch, for any KV head. All tensors are int32."""

    counts: Tensor  # [2]: how many of the tasks and of the merges are in use
    tasks: Tensor  # [most tasks, words]; see load_task
    merges: Tensor  # [most split tiles, words]; see load_merge
    max_partials: int  # the most tasks that belong to split tiles


@triton.jit
def load_task(tasks: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """A token's position is its index in the step plus `position_offset`.

    `partial` numbers the task's partial result, or is -1 if its tile is not split.
    """
    task = tasks + index * _TASK_WORDS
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
    merge = merges + index * _MERGE_WORDS
    first_row = tl.load(merge)
    end_row = tl.load(merge + 1)
    first_partial = tl.load(merge + 2)
    num_splits = tl.load(merge + 3)
    return first_row, end_row, first_partial, num_splits


@triton.jit
def _find_sequences(
    query_starts: tl.tensor, num_sequences: int, tiles: tl.tensor, group: int, rows: int
) -> tl.tensor:
    """The sequence that each tile number belongs to, by binary search.

    Sequence s has the numbers from query_starts[s] * group // rows + s on. That leaves it a number
    for each of its tiles without a prefix sum, at the price of at most one unused number.
    """
    low = tl.zeros_like(tiles)
    high = low + num_sequences
    while tl.max(high - low) > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_starts + middle) * group // rows + middle <= tiles
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low


@triton.jit
def _describe_tiles(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    num_sequences: int,
    num_tiles: int,
    indices: tl.tensor,
    group: int,
    window: int,
    short_rows: int,
    rows: int,
    keys: int,
    IS_SHORT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """An index that stands for no tile of this launch gets an empty range of keys."""
    # Backwards, so that a prompt's last tiles, which have the most keys, start first.
    tiles = tl.maximum(num_tiles - 1 - indices, 0)
    if IS_SHORT:
        sequences = tiles
    else:
        sequences = _find_sequences(query_starts, num_sequences, tiles, group, rows)
    start = tl.load(query_starts + sequences)
    end = tl.load(query_starts + sequences + 1)
    position_offset = tl.load(lengths + sequences) - end

    first_row = start * group
    if not IS_SHORT:
        first_row += (tiles - (start * group // rows + sequences)) * rows
    end_row = tl.minimum(first_row + rows, end * group)
    is_short = (end - start) * group <= short_rows
    is_tile = (indices < num_tiles) & (first_row < end_row) & (is_short == IS_SHORT)

    first_position = first_row // group + position_offset
    first_key = tl.where(window > 0, tl.maximum(first_position + 1 - window, 0), 0) // keys * keys
    end_key = tl.where(is_tile, (end_row - 1) // group + position_offset + 1, first_key)
    return sequences, first_row, end_row, position_offset, first_key, end_key


_SIZES = "num_sequences num_tiles group window short_rows rows keys target_tasks shortest_split"


@triton.jit(do_not_specialize=_SIZES.split())
def _list_work(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    counts: tl.tensor,
    tasks: tl.tensor,
    merges: tl.tensor,
    num_sequences: int,
    num_tiles: int,
    group: int,
    window: int,
    short_rows: int,
    rows: int,
    keys: int,
    target_tasks: int,
    shortest_split: int,
    IS_SHORT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (1,). One pass over the tiles adds up their keys, and a second one splits them."""
    batch = query_starts, lengths, num_sequences, num_tiles
    sizes = group, window, short_rows, rows, keys

    all_steps = tl.zeros([], tl.int64)  # a step of a program's loop reads `keys` keys
    for first in range(0, num_tiles, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        _, _, _, _, first_key, end_key = _describe_tiles(*batch, indices, *sizes, IS_SHORT)
        all_steps += tl.sum(tl.cdiv(end_key - first_key, keys).to(tl.int64))
    even_split = tl.cdiv(all_steps, target_tasks).to(tl.int32)
    steps_per_task = tl.maximum(even_split, shortest_split // keys)

    num_tasks = tl.zeros([], tl.int32)
    num_merges = tl.zeros([], tl.int32)
    num_partials = tl.zeros([], tl.int32)
    for first in range(0, num_tiles, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        sequences, first_row, end_row, position_offset, first_key, end_key = _describe_tiles(
            *batch, indices, *sizes, IS_SHORT
        )
        table_row = tl.load(table_rows + sequences)
        steps = tl.cdiv(end_key - first_key, keys)
        splits = tl.cdiv(steps, steps_per_task)
        split_keys = tl.cdiv(steps, tl.maximum(splits, 1)) * keys
        is_split = splits > 1
        partials = tl.where(is_split, splits, 0)
        first_task = num_tasks + tl.cumsum(splits) - splits
        first_partial = num_partials + tl.cumsum(partials) - partials

        for split in range(tl.max(splits)):
            task = tasks + (first_task + split) * _TASK_WORDS
            exists = split < splits
            own_first_key = first_key + split * split_keys
            tl.store(task, first_row, exists)
            tl.store(task + 1, end_row, exists)
            tl.store(task + 2, position_offset, exists)
            tl.store(task + 3, table_row, exists)
            tl.store(task + 4, own_first_key, exists)
            tl.store(task + 5, tl.minimum(own_first_key + split_keys, end_key), exists)
            tl.store(task + 6, tl.where(is_split, first_partial + split, -1), exists)

        merge = merges + (num_merges + tl.cumsum(is_split.to(tl.int32)) - 1) * _MERGE_WORDS
        tl.store(merge, first_row, is_split)
        tl.store(merge + 1, end_row, is_split)
        tl.store(merge + 2, first_partial, is_split)
        tl.store(merge + 3, splits, is_split)

        num_tasks += tl.sum(splits)
        num_merges += tl.sum(is_split.to(tl.int32))
        num_partials += tl.sum(partials)
    tl.store(counts, num_tasks)
    tl.store(counts + 1, num_merges)


def list_work(batch: Batch, heads: Heads, plan: SplitPlan) -> WorkList:
    group = heads.query // heads.kv
    num_sequences = len(batch.table_rows)
    if plan.is_short:
        num_tiles = num_sequences
        max_real_tiles = num_sequences
    else:
        num_rows = len(batch.positions) * group
        num_tiles = num_rows // plan.rows + num_sequences
        max_long_sequences = min(num_sequences, num_rows // (plan.short_rows + 1))
        max_real_tiles = num_rows // plan.rows + max_long_sequences

    # There are at most `target_tasks` tasks of full length, and each tile adds at most one shorter
    # task. Each split tile has more than a full task's keys, so there are no more of those either.
    max_merges = min(max_real_tiles, plan.target_tasks)
    max_tasks = max_real_tiles + plan.target_tasks
    device = batch.lengths.device
    work = WorkList(
        counts=torch.empty(2, dtype=torch.int32, device=device),
        tasks=torch.empty(max_tasks, _TASK_WORDS.value, dtype=torch.int32, device=device),
        merges=torch.empty(max_merges, _MERGE_WORDS.value, dtype=torch.int32, device=device),
        max_partials=max_merges + plan.target_tasks,
    )
    _list_work[(1,)](
        batch.query_starts,
        batch.lengths,
        batch.table_rows,
        work.counts,
        work.tasks,
        work.merges,
        num_sequences,
        num_tiles,
        group,
        heads.window,
        plan.short_rows,
        plan.rows,
        plan.keys,
        plan.target_tasks,
        plan.shortest_split,
        IS_SHORT=plan.is_short,
        BLOCK=_TILES_AT_ONCE,
    )
    return work
