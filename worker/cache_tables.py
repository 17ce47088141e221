"""A worker's copy of the scheduler's tables, which list the blocks of each slot and state."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.common.cluster import cache_groups
from nanoserve.common.cluster.protocol import ZERO_STATE
from nanoserve.kernels.quantized import round_up
from nanoserve.protos.worker_pb2 import Capabilities, Plan
from nanoserve.worker.device.transfers import to_device
from nanoserve.worker.models.cache_layout import block_tables_by_group

# After the scheduler's blocks come the zero block, and a block for the tokens that pad a batch.
NUM_EXTRA_BLOCKS = 2
_ALIGNED_ROWS = 4  # Triton compiles a kernel again for a table that is not 16-byte aligned.


class MirroredTable:
    """An int32 array that the host writes, and that kernels read on the device."""

    def __init__(self, host: NDArray[np.int32], device: torch.device) -> None:
        self.host = host
        self.tensor = torch.from_numpy(host).to(device)  # On a CPU, this is the same memory.

    def write(self, indices: Sequence[NDArray[np.int64]], values: NDArray[np.int64]) -> None:
        """`indices` has an array for each dimension, and they broadcast to the values' shape."""
        flat_indices = np.ravel_multi_index(tuple(indices), self.host.shape)
        self.host.put(flat_indices, values)
        device = self.tensor.device
        if device.type != "cpu":
            uploaded = to_device([flat_indices.ravel(), values.ravel()], torch.int32, device)
            self.tensor.view(-1)[uploaded[0]] = uploaded[1]


class CacheTables:
    """Applies each plan's changes to the tables. They never move, as captured steps read them."""

    def __init__(
        self, limits: Capabilities, num_blocks: int, padding_slot: int, device: torch.device
    ) -> None:
        self._block_size = limits.block_size
        self._tables_by_group = block_tables_by_group(limits.cache_groups)
        num_tables = cache_groups.blocks_per_kv_block(limits)
        num_rows = round_up(padding_slot + 1, _ALIGNED_ROWS)
        width = math.ceil(limits.max_seq_len / limits.block_size)
        tables = np.zeros((num_tables, num_rows, width), np.int32)
        tables[:, padding_slot] = cache_groups.zero_block(num_blocks) + 1
        self._blocks = MirroredTable(tables, device)
        self.block_tables: list[Tensor] = list(self._blocks.tensor)  # Each is [slots, blocks].

        num_ids = cache_groups.num_state_ids(limits, num_blocks)
        state_blocks = np.zeros((num_ids, cache_groups.blocks_per_state(limits)), np.int32)
        self._states = MirroredTable(state_blocks, device)
        self.state_table: Tensor | None = self._states.tensor if num_ids else None

    def update(self, plan: Plan) -> None:
        for changes in plan.table_changes:
            tables = np.array(self._tables_by_group[changes.group])
            slots, indices = np.array([changes.slots, changes.indices])[:, :, None]
            block_ids = np.array(changes.block_ids).reshape(-1, len(tables))  # [entries, tables]
            self._blocks.write((tables, slots, indices), block_ids)
        if plan.states.new_ids:
            state_ids = np.array(plan.states.new_ids)[:, None]
            block_ids = np.array(plan.states.new_block_ids).reshape(len(state_ids), -1)
            self._states.write((state_ids, np.arange(block_ids.shape[1])), block_ids)

    def slot_mappings(
        self, token_slots: NDArray[np.int64], positions: NDArray[np.int64]
    ) -> NDArray[np.integer]:
        """Returns each token's place in the KV cache, by each table: [tables, tokens]."""
        indices, offsets_in_block = np.divmod(positions, self._block_size)
        block_ids = self._blocks.host[:, token_slots, indices]
        return block_ids * self._block_size + offsets_in_block


def plan_lone_prompt(limits: Capabilities, token_ids: Sequence[int]) -> Plan:
    """Plans a whole prompt in slot 0, for a tool that runs a model without a scheduler.

    The pool must be as large as `cache_groups.pool_size` says for the prompt's blocks.
    """
    plan = Plan(
        slots=[0],
        start_positions=[0],
        token_counts=[len(token_ids)],
        should_sample=[False],
        token_ids=token_ids,
    )
    num_entries = math.ceil(len(token_ids) / limits.block_size)
    first_block = 0
    for index, group in enumerate(limits.cache_groups):
        if group.is_state:
            plan.states.sources.append(ZERO_STATE)
            continue
        block_ids = range(first_block, first_block + num_entries * group.blocks_per_entry)
        slots = [0] * num_entries
        indices = range(num_entries)
        plan.table_changes.add(group=index, slots=slots, indices=indices, block_ids=block_ids)
        first_block = block_ids.stop
    return plan
