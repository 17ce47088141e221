"""The kernels of a linear layer with a quantized weight. linear.py launches them.

The grouped product of a mixture of experts is built from the same helpers.

A tile is computed transposed, as weight @ x.T. The weight is then the operand that wgmma can take
from registers, and a batch of 16 rows fills the instruction's other side.

With split-K, each split writes its float32 sums to a buffer of its own, and `sum_splits` adds them
in order. Nothing is atomic or needs zeroing, so a replay gives the same bits every time.
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.eight_bit import integer_to_float, narrow, row_scales, widen
from nanoserve.kernels.gpu.quantized.dequantize import (
    BLOCK_COLUMNS,
    dequantize_block,
    load_factors,
)

# Programs that run together cover this many tiles of rows, so that both operands stay in L2.
_ROW_TILES_PER_GROUP = tl.constexpr(8)


@triton.jit
def gather_row(
    source: tl.tensor,  # [inputs]
    input_order: tl.tensor,  # [num_columns]
    target: tl.tensor,  # [num_columns]
    num_columns: int,
    BLOCK: tl.constexpr,
) -> None:
    """Puts one block of a row in the order of a weight's columns. The grid's axis 1 picks it."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs = tl.load(input_order + columns, columns < num_columns, other=-1)
    values = tl.load(source + inputs, inputs >= 0, other=0.0)
    tl.store(target + columns, values, columns < num_columns)


@triton.jit
def gather_inputs(
    x: tl.tensor,  # [rows, num_inputs]
    input_order: tl.tensor,  # [num_columns]
    out: tl.tensor,  # [rows, num_columns]
    num_inputs: int,
    num_columns: int,
    BLOCK: tl.constexpr,
) -> None:
    """Puts `x` in the order of the weight's columns. The grid is (rows, blocks of a row)."""
    row = tl.program_id(0).to(tl.int64)
    gather_row(x + row * num_inputs, input_order, out + row * num_columns, num_columns, BLOCK)


@triton.jit(do_not_specialize=["num_rows"])
def quantize_activations(
    x: tl.tensor,  # [num_rows, num_columns]
    x_codes: tl.tensor,  # int8 or FP8 [blocks, padded_rows, BLOCK_COLUMNS]
    x_scales: tl.tensor,  # float32 [blocks, padded_rows]
    num_rows: int,
    padded_rows: int,
    num_columns: int,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Quantizes each block of each row by itself. The grid is (tiles of rows, blocks)."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    in_block = tl.arange(0, BLOCK_COLUMNS)[None, :]
    columns = tl.program_id(1) * BLOCK_COLUMNS + in_block
    in_bounds = (rows < num_rows) & (columns < num_columns)
    values = tl.load(x + rows * num_columns + columns, in_bounds, other=0.0).to(tl.float32)
    scales = row_scales(values, x_codes.dtype.element_ty)
    targets = tl.program_id(1) * padded_rows + rows
    codes = narrow(values / scales, x_codes.dtype.element_ty)
    tl.store(x_codes + targets * BLOCK_COLUMNS + in_block, codes)
    tl.store(x_scales + targets, scales)


@triton.jit
def locate_tile(row_tiles: int, output_tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's tile of rows and its tile of outputs, from the grid's axis 0."""
    tile = tl.program_id(0)
    row_tile, output_tile = tl.swizzle2d(
        tile // output_tiles, tile % output_tiles, row_tiles, output_tiles, _ROW_TILES_PER_GROUP
    )
    return row_tile, output_tile


@triton.jit
def blocks_of_split(num_blocks: int) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and the end block of this program's split, from the grid's axis 1."""
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    return split * num_blocks // num_splits, (split + 1) * num_blocks // num_splits


@triton.jit
def multiply_quantized_tile(
    x: tl.tensor,  # [all rows, num_columns], or the codes from `quantize_activations`
    x_scales: tl.tensor | None,  # The scales from `quantize_activations`.
    codes: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor | None,
    offsets: tl.tensor | None,
    suboffsets: tl.tensor | None,
    rows: tl.tensor,  # int64 [1, rows]. With `x_scales`, all must be below `padded_rows`.
    is_row: tl.tensor,  # [1, rows]
    outputs: tl.tensor,  # [outputs, 1]
    padded_rows: int,
    padded_outputs: int,
    num_columns: int,
    num_blocks: int,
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
    """Returns this program's split of weight[outputs] @ x[rows].T, in float32.

    Without `x_scales`, the weight is dequantized to the dtype of `x` (W4A16 and its kin). With
    them, the codes themselves are multiplied, and each block's sums are scaled (W8A8).
    """
    is_stored = outputs < padded_outputs
    in_block = tl.arange(0, BLOCK_COLUMNS)
    first_block, end_block = blocks_of_split(num_blocks)

    # A single scale for each output is applied once, after the loop. The codes are then exact in
    # the dtype of `x`.
    scales_once: tl.constexpr = SCALE_GROUP == 0 and subscales is None and offsets is None
    sums = tl.zeros([outputs.shape[0], rows.shape[1]], tl.float32)
    for index in range(end_block - first_block):
        block = first_block + index
        place = outputs, is_stored, block, padded_outputs
        if x_scales is None:
            columns = (block * BLOCK_COLUMNS + in_block)[:, None]
            is_input = is_row & (columns < num_columns)
            x_block = tl.load(x + rows * num_columns + columns, is_input, other=0.0)
            values = dequantize_block(
                codes,
                None if scales_once else scales,
                subscales,
                offsets,
                suboffsets,
                *place,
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
            sums = tl.dot(values.to(x_block.dtype), x_block, sums, input_precision="ieee")
        else:
            x_rows = block * padded_rows + rows
            x_block = tl.load(x + x_rows * BLOCK_COLUMNS + in_block[:, None])
            starts = codes + (block * padded_outputs + outputs).to(tl.int64) * BLOCK_COLUMNS
            code_block = tl.load(starts + in_block[None, :], is_stored)
            products = tl.dot(code_block, x_block)
            if products.dtype == tl.int32:
                products = integer_to_float(products, 0)  # A block's sums are at most 2**21.
            if not scales_once:
                products *= load_factors(
                    scales, subscales, *place, SCALE_GROUP, SUBSCALE_GROUP, SHARED_COLUMNS
                )
            # An expert's rows are scattered, and their 64-bit offsets would not fit in registers.
            sums += products * tl.load(x_scales + (block * padded_rows + rows.to(tl.int32)))

    if scales_once:
        sums *= widen(tl.load(scales + outputs, is_stored))
    return sums


@triton.jit
def store_tile(
    sums: tl.tensor,  # [outputs, rows]
    bias: tl.tensor,  # [num_outputs]
    # float32 [splits, num_rows, num_outputs], if there are several splits. None rules them out.
    partial_sums: tl.tensor | None,
    out: tl.tensor,  # [num_rows, out_width]
    rows: tl.tensor,  # int64 [1, rows]
    is_row: tl.tensor,  # [1, rows]
    outputs: tl.tensor,  # [outputs, 1]
    num_rows: int,
    num_outputs: int,
    first_output: int,
    out_width: int,
) -> None:
    """Adds the bias, and writes a tile to `out`, or one split of it to `partial_sums`."""
    split = tl.program_id(1)
    is_output = outputs < num_outputs
    sums += tl.load(bias + outputs, is_output & (split == 0), other=0.0).to(tl.float32)
    in_bounds = is_output & is_row
    if partial_sums is None or tl.num_programs(1) == 1:
        targets = out + rows * out_width + first_output + outputs
        tl.store(targets, sums.to(out.dtype.element_ty), in_bounds)
    else:
        tl.store(partial_sums + (split * num_rows + rows) * num_outputs + outputs, sums, in_bounds)


@triton.jit(do_not_specialize=["num_rows", "num_blocks"])
def quantized_matmul(
    x: tl.tensor,  # [num_rows, num_columns], or the codes from `quantize_activations`
    x_scales: tl.tensor | None,  # The scales from `quantize_activations`.
    codes: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor | None,
    offsets: tl.tensor | None,
    suboffsets: tl.tensor | None,
    bias: tl.tensor,  # [num_outputs]
    partial_sums: tl.tensor,  # float32 [splits, num_rows, num_outputs], if there are several splits
    out: tl.tensor,  # [num_rows, out_width]
    num_rows: int,
    num_columns: int,
    num_blocks: int,
    num_outputs: int,
    padded_outputs: int,
    first_output: int,  # The column of `out` at which the result begins.
    out_width: int,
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
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Computes one split of one tile of x @ weight.T + bias. The grid is (tiles, splits)."""
    row_tiles = tl.cdiv(num_rows, BLOCK_ROWS)
    row_tile, output_tile = locate_tile(row_tiles, tl.cdiv(num_outputs, BLOCK_OUTPUTS))
    rows = (row_tile.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[None, :]
    outputs = (output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    place = rows, rows < num_rows, outputs
    sums = multiply_quantized_tile(
        x,
        x_scales,
        codes,
        scales,
        subscales,
        offsets,
        suboffsets,
        *place,
        row_tiles * BLOCK_ROWS,
        padded_outputs,
        num_columns,
        num_blocks,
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
    store_tile(
        sums, bias, partial_sums, out, *place, num_rows, num_outputs, first_output, out_width
    )


@triton.jit(do_not_specialize=["num_splits"])
def sum_splits(
    partial_sums: tl.tensor,  # [num_splits, rows, num_outputs]
    out: tl.tensor,  # [rows, out_width]
    num_splits: int,
    num_outputs: int,
    first_output: int,
    out_width: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the splits that `store_tile` wrote. The grid is (rows, blocks of a row)."""
    row = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_output = outputs < num_outputs
    total = tl.zeros([BLOCK], tl.float32)
    # The loop is unrolled, so that all its loads are in flight at once.
    for split in tl.static_range(MAX_SPLITS):
        sums = partial_sums + (split * tl.num_programs(0) + row) * num_outputs + outputs
        total += tl.load(sums, is_output & (split < num_splits), other=0.0)
    targets = out + row * out_width + first_output + outputs
    tl.store(targets, total.to(out.dtype.element_ty), is_output)
