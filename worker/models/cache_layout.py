"""Sorts a model's layers into cache groups, and places each layer within a block of the pool.

A block is about as large as `block_size` tokens of the smallest attention group. A larger group
splits its layers among several block tables, so its entries take several blocks. A state fills as
many blocks as it takes.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.quantized import round_up
from nanoserve.protos.worker_pb2 import CacheGroup
from nanoserve.worker.models.cache_specs import AttentionSpec, CacheSpec, StateSpec

ALIGNMENT_BYTES = 64
STATE_ITEMSIZE = 4  # States are float32.


class LayerPlace(NamedTuple):
    """Where an attention layer's keys and values are."""

    table_index: int  # among the block tables of all the attention groups, in order
    offset: int  # the bytes before it in each block


def choose_groups(
    specs: Sequence[CacheSpec], max_window: int, block_size: int, itemsize: int, tp_size: int
) -> list[CacheGroup]:
    """`specs` are those of the whole model, so that all ranks choose the same groups.

    The sizes that count are those of the largest shard, as ranks may replicate a KV head.
    A layer whose window is above `max_window` keeps all tokens, as full attention does.
    """
    group_bytes: Counter[int] = Counter()  # by window
    largest_layer = 0
    state_bytes = 0
    for spec in specs:
        if isinstance(spec, StateSpec):
            state_bytes += math.ceil(spec.num_rows / tp_size) * spec.row_size * STATE_ITEMSIZE
            continue
        num_kv_heads = math.ceil(spec.num_kv_heads / tp_size)
        layer_bytes = block_size * 2 * num_kv_heads * spec.head_size * itemsize
        group_bytes[spec.window if spec.window <= max_window else 0] += layer_bytes
        largest_layer = max(largest_layer, layer_bytes)
    if not group_bytes:
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, "the model has no attention layer")

    block_bytes = max(min(group_bytes.values()), largest_layer)
    groups = []
    for window in sorted(group_bytes, key=lambda window: window or math.inf, reverse=True):
        num_tables = max(round(group_bytes[window] / block_bytes), 1)
        groups.append(CacheGroup(blocks_per_entry=num_tables, window=window))
    if state_bytes:
        num_blocks = math.ceil(state_bytes / block_bytes)
        groups.append(CacheGroup(blocks_per_entry=num_blocks, is_state=True))
    return groups


def block_tables_by_group(groups: Sequence[CacheGroup]) -> list[range]:
    """The indices of each attention group's block tables."""
    tables = []
    first = 0
    for group in groups:
        if not group.is_state:
            tables.append(range(first, first + group.blocks_per_entry))
            first += group.blocks_per_entry
    return tables


def place_attention_layers(
    groups: Sequence[CacheGroup], specs: Mapping[int, AttentionSpec], sizes: Mapping[int, int]
) -> dict[int, LayerPlace]:
    """Spreads one rank's layers evenly over their groups' tables. `sizes` are bytes in a block."""
    windows = [group.window for group in groups if not group.is_state]
    tables_by_window = dict(zip(windows, block_tables_by_group(groups), strict=True))
    used_bytes: Counter[int] = Counter()  # by table
    places = {}
    for layer in sorted(specs, key=sizes.__getitem__, reverse=True):
        tables = tables_by_window.get(specs[layer].window) or tables_by_window[0]
        table = min(tables, key=used_bytes.__getitem__)
        places[layer] = LayerPlace(table, used_bytes[table])
        used_bytes[table] += round_up(sizes[layer], ALIGNMENT_BYTES)
    return places
