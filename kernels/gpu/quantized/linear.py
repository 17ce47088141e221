"""Chooses how to multiply by a quantized weight, and launches the kernels.

    rows        int8, and FP8 on a chip that has it     every other weight
    up to 64    dequantized in the kernel               dequantized in the kernel
    up to 256   8-bit activations (W8A8)                dequantized in the kernel
    more        8-bit activations (W8A8)                dequantized into memory, then BLAS

The choice depends only on the chip, the weight and the number of rows, so nothing is tuned at run
time, and a CUDA graph can capture the launches.
"""

import torch
from torch import Tensor
from triton import cdiv

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.quantized import matmul
from nanoserve.kernels.gpu.quantized.dequantize import dequantize_rows
from nanoserve.kernels.gpu.quantized.matrix import BLOCK_COLUMNS, BlockedMatrix
from nanoserve.kernels.gpu.quantized.tiles import (
    LARGE_TILE,
    MEDIUM_TILE,
    SMALL_TILE,
    ProductTile,
    SplitK,
    quantized_launch_options,
    weight_only_tile,
)

# The kernel dequantizes the weight again for each tile of rows. Above this many rows, that costs
# more than writing the values to memory once.
_MAX_WEIGHT_ONLY_ROWS = 256
_MAX_DEQUANTIZED_VALUES = 160 << 20  # A larger weight is dequantized in chunks of its outputs.
_POINTWISE_BLOCK = 512
_QUANTIZED_ROWS_PER_PROGRAM = 16


def quantized_linear(
    chip: Chip, x: Tensor, weight: BlockedMatrix, out: Tensor, first_output: int
) -> None:
    """Writes x @ weight.T + bias to `out`, from the column `first_output` on.

    `x` and `out` are contiguous, and have the same dtype.
    """
    num_rows = len(x)
    if num_rows == 0:
        return
    if weight.input_order is not None:
        x = _gather_inputs(x, weight.input_order)
    # float32 is chosen for its precision, so it keeps its activations.
    is_float32 = x.dtype == torch.float32
    # A smaller batch is bound by reading the weights, so 8-bit activations would only add error.
    if num_rows > MEDIUM_TILE.rows and weight.suits_matrix_units and not is_float32:
        codes, scales = to_8_bit_activations(x, weight)
        _multiply(chip, LARGE_TILE, codes, scales, weight, out, first_output)
    elif num_rows > _MAX_WEIGHT_ONLY_ROWS:
        _multiply_with_blas(chip, x, weight, out.narrow(1, first_output, weight.outputs))
    else:
        tile = weight_only_tile(chip, _tile_for_rows(x))
        _multiply(chip, tile, x, None, weight, out, first_output)


def _tile_for_rows(x: Tensor) -> ProductTile:
    # float32 does not use the matrix units, and a larger tile of it would spill registers.
    if len(x) <= SMALL_TILE.rows or x.dtype == torch.float32:
        return SMALL_TILE
    return MEDIUM_TILE if len(x) <= MEDIUM_TILE.rows else LARGE_TILE


def _multiply(
    chip: Chip,
    tile: ProductTile,
    x: Tensor,
    x_scales: Tensor | None,
    weight: BlockedMatrix,
    out: Tensor,
    first_output: int,
) -> None:
    """Launches `quantized_matmul`, with split-K if its tiles alone would not fill the chip."""
    num_rows, out_width = out.shape
    num_tiles = cdiv(num_rows, tile.rows) * cdiv(weight.outputs, tile.outputs)
    split_k = SplitK(tile.count_splits(chip, num_tiles, weight.num_blocks), out, weight.outputs)
    matmul.quantized_matmul[num_tiles, split_k.num_splits](
        x,
        x_scales,
        weight.data,
        *weight.factors,
        weight.bias,
        split_k.partial_sums,
        out,
        num_rows,
        weight.columns,
        weight.num_blocks,
        weight.outputs,
        weight.padded_outputs,
        first_output,
        out_width,
        **weight.constants,
        **quantized_launch_options(chip, tile, weight, x.itemsize),
    )
    split_k.finish(first_output)


def _multiply_with_blas(chip: Chip, x: Tensor, weight: BlockedMatrix, out: Tensor) -> None:
    assert weight.bias is not None
    # A multiple of 128 keeps each chunk of `out` aligned for the matrix units.
    chunk_size = max(_MAX_DEQUANTIZED_VALUES // weight.columns // 128, 1) * 128
    all_outputs = torch.arange(weight.outputs, dtype=torch.int32, device=x.device)
    for first in range(0, weight.outputs, chunk_size):
        chunk = slice(first, first + chunk_size)
        values = dequantize_rows(chip, weight, all_outputs[chunk], x.dtype)
        torch.addmm(weight.bias[chunk], x, values.T, out=out[:, chunk])
        del values  # The next chunk then reuses its memory.


def _gather_inputs(x: Tensor, input_order: Tensor) -> Tensor:
    num_columns = len(input_order)
    gathered = x.new_empty(len(x), num_columns)
    matmul.gather_inputs[len(x), cdiv(num_columns, _POINTWISE_BLOCK)](
        x, input_order, gathered, x.shape[1], num_columns, BLOCK=_POINTWISE_BLOCK
    )
    return gathered


def to_8_bit_activations(x: Tensor, weight: BlockedMatrix) -> tuple[Tensor, Tensor]:
    """Returns codes of the weight's type, and a scale for each block of each row."""
    padded_rows = cdiv(len(x), LARGE_TILE.rows) * LARGE_TILE.rows
    codes = weight.data.new_empty(weight.num_blocks, padded_rows, BLOCK_COLUMNS)
    scales = x.new_empty(weight.num_blocks, padded_rows, dtype=torch.float32)
    matmul.quantize_activations[padded_rows // _QUANTIZED_ROWS_PER_PROGRAM, weight.num_blocks](
        x,
        codes,
        scales,
        len(x),
        padded_rows,
        weight.columns,
        BLOCK_ROWS=_QUANTIZED_ROWS_PER_PROGRAM,
    )
    return codes, scales
