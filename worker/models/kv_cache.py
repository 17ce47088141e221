"""What each layer caches, and the memory that holds it.

A layer registers a `CacheSpec` while the model is built. Layers with equal specs form a group. To
add a kind of cache, write a spec for it here, and have its layer register that.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nanoserve.kernels.interface import AttentionHeads, Kernels


class CacheSpec(Protocol):
    """Describes what one layer keeps of a sequence on one rank. It must be hashable."""

    def bytes_per_token(self, kernels: Kernels) -> int: ...

    def allocate(self, kernels: Kernels, num_layers: int, num_tokens: int) -> list[Tensor]:
        """Returns a zeroed cache for each layer of a group."""


@dataclass(frozen=True)
class FullAttentionSpec(CacheSpec):
    """The keys and values of all the tokens of a sequence."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def heads(self) -> AttentionHeads:
        return AttentionHeads(self.num_heads, self.num_kv_heads, self.head_size)

    def bytes_per_token(self, kernels: Kernels) -> int:
        return kernels.cache_bytes_per_token(self.heads, self.dtype)

    def allocate(self, kernels: Kernels, num_layers: int, num_tokens: int) -> list[Tensor]:
        return kernels.new_cache(num_layers, num_tokens, self.heads, self.dtype)


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """Keys and values of which only the last `window` are read.

    All groups share one block table, so the blocks behind the window stay allocated.
    """

    window: int


class KVCache:
    """The caches of one rank's layers. `cache[layer]` is that layer's tensor."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of keys and values
        self._kernels = kernels
        self._specs: dict[int, CacheSpec] = {}
        self._tensors: dict[int, Tensor] = {}

    def register(self, layer: int, spec: CacheSpec) -> None:
        self._specs[layer] = spec

    @property
    def groups(self) -> dict[CacheSpec, list[int]]:
        """The layers that have each spec."""
        groups = defaultdict(list)
        for layer, spec in self._specs.items():
            groups[spec].append(layer)
        return dict(groups)

    @property
    def bytes_per_token(self) -> int:
        return sum(spec.bytes_per_token(self._kernels) for spec in self._specs.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def allocate(self, num_tokens: int) -> None:
        """Replaces every layer's cache with an empty one."""
        self._tensors.clear()  # the old and the new would not fit in memory together
        for spec, layers in self.groups.items():
            tensors = spec.allocate(self._kernels, len(layers), num_tokens)
            self._tensors.update(zip(layers, tensors, strict=True))

    def __getitem__(self, layer: int) -> Tensor:
        return self._tensors[layer]
