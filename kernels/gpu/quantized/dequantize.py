"""Reads the layout of matrix.py inside a kernel, and dequantizes rows of such a matrix.

Triton unpacks the codes in the registers from which the matrix instruction takes them, but only if
the values are computed from nothing but loads and constants, by elementwise operations and views.
Even a `tl.arange` of shifts would send each dequantized tile through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.eight_bit import integer_to_float, widen
from nanoserve.kernels.gpu.quantized import matrix

BLOCK_COLUMNS = tl.constexpr(matrix.BLOCK_COLUMNS)
THREADS_PER_ROW = tl.constexpr(matrix.THREADS_PER_ROW)
_ROWS_PER_PROGRAM = tl.constexpr(32)


@triton.jit
def _load_plane(starts: tl.tensor, is_output: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns int32 [outputs, BLOCK_COLUMNS]. `starts` [outputs, 1] points to each row's plane."""
    plane = tl.load(starts + tl.arange(0, BLOCK_COLUMNS * BITS // 8)[None, :], is_output)
    fields = _halve(plane.to(tl.int32), 4)
    if BITS < 4:
        fields = _halve(fields, 2)
    if BITS < 2:
        fields = _halve(fields, 1)
    return fields


@triton.jit
def _halve(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Turns each field into two neighbouring ones of BITS bits, the lower one first."""
    return tl.interleave(fields & ((1 << BITS) - 1), fields >> BITS)


@triton.jit
def _to_column_order(stored: tl.tensor, THREAD_COLUMNS: tl.constexpr) -> tl.tensor:
    """Restores the columns' order. No data moves, because each thread keeps its own codes."""
    outputs: tl.constexpr = stored.shape[0]
    num_runs: tl.constexpr = BLOCK_COLUMNS // THREADS_PER_ROW // THREAD_COLUMNS
    by_thread = tl.reshape(stored, [outputs, THREADS_PER_ROW, num_runs, THREAD_COLUMNS])
    return tl.reshape(tl.permute(by_thread, 0, 2, 1, 3), [outputs, BLOCK_COLUMNS])


@triton.jit
def _look_up(indices: tl.tensor, TABLE_LOW: tl.constexpr, TABLE_HIGH: tl.constexpr) -> tl.tensor:
    """Indexes a table of 16 bytes, which is given as two 64-bit constants and needs no load."""
    low = tl.full(indices.shape, TABLE_LOW, tl.uint64)
    high = tl.full(indices.shape, TABLE_HIGH, tl.uint64)
    shifts = ((indices & 7) * 8).to(tl.uint64)
    return (tl.where(indices < 8, low, high) >> shifts).to(tl.int32) & 0xFF


@triton.jit
def _load_level(
    factor: tl.tensor,
    outputs: tl.tensor,
    is_output: tl.tensor,
    block: tl.tensor,
    padded_outputs: int,
    GROUP: tl.constexpr,
    SHARED_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, 1] if the block is in one group, or else a value for each shared run."""
    if GROUP == 0:
        indices = outputs
    elif GROUP % BLOCK_COLUMNS.value == 0:
        indices = block // (GROUP // BLOCK_COLUMNS) * padded_outputs + outputs
    else:
        runs = tl.arange(0, BLOCK_COLUMNS // SHARED_COLUMNS)[None, :]
        groups = (block * BLOCK_COLUMNS + runs * SHARED_COLUMNS) // GROUP
        indices = groups * padded_outputs + outputs
    return widen(tl.load(factor + indices, is_output))


@triton.jit
def load_factors(
    first: tl.tensor,
    second: tl.tensor | None,
    outputs: tl.tensor,  # [outputs, 1]
    is_output: tl.tensor,  # [outputs, 1]
    block: tl.tensor,
    padded_outputs: int,
    FIRST_GROUP: tl.constexpr,
    SECOND_GROUP: tl.constexpr,
    SHARED_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the product of two levels, which broadcasts to [outputs, BLOCK_COLUMNS]."""
    product = _load_level(
        first, outputs, is_output, block, padded_outputs, FIRST_GROUP, SHARED_COLUMNS
    )
    if second is not None:
        product *= _load_level(
            second, outputs, is_output, block, padded_outputs, SECOND_GROUP, SHARED_COLUMNS
        )
    if product.shape[1] > 1:
        runs = tl.broadcast_to(
            product[:, :, None], product.shape[0], product.shape[1], SHARED_COLUMNS
        )
        product = tl.reshape(runs, [outputs.shape[0], BLOCK_COLUMNS])
    return product


@triton.jit
def dequantize_block(
    codes: tl.tensor,
    scales: tl.tensor | None,  # None leaves the scaling to the caller.
    subscales: tl.tensor | None,
    offsets: tl.tensor | None,
    suboffsets: tl.tensor | None,
    outputs: tl.tensor,  # [outputs, 1]
    is_output: tl.tensor,  # [outputs, 1]. The other rows of the result are undefined.
    block: tl.tensor,
    padded_outputs: int,
    BITS: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    TABLE_LOW: tl.constexpr,
    TABLE_HIGH: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    SUBSCALE_GROUP: tl.constexpr,
    OFFSET_GROUP: tl.constexpr,
    SUBOFFSET_GROUP: tl.constexpr,
    SHARED_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the values of one block of columns, as float32 [outputs, BLOCK_COLUMNS]."""
    starts = codes + (block * padded_outputs + outputs).to(tl.int64) * (BLOCK_COLUMNS * BITS // 8)
    if BITS == 8:
        values = widen(tl.load(starts + tl.arange(0, BLOCK_COLUMNS)[None, :], is_output))
        if ZERO_POINT != 0:
            values -= ZERO_POINT
    else:
        stored = _load_plane(starts, is_output, 4)
        if BITS > 4:
            stored |= _load_plane(starts + BLOCK_COLUMNS // 2, is_output, BITS - 4) << 4
        stored = _to_column_order(stored, THREAD_COLUMNS)
        if TABLE_LOW is not None:
            stored = _look_up(stored, TABLE_LOW, TABLE_HIGH)
        values = integer_to_float(stored, ZERO_POINT)

    place = outputs, is_output, block, padded_outputs
    if scales is not None:
        values *= load_factors(
            scales, subscales, *place, SCALE_GROUP, SUBSCALE_GROUP, SHARED_COLUMNS
        )
    if offsets is not None:
        values += load_factors(
            offsets, suboffsets, *place, OFFSET_GROUP, SUBOFFSET_GROUP, SHARED_COLUMNS
        )
    return values


@triton.jit(do_not_specialize=["num_rows", "first_id", "num_ids"])
def _dequantize_rows(
    ids: tl.tensor,  # [num_rows]
    codes: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor | None,
    offsets: tl.tensor | None,
    suboffsets: tl.tensor | None,
    out: tl.tensor,  # [num_rows, size]
    num_rows: int,
    first_id: int,
    num_ids: int,
    padded_ids: int,
    size: int,
    scale: float,
    BITS: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    TABLE_LOW: tl.constexpr,
    TABLE_HIGH: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    SUBSCALE_GROUP: tl.constexpr,
    OFFSET_GROUP: tl.constexpr,
    SUBOFFSET_GROUP: tl.constexpr,
    SHARED_COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, blocks)."""
    first_row = tl.program_id(0).to(tl.int64) * _ROWS_PER_PROGRAM
    rows = (first_row + tl.arange(0, _ROWS_PER_PROGRAM))[:, None]
    block = tl.program_id(1)
    outputs = tl.load(ids + rows, rows < num_rows, other=-1) - first_id
    is_output = (outputs >= 0) & (outputs < num_ids)
    values = dequantize_block(
        codes,
        scales,
        subscales,
        offsets,
        suboffsets,
        outputs,
        is_output,
        block,
        padded_ids,
        BITS,
        THREAD_COLUMNS,
        ZERO_POINT,
        TABLE_LOW,
        TABLE_HIGH,
        SCALE_GROUP,
        SUBSCALE_GROUP,
        OFFSET_GROUP,
        SUBOFFSET_GROUP,
        SHARED_COLUMNS,
    )
    columns = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    values = tl.where(is_output, values * scale, 0.0).to(out.dtype.element_ty)
    tl.store(out + rows * size + columns, values, (rows < num_rows) & (columns < size))


def dequantize_rows(
    chip: Chip,
    weight: matrix.BlockedMatrix,
    ids: Tensor,
    dtype: torch.dtype,
    first_id: int = 0,
    scale: float = 1,
) -> Tensor:
    """Returns the weight's rows `ids - first_id`, times `scale`. A row that it lacks is zero."""
    out = weight.data.new_empty(len(ids), weight.columns, dtype=dtype)
    _dequantize_rows[triton.cdiv(len(ids), _ROWS_PER_PROGRAM.value), weight.num_blocks](
        ids,
        weight.data,
        *weight.factors,
        out,
        len(ids),
        first_id,
        weight.outputs,
        weight.padded_outputs,
        weight.columns,
        float(scale),
        **weight.constants,
        num_warps=chip.num_warps(256),
    )
    return out
