"""Chooses the tile sizes of paged attention, and launches the kernels of attention_kernels.py."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.gpu.attention_kernels import LOG2_E, attend_tiles, merge_splits
from nanoserve.kernels.gpu.attention_work import KeyRange, SplitPlan, WorkList, build_work_list
from nanoserve.kernels.gpu.chip import MIN_TILE, Chip, pad_to_tile
from nanoserve.kernels.gpu.eight_bit import as_kernel_argument
from nanoserve.kernels.int8 import QUANTIZED_CACHE_DTYPES
from nanoserve.kernels.layer_types import AttentionHeads, AttentionParams

# A multiprocessor runs three programs with small tiles at once. Twice as many tasks make two waves,
# so that little of the GPU is idle at the end.
_SHORT_TASKS_PER_MULTIPROCESSOR = 6
# Above this head size, the sums of the 64 rows that wgmma needs would spill from the registers.
_MAX_NARROW_HEAD_SIZE = 256
_WIDE_HEAD_TILE_BYTES = 32 << 10  # A tile of wider heads holds this many bytes of queries.
_MERGE_BLOCK_FLOATS = 4096  # A merging program loads this many floats of partial results at once.
_MERGE_PROGRAMS_PER_TILE = 8


@dataclass(frozen=True)
class _LaunchConfig:
    """The tile sizes and launch options for one launch of `attend_tiles`."""

    plan: SplitPlan
    num_threads: int
    num_stages: int  # The depth of the software pipeline that prefetches keys and values.


def _launch_config(
    chip: Chip,
    heads: AttentionHeads,
    itemsize: int,
    has_bias: bool,
    is_quantized: bool,
    is_short: bool,
) -> _LaunchConfig:
    """Picks the largest tiles whose sums fit the registers and whose operands fit shared memory."""
    head_bytes = pad_to_tile(heads.size) * itemsize
    max_short_rows = pad_to_tile(heads.query // heads.kv)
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

    # The first two cases were tuned on an H100, for the usual heads and groups.
    is_usual_decode = is_short and itemsize == 2 and head_bytes <= 256 and tile_rows == MIN_TILE
    if is_usual_decode and chip.has_wgmma and is_quantized:
        # Converting the cache to 16 bits takes most of the time. Small programs were fastest.
        num_threads = 64
        block_keys = 32
    elif is_usual_decode and chip.has_wgmma:
        # Hopper's shared memory holds larger blocks, and fewer splits then fill the GPU.
        block_keys = 128
        target_programs = 2 * chip.multiprocessors
    elif heads.size > _MAX_NARROW_HEAD_SIZE:
        # If one token's group has more rows than this, even its decode counts as a long query.
        max_rows = _WIDE_HEAD_TILE_BYTES // head_bytes
        max_short_rows = min(max_short_rows, max_rows)
        tile_rows = min(tile_rows, max_rows)
        num_threads = 256
        block_keys = MIN_TILE
    elif has_bias and not is_short:
        # Each score needs further registers for its bias and for the address of that bias.
        num_threads = 256
        block_keys //= 2
    elif is_quantized and not is_short and not chip.has_wgmma:
        # Without wgmma, a whole block of keys and values is widened in registers.
        block_keys //= 2

    def fits(block_keys: int, num_buffers: int = 2) -> bool:
        """Whether shared memory holds the queries and the operands of `num_buffers` blocks."""
        bias_bytes = tile_rows * block_keys * torch.float32.itemsize if has_bias else 0
        buffer_bytes = 2 * block_keys * head_bytes + bias_bytes
        return tile_rows * head_bytes + num_buffers * buffer_bytes <= chip.shared_bytes

    while block_keys > MIN_TILE and not fits(block_keys):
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
    is_quantized = cache.dtype in QUANTIZED_CACHE_DTYPES
    for is_short in (False, True):
        config = _launch_config(chip, heads, qkv.itemsize, has_bias, is_quantized, is_short)
        may_have_long_queries = max_query_rows > config.plan.max_short_rows
        if not is_short and not may_have_long_queries:
            continue
        # Layers share a work list if they would build it from the same arguments. It holds key
        # positions and no block ids, so it serves every block table.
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
    block_dims = pad_to_tile(heads.size)
    partial_lse = qkv.new_empty(work.max_partials, heads.kv, tile_rows, dtype=torch.float32)
    partial_out = partial_lse.new_empty(*partial_lse.shape, heads.size)
    softmax_scale = params.scale * LOG2_E.value
    softcap = params.softcap * LOG2_E.value if params.softcap else None
    sinks = None if params.sinks is None else params.sinks.contiguous()
    position_bias = None if params.position_bias is None else params.position_bias.contiguous()
    bias_reach = 0 if position_bias is None else position_bias.shape[1] // 2
    attend_tiles[(len(work.tasks) * heads.kv,)](
        qkv,
        as_kernel_argument(chip, cache),
        batch.block_tables,
        work.counts,
        work.tasks,
        out,
        partial_out,
        partial_lse,
        sinks,
        position_bias,
        qkv.shape[1],
        cache.stride(0),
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
    merge_splits[triton.cdiv(max_used_rows, merge_rows), heads.kv, len(work.merges)](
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
