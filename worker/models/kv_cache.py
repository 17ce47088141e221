"""The memory in which one rank's layers keep their keys, values and recurrent states."""

import torch
from torch import Tensor

from nanoserve.kernels.host_memory import lazy_zeros
from nanoserve.kernels.interface import AttentionHeads, Batch, Kernels, LayerStates
from nanoserve.worker.models.cache_specs import AttentionSpec, CacheSpec


class KVCache:
    """The caches of one rank's layers. Each layer registers its spec while the model is built."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of keys and values
        self.specs: dict[int, CacheSpec] = {}
        self._kernels = kernels
        self._tensors: dict[int, Tensor] = {}
        self._states: dict[int, LayerStates] = {}

    def register(self, layer: int, spec: CacheSpec) -> None:
        """`spec` describes this rank's shard of the layer."""
        self.specs[layer] = spec

    def keys_and_values(self, layer: int, batch: Batch) -> tuple[Tensor, Batch]:
        """Returns an attention layer's cache, and the batch with that layer's block table."""
        return self._tensors[layer], batch

    def states(self, layer: int) -> LayerStates:
        return self._states[layer]

    @property
    def bytes_per_token(self) -> int:
        return sum(map(self._token_bytes, self.specs.values()))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def allocate(self, num_blocks: int, block_size: int) -> None:
        """Replaces every layer's cache with an empty one."""
        self._tensors.clear()  # the old and the new would not fit in memory together
        device = self._kernels.device
        for layer, spec in self.specs.items():
            shape = num_blocks, block_size * self._token_bytes(spec) // self.dtype.itemsize
            if device.type == "cpu":
                self._tensors[layer] = lazy_zeros(shape, self.dtype)
            else:
                self._tensors[layer] = torch.zeros(shape, dtype=self.dtype, device=device)

    def _token_bytes(self, spec: CacheSpec) -> int:
        assert isinstance(spec, AttentionSpec)
        heads = AttentionHeads(spec.num_kv_heads, spec.num_kv_heads, spec.head_size)
        return self._kernels.cache_bytes_per_token(heads, self.dtype)
