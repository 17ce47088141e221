"""Chooses the tiles of a grouped product, and launches its kernels, once for each stack.

    pairs for each expert    rows of a tile    int8, and FP8 on a chip that has it
    up to 8                  16                dequantized in the kernel
    up to 64                 64                dequantized in the kernel
    more                     128               8-bit activations (W8A8)

The number of pairs is the mean over all experts, so the choice depends on shapes alone.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.experts.grouped_matmul import gather_expert_inputs, grouped_matmul
from nanoserve.kernels.gpu.experts.routing import SortedPairs
from nanoserve.kernels.gpu.experts.stacks import MatrixStack
from nanoserve.kernels.gpu.quantized.linear import to_8_bit_activations
from nanoserve.kernels.gpu.quantized.matrix import BLOCK_COLUMNS, BlockedMatrix
from nanoserve.kernels.gpu.quantized.tiles import (
    LARGE_TILE,
    MEDIUM_TILE,
    SMALL_TILE,
    ProductTile,
    SplitK,
    launch_options,
    quantized_launch_options,
    weight_only_tile,
)
from nanoserve.kernels.matrices import Matrix

# Experts get unequal shares, and one with a second tile is read twice. So a small tile is used
# only while it is half full on average. worker/warmup.py needs these to be fourfold apart or more.
_MAX_PAIRS_FOR_SMALL_TILE = SMALL_TILE.rows // 2
_MAX_PAIRS_FOR_MEDIUM_TILE = MEDIUM_TILE.rows
# wgmma reads floats from shared memory, which leaves the registers to twice as many sums.
_WIDE_FLOAT_TILE = replace(LARGE_TILE, outputs=256)
_MIN_BLOCK_EXPERTS = 128  # Models with up to this many experts share their kernel variants.
_GATHERED_COLUMNS_PER_PROGRAM = 512


def multiply_by_experts(
    chip: Chip, x: Tensor, stacks: Sequence[MatrixStack], pairs: SortedPairs
) -> Tensor:
    """Returns [pairs, outputs]. `x` is contiguous, and has a row for each token or for each pair.

    The row of a pair whose expert is out of range is undefined.
    """
    width = max(stack.first_output + stack.widest.outputs for stack in stacks)
    out = x.new_empty(len(pairs.order), width)
    for stack in stacks:
        inputs = x if stack.input_orders is None else _gather_inputs(x, stack, pairs)
        _multiply(chip, inputs, stack, pairs, out)
    return out


def _choose_tile(
    chip: Chip, matrix: Matrix, dtype: torch.dtype, pairs_per_expert: float
) -> ProductTile:
    # float32 does not use the matrix units, and a larger tile of it would spill registers.
    if pairs_per_expert <= _MAX_PAIRS_FOR_SMALL_TILE or dtype == torch.float32:
        return SMALL_TILE
    tile = MEDIUM_TILE if pairs_per_expert <= _MAX_PAIRS_FOR_MEDIUM_TILE else LARGE_TILE
    if not isinstance(matrix, BlockedMatrix):
        return _WIDE_FLOAT_TILE if tile == LARGE_TILE and chip.has_wgmma else tile
    has_8_bit_activations = tile == LARGE_TILE and matrix.suits_matrix_units
    return tile if has_8_bit_activations else weight_only_tile(chip, tile)


def _multiply(chip: Chip, x: Tensor, stack: MatrixStack, pairs: SortedPairs, out: Tensor) -> None:
    matrix = stack.widest
    num_pairs, out_width = out.shape
    num_experts = len(stack.slots)
    num_rows, num_columns = x.shape
    tile = _choose_tile(chip, matrix, x.dtype, num_pairs / num_experts)

    x_scales = None
    options: dict[str, int | None]
    if isinstance(matrix, BlockedMatrix):
        if tile == LARGE_TILE and matrix.suits_matrix_units:
            x, x_scales = to_8_bit_activations(x, matrix)
        num_blocks = matrix.num_blocks
        padded_outputs = matrix.padded_outputs
        options = {**matrix.constants, **quantized_launch_options(chip, tile, matrix, x.itemsize)}
    else:
        # A small tile is bound by memory, and reads longer runs of each row.
        block_columns = (256 if tile == SMALL_TILE else 128) // x.itemsize
        num_blocks = cdiv(num_columns, block_columns)
        padded_outputs = matrix.outputs
        stage_bytes = (tile.rows + tile.outputs) * block_columns * x.itemsize
        options = {"FLOAT_COLUMNS": block_columns}
        options |= launch_options(chip, tile, tile.num_threads, stage_bytes)

    # In the worst case, the last tile of every expert that has any holds a single pair.
    max_used_experts = min(num_experts, num_pairs)
    row_tiles = max_used_experts + (num_pairs - max_used_experts) // tile.rows
    num_tiles = row_tiles * cdiv(matrix.outputs, tile.outputs)
    # A large tile has no registers left for the code that stores splits, and seldom needs any.
    can_split = tile.rows < LARGE_TILE.rows
    num_splits = 1
    # The sum of the splits is written to every row, so it would overwrite another stack's results.
    if can_split and stack.has_every_expert:
        num_splits = tile.count_splits(chip, num_tiles, cdiv(num_columns, BLOCK_COLUMNS))
    split_k = SplitK(num_splits, out, matrix.outputs)
    grouped_matmul[num_tiles, num_splits](
        x,
        x_scales,
        stack.data,
        *stack.factors,
        stack.bias,
        stack.slots,
        pairs.order,
        pairs.starts,
        split_k.partial_sums if can_split else None,
        out,
        *(0 if each is None else each.stride(0) for each in (stack.data, *stack.factors)),
        num_experts,
        num_pairs,
        num_pairs // num_rows,
        row_tiles,
        0 if x_scales is None else x_scales.shape[1],
        num_columns,
        num_blocks,
        matrix.outputs,
        padded_outputs,
        stack.first_output,
        out_width,
        BLOCK_EXPERTS=max(next_power_of_2(num_experts), _MIN_BLOCK_EXPERTS),
        **options,
    )
    split_k.finish(stack.first_output)


def _gather_inputs(x: Tensor, stack: MatrixStack, pairs: SortedPairs) -> Tensor:
    """Returns a row for each pair, because each expert has an order of its own."""
    assert stack.input_orders is not None
    num_pairs = len(pairs.order)
    num_columns = stack.input_orders.shape[1]
    gathered = x.new_empty(num_pairs, num_columns)
    gather_expert_inputs[num_pairs, cdiv(num_columns, _GATHERED_COLUMNS_PER_PROGRAM)](
        x,
        pairs.expert_ids,
        stack.slots,
        stack.input_orders,
        gathered,
        len(stack.slots),
        num_pairs // len(x),
        x.shape[1],
        num_columns,
        BLOCK=_GATHERED_COLUMNS_PER_PROGRAM,
    )
    return gathered
