"""Chooses how to multiply by a quantized weight, and launches the kernels.

    rows        int8, and FP8 on a chip that has it     every other weight
    up to 64    dequantized in the kernel               dequantized in the kernel
    up to 256   8-bit activations (W8A8)                dequantized in the kernel
    more        8-bit activations (W8A8)                dequantized into memory, then BLAS

The choice depends only on the chip, the weight and the number of rows, so nothing is tuned at run
time, and a CUDA graph can capture the launches.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.quantized import matmul
from nanoserve.kernels.gpu.quantized.dequantize import dequantize_rows
from nanoserve.kernels.gpu.quantized.matrix import BLOCK_COLUMNS, BlockedMatrix

# The kernel dequantizes the weight again for each tile of rows. Above this many rows, that costs
# more than writing the values to memory once.
_MAX_WEIGHT_ONLY_ROWS = 256
_MAX_DEQUANTIZED_VALUES = 32 << 20  # A larger weight is dequantized in chunks of its outputs.
_MAX_STAGES = 4
_MAX_SPLITS = 16
_MIN_BLOCKS_PER_SPLIT = 2
_POINTWISE_BLOCK = 512
_QUANTIZED_ROWS_PER_PROGRAM = 16


@dataclass(frozen=True)
class _Tile:
    """The part of the result that one program computes."""

    rows: int
    outputs: int
    num_threads: int
    # Split-K aims at this many programs for each multiprocessor. A small tile has few loads in
    # flight, so it takes several to keep the memory busy.
    programs_per_multiprocessor: int


# WARMUP_ROW_COUNTS in interface.py must reach each of these, and the BLAS path.
_SMALL_TILE = _Tile(rows=16, outputs=64, num_threads=128, programs_per_multiprocessor=4)
# With twice as many outputs as rows, Triton gives each warp outputs of its own to dequantize.
_MEDIUM_TILE = _Tile(rows=64, outputs=128, num_threads=128, programs_per_multiprocessor=2)
_W8A8_TILE = _Tile(rows=128, outputs=128, num_threads=256, programs_per_multiprocessor=1)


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
    # float32 is chosen for its precision, so it keeps its activations. It does not use the matrix
    # units, and a larger tile of it would spill registers.
    is_float32 = x.dtype == torch.float32
    # A smaller batch is bound by reading the weights, so 8-bit activations would only add error.
    if num_rows > _MEDIUM_TILE.rows and _matrix_units_take_codes(weight) and not is_float32:
        codes, scales = _quantize_activations(x, weight)
        _multiply(chip, _W8A8_TILE, codes, scales, weight, out, first_output)
    elif num_rows > _MAX_WEIGHT_ONLY_ROWS:
        _multiply_with_blas(chip, x, weight, out.narrow(1, first_output, weight.outputs))
    else:
        tile = _SMALL_TILE if num_rows <= _SMALL_TILE.rows or is_float32 else _MEDIUM_TILE
        _multiply(chip, tile, x, None, weight, out, first_output)


def _matrix_units_take_codes(weight: BlockedMatrix) -> bool:
    """Whether the chip multiplies such codes as they are, and a block of them has one scale."""
    _, _, offsets, _ = weight.factors
    is_native = weight.data.dtype in (torch.int8, torch.float8_e4m3fn)
    is_symmetric = offsets is None and weight.zero_point == 0
    return is_native and is_symmetric and weight.shared_columns == BLOCK_COLUMNS


def _multiply(
    chip: Chip,
    tile: _Tile,
    x: Tensor,
    x_scales: Tensor | None,
    weight: BlockedMatrix,
    out: Tensor,
    first_output: int,
) -> None:
    """Launches `quantized_matmul`, with split-K if its tiles alone would not fill the chip."""
    num_rows, out_width = out.shape
    num_tiles = cdiv(num_rows, tile.rows) * cdiv(weight.outputs, tile.outputs)
    wanted_splits = tile.programs_per_multiprocessor * chip.multiprocessors // num_tiles
    max_splits = min(weight.num_blocks // _MIN_BLOCKS_PER_SPLIT, _MAX_SPLITS)
    num_splits = max(min(wanted_splits, max_splits), 1)
    # A single split gets an unused buffer instead of None, and so needs no kernel variant.
    partial_shape = (num_splits, num_rows, weight.outputs) if num_splits > 1 else (1,)
    partial_sums = out.new_empty(partial_shape, dtype=torch.float32)
    # With wgmma, each warpgroup of 128 threads takes 64 outputs. More would spill registers.
    num_threads = 2 * tile.outputs if chip.has_wgmma else tile.num_threads
    matmul.quantized_matmul[num_tiles, num_splits](
        x,
        x_scales,
        weight.data,
        *weight.factors,
        weight.bias,
        partial_sums,
        out,
        num_rows,
        weight.columns,
        weight.num_blocks,
        weight.outputs,
        weight.padded_outputs,
        first_output,
        out_width,
        **weight.constants,
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs,
        num_warps=chip.num_warps(num_threads),
        num_stages=_num_stages(chip, tile, weight, x.itemsize),
        **chip.register_limit_options(255),
    )
    if num_splits > 1:
        matmul.sum_splits[num_rows, cdiv(weight.outputs, _POINTWISE_BLOCK)](
            partial_sums,
            out,
            num_splits,
            weight.outputs,
            first_output,
            out_width,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK=_POINTWISE_BLOCK,
        )


def _num_stages(chip: Chip, tile: _Tile, weight: BlockedMatrix, x_itemsize: int) -> int:
    """Returns the depth of the deepest software pipeline that fits in shared memory."""
    x_bytes = tile.rows * BLOCK_COLUMNS * x_itemsize
    factors = [factor for factor in weight.factors if factor is not None]
    factor_bytes = sum(each.itemsize for each in factors) * BLOCK_COLUMNS // weight.shared_columns
    stage_bytes = x_bytes + tile.outputs * (weight.data.shape[2] + factor_bytes)
    # Triton may pass a block of dequantized weights through shared memory too.
    spare_bytes = chip.shared_bytes - tile.outputs * BLOCK_COLUMNS * x_itemsize
    # wgmma holds on to a buffer while it runs. Other chips need one buffer fewer than the stages.
    has_synchronous_mma = chip.capability is None or chip.capability < (9, 0)
    num_stages = spare_bytes // stage_bytes + has_synchronous_mma
    return max(min(num_stages, _MAX_STAGES if chip.capability else 2), 1)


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


def _quantize_activations(x: Tensor, weight: BlockedMatrix) -> tuple[Tensor, Tensor]:
    """Returns codes of the weight's type, and a scale for each block of each row."""
    padded_rows = cdiv(len(x), _W8A8_TILE.rows) * _W8A8_TILE.rows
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
