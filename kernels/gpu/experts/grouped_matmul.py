"""The kernels that multiply each pair's row by its expert's matrix. products.py launches them.

Each expert's pairs are cut into tiles of rows. A program finds its tile in the sorted pairs, and
from there on does what a linear layer's program does (quantized/matmul.py).
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.quantized.matmul import (
    blocks_of_split,
    gather_row,
    locate_tile,
    multiply_quantized_tile,
    store_tile,
)


@triton.jit(do_not_specialize=["num_experts", "pairs_per_row"])
def gather_expert_inputs(
    x: tl.tensor,  # [pairs / pairs_per_row, num_inputs]
    expert_ids: tl.tensor,  # [pairs]
    slots: tl.tensor,  # [num_experts]
    input_orders: tl.tensor,  # [slots, num_columns]
    out: tl.tensor,  # [pairs, num_columns]
    num_experts: int,
    pairs_per_row: int,
    num_inputs: int,
    num_columns: int,
    BLOCK: tl.constexpr,
) -> None:
    """Puts each pair's row in its expert's order. The grid is (pairs, blocks of a row)."""
    pair = tl.program_id(0).to(tl.int64)
    expert = tl.load(expert_ids + pair)
    slot = tl.load(slots + expert, (expert >= 0) & (expert < num_experts), other=-1)
    if slot >= 0:
        source = x + pair // pairs_per_row * num_inputs
        input_order = input_orders + slot * num_columns
        gather_row(source, input_order, out + pair * num_columns, num_columns, BLOCK)


@triton.jit
def _find_row_tile(
    starts: tl.tensor,  # [num_experts + 1]
    row_tile: tl.tensor,
    num_experts: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the expert of a tile of rows, and the tile's index among that expert's tiles.

    The expert is at least `num_experts` if the step has fewer tiles.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    firsts = tl.load(starts + experts, experts < num_experts, other=0)
    ends = tl.load(starts + experts + 1, experts < num_experts, other=0)
    tile_counts = tl.cdiv(ends - firsts, BLOCK_ROWS)
    is_earlier = tl.cumsum(tile_counts) <= row_tile
    return tl.sum(is_earlier.to(tl.int32)), row_tile - tl.sum(tl.where(is_earlier, tile_counts, 0))


@triton.jit
def _multiply_float_tile(
    x: tl.tensor,  # [all rows, num_columns]
    weight: tl.tensor,  # [num_outputs, num_columns]
    rows: tl.tensor,  # int64 [1, rows]
    is_row: tl.tensor,  # [1, rows]
    outputs: tl.tensor,  # [outputs, 1]
    num_outputs: int,
    num_columns: int,
    num_blocks: int,
    FLOAT_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns this program's split of weight[outputs] @ x[rows].T, in float32."""
    first_block, end_block = blocks_of_split(num_blocks)
    weight_rows = weight + outputs.to(tl.int64) * num_columns
    x_rows = x + rows * num_columns
    is_output = outputs < num_outputs
    sums = tl.zeros([outputs.shape[0], rows.shape[1]], tl.float32)
    for index in range(end_block - first_block):
        columns = (first_block + index) * FLOAT_COLUMNS + tl.arange(0, FLOAT_COLUMNS)
        is_column = columns < num_columns
        values = tl.load(weight_rows + columns[None, :], is_output & is_column[None, :], other=0.0)
        x_block = tl.load(x_rows + columns[:, None], is_row & is_column[:, None], other=0.0)
        sums = tl.dot(values, x_block, sums, input_precision="ieee")
    return sums


@triton.jit(
    do_not_specialize=["num_experts", "num_pairs", "pairs_per_row", "row_tiles", "num_blocks"]
)
def grouped_matmul(
    x: tl.tensor,  # [num_pairs / pairs_per_row, num_columns], or its 8-bit codes
    x_scales: tl.tensor | None,  # The scales of those codes.
    data: tl.tensor,  # This and the next six are the tensors of a `MatrixStack`.
    scales: tl.tensor | None,  # None means that `data` holds floats.
    subscales: tl.tensor | None,
    offsets: tl.tensor | None,
    suboffsets: tl.tensor | None,
    bias: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,  # This and the next are the tensors of `SortedPairs`.
    starts: tl.tensor,
    partial_sums: tl.tensor | None,  # As in `store_tile`.
    out: tl.tensor,  # [num_pairs, out_width]
    data_stride: int,  # Each stride is the number of elements from one slot to the next.
    scale_stride: int,
    subscale_stride: int,
    offset_stride: int,
    suboffset_stride: int,
    num_experts: int,
    num_pairs: int,
    pairs_per_row: int,  # The number of neighbouring pairs that share a row of `x`.
    row_tiles: int,  # No routing of this many pairs has more tiles.
    padded_rows: int,  # That of `x_scales`.
    num_columns: int,
    num_blocks: int,
    num_outputs: int,
    padded_outputs: int,
    first_output: int,  # The column of `out` at which the result begins.
    out_width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,  # At least `num_experts`.
    FLOAT_COLUMNS: tl.constexpr = None,  # The width of a block of floats.
    BITS: tl.constexpr = None,  # The rest are the constants of a `BlockedMatrix`.
    THREAD_COLUMNS: tl.constexpr = None,
    ZERO_POINT: tl.constexpr = None,
    TABLE_LOW: tl.constexpr = None,
    TABLE_HIGH: tl.constexpr = None,
    SCALE_GROUP: tl.constexpr = None,
    SUBSCALE_GROUP: tl.constexpr = None,
    OFFSET_GROUP: tl.constexpr = None,
    SUBOFFSET_GROUP: tl.constexpr = None,
    SHARED_COLUMNS: tl.constexpr = None,
) -> None:
    """Computes one split of one tile of one expert's product. The grid is (tiles, splits).

    It writes only the rows of the pairs whose experts are in the stack.
    """
    row_tile, output_tile = locate_tile(row_tiles, tl.cdiv(num_outputs, BLOCK_OUTPUTS))
    expert, own_tile = _find_row_tile(starts, row_tile, num_experts, BLOCK_ROWS, BLOCK_EXPERTS)
    slot = tl.load(slots + expert, expert < num_experts, other=-1).to(tl.int64)
    if slot < 0:
        return

    first_position = tl.load(starts + expert) + own_tile * BLOCK_ROWS
    positions = (first_position + tl.arange(0, BLOCK_ROWS))[None, :]
    is_pair = positions < tl.load(starts + expert + 1)
    pairs = tl.load(order + positions, is_pair, other=0)
    outputs = (output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    x_place = (pairs // pairs_per_row).to(tl.int64), is_pair, outputs
    data += slot * data_stride
    if scales is None:
        sums = _multiply_float_tile(
            x, data, *x_place, num_outputs, num_columns, num_blocks, FLOAT_COLUMNS
        )
    else:
        sums = multiply_quantized_tile(
            x,
            x_scales,
            data,
            scales + slot * scale_stride,
            None if subscales is None else subscales + slot * subscale_stride,
            None if offsets is None else offsets + slot * offset_stride,
            None if suboffsets is None else suboffsets + slot * suboffset_stride,
            *x_place,
            padded_rows,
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
    bias += slot * num_outputs
    out_place = pairs.to(tl.int64), is_pair, outputs
    store_tile(
        sums, bias, partial_sums, out, *out_place, num_pairs, num_outputs, first_output, out_width
    )
