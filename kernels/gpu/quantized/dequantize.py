"""Reads the layout of matrix.py inside a kernel, and dequantizes rows of such a matrix.

Triton unpacks the codes in the registers from which the matrix instruction takes them, but only if
the values are computed from nothing but loads and constants, by elementwise operations and views.
Even a shift by a `tl.arange` or by a scalar would send each tile through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.eight_bit import widen
from nanoserve.kernels.gpu.quantized import matrix
from nanoserve.kernels.quantized import DOUBLED_FP4

BLOCK_COLUMNS = tl.constexpr(matrix.BLOCK_COLUMNS)
THREADS_PER_ROW = tl.constexpr(matrix.THREADS_PER_ROW)
_ROWS_PER_PROGRAM = tl.constexpr(32)
# `_decode_field` returns a code divided by this, and the scales make up for that at no cost.
_CODE_DIVISOR = tl.constexpr(2.0**23)
_FP4_LOW, _FP4_HIGH = map(tl.constexpr, matrix.table_constants(DOUBLED_FP4))


@triton.jit
def _decode_field(
    halves: tl.tensor,  # int32, whose low 16 bits hold codes
    POSITION: tl.constexpr,  # The lowest bit of the code to decode.
    BITS: tl.constexpr,
    TABLE_LOW: tl.constexpr,
    TABLE_HIGH: tl.constexpr,
) -> tl.tensor:
    """Returns a code, or its entry in the table, as float32 and divided by _CODE_DIVISOR.

    Integer instructions have half the throughput of float ones, and they limit a product with few
    rows. So the bits are read as a subnormal float, which one multiplication brings into range.
    """
    if TABLE_LOW is None:
        bits = halves & (((1 << BITS) - 1) << POSITION)
        value = bits.to(tl.float32, bitcast=True) * 2.0 ** (126 - POSITION)
    elif TABLE_LOW == _FP4_LOW and TABLE_HIGH == _FP4_HIGH:
        # The sign goes to bit 31, the exponent to bits 24 and 23, and the mantissa to bit 22.
        bits = ((halves << (28 - POSITION)) >> 6) & (-(1 << 31) | (7 << 22))
        value = bits.to(tl.float32, bitcast=True) * 2.0**104
    else:
        # The table is two 64-bit constants, so it needs no load.
        low = tl.full(halves.shape, TABLE_LOW, tl.uint64)
        high = tl.full(halves.shape, TABLE_HIGH, tl.uint64)
        entries = tl.where(halves & (8 << POSITION) == 0, low, high)
        shifts = (((halves >> POSITION) & 7) * 8).to(tl.uint64)
        bits = (entries >> shifts).to(tl.int32) & 0xFF
        value = bits.to(tl.float32, bitcast=True) * 2.0**126 - 128 / _CODE_DIVISOR
    return value


@triton.jit
def _decode_fields(
    halves: tl.tensor,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    TABLE_LOW: tl.constexpr,
    TABLE_HIGH: tl.constexpr,
) -> tl.tensor:
    """Turns each of `halves` into its codes at the bits FIRST, FIRST + STEP and so on, in order."""
    if STEP == 16:
        values = _decode_field(halves, FIRST, BITS, TABLE_LOW, TABLE_HIGH)
    else:
        even = _decode_fields(halves, FIRST, 2 * STEP, BITS, TABLE_LOW, TABLE_HIGH)
        odd = _decode_fields(halves, FIRST + STEP, 2 * STEP, BITS, TABLE_LOW, TABLE_HIGH)
        values = tl.interleave(even, odd)
    return values


@triton.jit
def _load_plane(
    starts: tl.tensor,  # [outputs, 1]: points to each row's plane
    is_output: tl.tensor,
    BITS: tl.constexpr,
    TABLE_LOW: tl.constexpr,
    TABLE_HIGH: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, BLOCK_COLUMNS]: what `_decode_field` makes of each code of a plane."""
    offsets = tl.arange(0, BLOCK_COLUMNS * BITS // 32)[None, :]
    words = tl.load(starts.to(tl.pointer_type(tl.int32)) + offsets, is_output)
    return _decode_fields(tl.interleave(words, words >> 16), 0, BITS, BITS, TABLE_LOW, TABLE_HIGH)


@triton.jit
def _to_column_order(stored: tl.tensor, THREAD_COLUMNS: tl.constexpr) -> tl.tensor:
    """Restores the columns' order. No data moves, because each thread keeps its own codes."""
    outputs: tl.constexpr = stored.shape[0]
    num_runs: tl.constexpr = BLOCK_COLUMNS // THREADS_PER_ROW // THREAD_COLUMNS
    by_thread = tl.reshape(stored, [outputs, THREADS_PER_ROW, num_runs, THREAD_COLUMNS])
    return tl.reshape(tl.permute(by_thread, 0, 2, 1, 3), [outputs, BLOCK_COLUMNS])


@triton.jit
def _load_level(
    factor: tl.tensor,
    outputs: tl.tensor,
    is_output: tl.tensor,
    block: tl.tensor,
    padded_outputs: int,
    GROUP: tl.constexpr,
    COLUMN: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, 1]: the factor of one column of a block.

    The compiler loads a word once, however many columns ask for it.
    """
    dtype: tl.constexpr = factor.dtype.element_ty
    width: tl.constexpr = dtype.primitive_bitwidth
    word_columns: tl.constexpr = GROUP * 32 // width
    if GROUP == 0:
        word = 0
    elif BLOCK_COLUMNS.value % word_columns == 0:
        word = block * (BLOCK_COLUMNS // word_columns) + COLUMN // word_columns
    elif GROUP % BLOCK_COLUMNS.value == 0:
        word = block // (GROUP // BLOCK_COLUMNS)
    else:
        word = (block * BLOCK_COLUMNS + COLUMN) // GROUP
    words = factor.to(tl.pointer_type(tl.int32)) + (word * padded_outputs + outputs)
    bits = tl.load(words, is_output)
    if width < 32:
        bits >>= COLUMN % word_columns // GROUP * width
    return widen(bits.to(tl.core.get_int_dtype(width, signed=True)).to(dtype, bitcast=True))


@triton.jit
def _load_products(
    first: tl.tensor,
    second: tl.tensor | None,
    outputs: tl.tensor,
    is_output: tl.tensor,
    block: tl.tensor,
    padded_outputs: int,
    FIRST_GROUP: tl.constexpr,
    SECOND_GROUP: tl.constexpr,
    COLUMN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Returns the product of two levels at a block's columns COLUMN, COLUMN + STEP and so on."""
    place = outputs, is_output, block, padded_outputs
    if STEP == BLOCK_COLUMNS:
        products = _load_level(first, *place, FIRST_GROUP, COLUMN)
        if second is not None:
            products *= _load_level(second, *place, SECOND_GROUP, COLUMN)
    else:
        even = _load_products(first, second, *place, FIRST_GROUP, SECOND_GROUP, COLUMN, 2 * STEP)
        odd = _load_products(
            first, second, *place, FIRST_GROUP, SECOND_GROUP, COLUMN + STEP, 2 * STEP
        )
        products = tl.interleave(even, odd)
    return products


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
    place = outputs, is_output, block, padded_outputs
    product = _load_products(first, second, *place, FIRST_GROUP, SECOND_GROUP, 0, SHARED_COLUMNS)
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
    place = outputs, is_output, block, padded_outputs
    if BITS == 8:
        values = widen(tl.load(starts + tl.arange(0, BLOCK_COLUMNS)[None, :], is_output))
        if ZERO_POINT != 0:
            values -= ZERO_POINT
    else:
        stored = _load_plane(starts, is_output, 4, TABLE_LOW, TABLE_HIGH)
        if ZERO_POINT != 0:
            stored -= ZERO_POINT / _CODE_DIVISOR
        if BITS > 4:
            stored += 16 * _load_plane(starts + BLOCK_COLUMNS // 2, is_output, BITS - 4, None, None)
        values = _to_column_order(stored, THREAD_COLUMNS)

    scale = 1.0 if BITS == 8 else _CODE_DIVISOR
    if scales is not None:
        scale *= load_factors(
            scales, subscales, *place, SCALE_GROUP, SUBSCALE_GROUP, SHARED_COLUMNS
        )
    values *= scale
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
