"""Allocates the host memory of the CPU back ends: KV caches, weights and activations."""

import ctypes
import math
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLAB_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns a zeroed tensor whose pages take no physical memory until they are written."""
    num_bytes = math.prod(shape) * dtype.itemsize
    try:
        pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {num_bytes / 2**20:,.0f} MiB") from error
    # Streaming through 4 KiB pages is bound by TLB misses. Not every system has huge pages.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class WeightArena:
    """Allocates weights one after another from large slabs, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)  # The rest of the current slab.

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        num_bytes = count * dtype.itemsize
        assert num_bytes % _CACHE_LINE_BYTES == 0
        if num_bytes > len(self._unused):
            self._unused = lazy_zeros((max(num_bytes, _SLAB_BYTES),), torch.uint8)
        allocated = self._unused[:num_bytes]
        self._unused = self._unused[num_bytes:]
        return allocated.view(dtype)


class ActivationPool:
    """Allocates float32 tensors, and reuses a tensor's buffer once the tensor is dropped.

    The pool never frees a buffer, so the addresses in a recorded step stay valid.
    """

    def __init__(self) -> None:
        # The key is a buffer's capacity in floats, which is a power of two.
        self._free_buffers: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def empty(self, rows: int, columns: int) -> Tensor:
        capacity = 1 << (rows * columns).bit_length()
        free = self._free_buffers[capacity]
        buffer = free.pop() if free else lazy_zeros((capacity,), torch.float32).numpy()
        # The tensor and its views keep this array alive, so it is finalized after the last of them.
        array = buffer[: rows * columns].reshape(rows, columns)
        weakref.finalize(array, free.append, buffer)
        return torch.from_numpy(array)


def non_owning_view(activation: Tensor) -> NDArray[np.float32]:
    """Returns a view of a pooled tensor that does not keep the pool from reusing its buffer.

    A recorded step keeps its result this way. Otherwise each recording would hold a buffer.
    """
    memory = (ctypes.c_float * activation.numel()).from_address(activation.data_ptr())
    return np.ctypeslib.as_array(memory).reshape(activation.shape)
