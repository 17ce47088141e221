"""Fits the model and its KV cache into memory, or says what does not fit."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from nanoserve.common.cluster.cache_groups import (
    MIN_STATES,
    blocks_per_state,
    blocks_to_run_alone,
    pool_size,
)
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.layer_types import MAX_HEAD_SIZE
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.worker.device import devices
from nanoserve.worker.device.host import available_memory
from nanoserve.worker.device.placement import NumaNode
from nanoserve.worker.device.topology import available_node_memory

_NCCL_BYTES = 1 << 30  # reserved for the buffers that NCCL allocates when the ranks connect
_GRAPH_BYTES = 4 << 20  # reserved for the driver's own copy of each CUDA graph
_POOLING_STEPS = (
    4  # A model that pools keeps the steps in flight, and the prefixes that they share.
)
_STATES_PER_SEQUENCE = 5  # its own, and the snapshots that a chat's next turn may start from

log = logging.getLogger(__name__)


class CacheBudget(NamedTuple):
    """The memory that one rank has for its KV cache."""

    free_bytes: int  # the most that num_kvcache_blocks may ask for
    default_bytes: int  # the most that the cache takes if num_kvcache_blocks is not set
    rule: str  # what limits default_bytes, in words for an error message


class CacheSize(NamedTuple):
    """The size of a KV cache, and the longest sequence that a rank with that cache accepts."""

    num_blocks: int
    max_seq_len: int


def check_head_size(head_size: int) -> None:
    if head_size > MAX_HEAD_SIZE:
        message = f"the model's head size is {head_size}; the limit is {MAX_HEAD_SIZE}"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)


def check_weights_fit(weight_bytes: int, free_bytes: int) -> None:
    if weight_bytes > free_bytes:
        raise _too_little_memory("the weights need", weight_bytes, free_bytes)


def check_rope_table_fits(num_positions: int, rotary_size: int) -> None:
    """The table is built on the host, before the size of the KV cache can shorten the context."""
    # Its float32 angles, cosines and sines exist beside it for a moment, each half its size.
    peak_bytes = int(2.5 * 4 * num_positions * rotary_size)
    free_bytes = available_memory()
    if peak_bytes > free_bytes:
        subject = f"the RoPE table for {num_positions:,} positions needs"
        error = _too_little_memory(subject, peak_bytes, free_bytes)
        raise error.reworded(f"{error}; lower max_seq_len")


def choose_block_size(settings: Settings, kernels: Kernels) -> int:
    smallest = kernels.min_block_size
    block_size = settings.kvcache_block_size or smallest
    if block_size < smallest:
        message = f"kvcache_block_size is {block_size}; this {kernels.name} needs {smallest}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return block_size


def measure_cache_budget(
    settings: Settings,
    device: torch.device,
    run_largest_step: Callable[[], int],
    node: NumaNode | None = None,
) -> CacheBudget:
    """Measures what is left for the KV cache once the weights are loaded.

    On a GPU, `run_largest_step` is called to find the peak memory of a step. It returns the number
    of CUDA graphs to reserve memory for.
    """
    if device.type != "cuda":
        budget = _cpu_cache_budget(devices.free_memory(settings, device), node)
        return _share_of(settings, budget, budget.default_bytes)

    torch.cuda.reset_peak_memory_stats(device)
    num_graphs = run_largest_step()
    step_bytes = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    reserved_bytes = step_bytes
    if num_graphs:
        # The graphs share a memory pool of their own, which is no larger than an eager step's.
        reserved_bytes += step_bytes + num_graphs * _GRAPH_BYTES
    if settings.num_ranks > 1:
        reserved_bytes += _NCCL_BYTES
    free_bytes = max(devices.free_memory(settings, device) - reserved_bytes, 0)

    utilization = settings.gpu_memory_utilization
    _, gpu_bytes = torch.cuda.mem_get_info(device)
    rank_bytes = gpu_bytes // devices.ranks_per_gpu(settings)
    unused_bytes = int(rank_bytes * (1 - utilization))
    rule = f"gpu_memory_utilization={utilization}"
    budget = CacheBudget(free_bytes, free_bytes - unused_bytes, rule)
    # A share is of the whole GPU, and not of what is left under gpu_memory_utilization. Other
    # models fill the GPU to that limit, and a worker that restarts must still get its cache back.
    return _share_of(settings, budget, rank_bytes - unused_bytes)


def size_cache(settings: Settings, limits: Capabilities, budget: CacheBudget) -> CacheSize:
    """Chooses the number of blocks in the pool.

    If they cannot hold `limits.max_seq_len` tokens, the context is cut, unless the user set it.
    """
    max_seq_len = limits.max_seq_len
    if settings.num_kvcache_blocks:
        num_blocks = pool_size(limits, settings.num_kvcache_blocks)
        if num_blocks * limits.block_bytes > budget.free_bytes:
            subject = f"num_kvcache_blocks={settings.num_kvcache_blocks:,} needs"
            raise _too_little_memory(subject, num_blocks * limits.block_bytes, budget.free_bytes)
    else:
        affordable_blocks = budget.default_bytes // limits.block_bytes
        num_blocks = min(_useful_blocks(settings, limits), affordable_blocks)

    lengths = range(1, max_seq_len + 1)
    capacity = bisect_right(lengths, num_blocks, key=partial(blocks_to_run_alone, limits))
    if capacity == max_seq_len:
        return CacheSize(num_blocks, max_seq_len)
    if capacity == 0:
        subject = "a KV block"
        if blocks_per_state(limits):
            state_mib = blocks_per_state(limits) * limits.block_bytes / 2**20
            subject += f" and {MIN_STATES} recurrent states of {state_mib:,.0f} MiB"
        message = f"too little memory: no room for {subject} within {budget.rule}"
        raise NanoserveError(Reason.OUT_OF_MEMORY, message)
    if settings.max_seq_len:
        message = (
            f"max_seq_len is {max_seq_len:,}, and the KV cache holds {capacity:,} tokens; "
            "lower max_seq_len or raise num_kvcache_blocks"
        )
        raise NanoserveError(Reason.OUT_OF_MEMORY, message)
    log.warning(
        "the context is cut from %d to %d tokens, which is what the KV cache holds; "
        "for more, raise num_kvcache_blocks or set kv_cache_dtype to int8",
        max_seq_len,
        capacity,
    )
    return CacheSize(num_blocks, capacity)


def _useful_blocks(settings: Settings, limits: Capabilities) -> int:
    """The size of the pool by default, where memory does not limit it."""
    context_blocks = math.ceil(limits.max_seq_len / limits.block_size)
    all_contexts = settings.max_num_seqs * pool_size(limits, context_blocks, _STATES_PER_SEQUENCE)
    if not limits.pooled_size or limits.needs_whole_prompts:
        return all_contexts
    # A sequence that is pooled ends with its prompt, so few hold blocks at any time.
    step_blocks = math.ceil(limits.max_num_batched_tokens / limits.block_size)
    return min(pool_size(limits, max(context_blocks, _POOLING_STEPS * step_blocks)), all_contexts)


def _cpu_cache_budget(free_bytes: int, node: NumaNode | None) -> CacheBudget:
    """Only the default must fit the node. A larger num_kvcache_blocks spills to other nodes."""
    default_bytes = free_bytes // 4
    rule = "a quarter of the free memory"
    if node and (node_bytes := available_node_memory(node.index)) is not None:
        # The other half is for activations, and for whatever else runs on the node.
        fitting_bytes = node_bytes // node.num_ranks // 2
        if fitting_bytes < default_bytes:
            default_bytes = fitting_bytes
            rule = f"half the free memory of NUMA node {node.index}"
    return CacheBudget(free_bytes, default_bytes, rule)


def _share_of(settings: Settings, budget: CacheBudget, whole_bytes: int) -> CacheBudget:
    """Applies `kv_cache_share`, if it is set, as a fraction of `whole_bytes`."""
    share = settings.kv_cache_share
    if share is None:
        return budget
    default_bytes = min(int(share * whole_bytes), budget.free_bytes)
    rule = f"kv_cache_share={share:.3g} of {budget.rule}"
    return CacheBudget(budget.free_bytes, default_bytes, rule)


def _too_little_memory(subject: str, needed_bytes: int, free_bytes: int) -> NanoserveError:
    message = (
        f"too little memory: {subject} {needed_bytes / 2**20:,.0f} MiB in each worker, "
        f"and {free_bytes / 2**20:,.0f} MiB are free"
    )
    return NanoserveError(Reason.OUT_OF_MEMORY, message)
