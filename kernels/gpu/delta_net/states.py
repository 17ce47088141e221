"""Finds a layer's states in the pool.

A `layout` is the tuple (pool, tables, block_stride, table_width, rows_per_block, first_row), which
are the fields of `LayerStates` and `StateBatch.tables`, with their sizes.
"""

import triton
import triton.language as tl

from nanoserve.kernels import batch

NO_STATE = tl.constexpr(batch.NO_STATE)
# The pool's geometry depends on the model's other layers, and causes no recompile.
LAYOUT_SIZES = ["table_width", "rows_per_block", "first_row"]


@triton.jit
def locate_rows(
    layout: tl.tuple,
    state: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    ROW_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns a pointer to each of the layer's `rows` in a state."""
    pool, tables, block_stride, table_width, rows_per_block, first_row = layout
    table_indices = (first_row + rows) // rows_per_block
    rows_in_block = first_row + rows - table_indices * rows_per_block
    block_ids = tl.load(tables + state * table_width + table_indices, is_row, other=0)
    # A pool may have more than 2**31 elements.
    return pool + block_ids.to(tl.int64) * block_stride + rows_in_block * ROW_SIZE


@triton.jit
def load_matrix(
    layout: tl.tuple,
    source: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,  # [1, columns]
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> tl.tensor:
    """Returns [BLOCK_KEY, columns] of a value head's matrix, which may then be overwritten."""
    dims = tl.arange(0, BLOCK_KEY)[:, None]
    is_row = (dims < KEY_SIZE) & (source != NO_STATE)
    rows = locate_rows(layout, source, head * KEY_SIZE + dims, is_row, VALUE_SIZE)
    matrix = tl.load(rows + columns, is_row & (columns < VALUE_SIZE), other=0.0)
    # Several warps may each hold a copy of a small tile, so all must read it before any writes it.
    tl.debug_barrier()
    return matrix


@triton.jit
def store_matrix(
    matrix: tl.tensor,  # The other arguments are as in `load_matrix`.
    layout: tl.tuple,
    target: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """Stores what `load_matrix` loads, unless `target` is NO_STATE."""
    if target != NO_STATE:
        dims = tl.arange(0, matrix.shape[0])[:, None]
        rows = locate_rows(layout, target, head * KEY_SIZE + dims, dims < KEY_SIZE, VALUE_SIZE)
        tl.store(rows + columns, matrix, (dims < KEY_SIZE) & (columns < VALUE_SIZE))
