"""The memory in which one rank's layers keep their keys, values and recurrent states."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.host_memory import lazy_zeros
from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.layer_types import AttentionHeads, LayerStates
from nanoserve.kernels.quantized import round_up
from nanoserve.protos.worker_pb2 import CacheGroup
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.device.transfers import to_device
from nanoserve.worker.models.cache_layout import (
    ALIGNMENT_BYTES,
    STATE_ITEMSIZE,
    LayerPlace,
    place_attention_layers,
)
from nanoserve.worker.models.cache_specs import AttentionSpec, CacheSpec, StateSpec


class KVCache:
    """One rank's pool of blocks, of which each layer has a view.

    Each layer registers its spec while the model is built. Then `arrange` places the layers within
    a block, and `allocate` makes the pool.
    """

    def __init__(self, kernels: Kernels, dtype: torch.dtype, block_size: int) -> None:
        self.dtype = dtype  # of keys and values
        self.attention_specs: dict[int, AttentionSpec] = {}
        self.state_specs: dict[int, StateSpec] = {}
        self.groups: Sequence[CacheGroup] = ()
        self.block_bytes = 0
        self._kernels = kernels
        self._block_size = block_size
        self._places: dict[int, LayerPlace] = {}
        self._state_block_shape = 0, 0  # the rows of a state that one block holds, and their size

        self._pool = torch.empty(0, 0, dtype=torch.uint8)  # [blocks, block bytes]
        self._keys_and_values: dict[int, Tensor] = {}
        self._states: dict[int, LayerStates] = {}

    def register(self, layer: int, spec: CacheSpec) -> None:
        """`spec` describes this rank's shard of the layer."""
        if isinstance(spec, StateSpec):
            self.state_specs[layer] = spec
        else:
            self.attention_specs[layer] = spec

    def keys_and_values(self, layer: int, batch: Batch) -> tuple[Tensor, Batch]:
        """Returns an attention layer's cache, and the batch with that layer's block table."""
        index = self._places[layer].table_index
        if index != batch.table_index:
            batch = replace(batch, table_index=index, **batch.tables[index]._asdict())
        return self._keys_and_values[layer], batch

    def states(self, layer: int) -> LayerStates:
        return self._states[layer]

    @property
    def bytes_per_token(self) -> int:
        """The keys and values of one token, in all the layers."""
        return sum(map(self._token_bytes, self.attention_specs))

    @property
    def nbytes(self) -> int:
        return self._pool.nbytes

    def arrange(self, groups: Sequence[CacheGroup]) -> None:
        """Places the registered layers, which decides this rank's `block_bytes`."""
        self.groups = groups
        sizes = {layer: self._layer_bytes(layer) for layer in self.attention_specs}
        self._places = place_attention_layers(groups, self.attention_specs, sizes)
        ends = [place.offset + sizes[layer] for layer, place in self._places.items()]
        if self.state_specs:
            [row_size] = {spec.row_size for spec in self.state_specs.values()}
            num_rows = sum(spec.num_rows for spec in self.state_specs.values())
            rows_per_block = math.ceil(num_rows / groups[-1].blocks_per_entry)
            self._state_block_shape = rows_per_block, row_size
            ends.append(rows_per_block * row_size * STATE_ITEMSIZE)
        # A pipeline stage may cache nothing, but an empty pool cannot be mapped.
        self.block_bytes = round_up(max(ends, default=1), ALIGNMENT_BYTES)

    def allocate(self, num_blocks: int) -> None:
        """Replaces the pool with one of zeros."""
        # The old pool and the new would not fit in memory together.
        self._pool = torch.empty(0, 0, dtype=torch.uint8)
        self._keys_and_values.clear()
        self._states.clear()

        shape = num_blocks, self.block_bytes
        if self._kernels.device.type == "cpu":
            self._pool = lazy_zeros(shape, torch.uint8)
        else:
            self._pool = torch.zeros(shape, dtype=torch.uint8, device=self._kernels.device)
        for layer in self.attention_specs:
            self._keys_and_values[layer] = self._layer_view(layer).view(self.dtype)
        self._view_states()

    def zero_blocks(self, block_ids: Sequence[int]) -> None:
        indices = to_device(block_ids, torch.int64, self._pool.device)
        with one_torch_thread():
            self._pool.view(torch.int64).index_fill_(0, indices, 0)

    def _layer_view(self, layer: int) -> Tensor:
        """Returns an attention layer's part of every block: uint8 [blocks, bytes]."""
        offset = self._places[layer].offset
        size = self._layer_bytes(layer)
        if len(self.groups) > 1:
            return self._pool[:, offset : offset + size]
        # No block ever passes to another group, so each layer's blocks can lie side by side.
        # Attention then streams through fewer pages.
        num_blocks = len(self._pool)
        stride = round_up(size, ALIGNMENT_BYTES)
        own_bytes = self._pool.view(-1)[num_blocks * offset : num_blocks * (offset + stride)]
        return own_bytes.view(num_blocks, stride)[:, :size]

    def _view_states(self) -> None:
        num_floats = math.prod(self._state_block_shape)
        rows = self._pool.view(torch.float32)[:, :num_floats].unflatten(1, self._state_block_shape)
        first_row = 0
        for layer, spec in self.state_specs.items():
            self._states[layer] = LayerStates(rows, first_row)
            first_row += spec.num_rows

    def _layer_bytes(self, layer: int) -> int:
        return self._block_size * self._token_bytes(layer)

    def _token_bytes(self, layer: int) -> int:
        spec = self.attention_specs[layer]
        heads = AttentionHeads(spec.num_kv_heads, spec.num_kv_heads, spec.head_size)
        return self._kernels.cache_bytes_per_token(heads, self.dtype)
