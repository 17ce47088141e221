"""Linear layers with int8 weights (W8A8), on the GPU's integer matrix units.

One kernel quantizes the activations in groups. A second multiplies one group at a time in integers,
and adds the scaled sums in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.int8 import ACTIVATION_GROUP_SIZE
from nanoserve.kernels.interface import Matrix

_GROUPS_PER_PROGRAM = 32
_SMALL_BATCH_ROWS = 16


@triton.jit
def int8_scale(x: tl.tensor) -> tl.tensor:
    """Returns the scale [rows, 1] for each row of `x`. It is NaN if the row is not finite."""
    absmax = tl.maximum(tl.max(tl.abs(x), axis=1), 1e-30)
    # x * 0 is NaN exactly if x is not finite.
    return (absmax / 127 + tl.sum(x * 0.0, axis=1))[:, None]


@triton.jit
def round_to_nearest(x: tl.tensor) -> tl.tensor:
    """Rounds to a whole number, with ties going up. NaN becomes 0."""
    return tl.where(x == x, tl.floor(x + 0.5), 0.0)


@triton.jit
def _quantize_activations(
    x: tl.tensor,  # [rows, INPUTS]
    quantized: tl.tensor,  # int8 [rows, INPUTS]
    scales: tl.tensor,  # float32 [rows, groups]
    INPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Quantizes `x` into `quantized` and `scales`. The grid is (rows, blocks of groups)."""
    row = tl.program_id(0).to(tl.int64)
    num_groups = (INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    inputs = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    values = tl.load(x + row * INPUTS + inputs, inputs < INPUTS, other=0.0).to(tl.float32)
    scale = int8_scale(values)
    targets = quantized + row * INPUTS + inputs
    tl.store(targets, round_to_nearest(values / scale).to(tl.int8), inputs < INPUTS)
    tl.store(scales + row * num_groups + groups, scale, groups < num_groups)


@triton.jit(do_not_specialize=["num_rows"])
def _int8_matmul(
    x: tl.tensor,  # int8 [num_rows, INPUTS]
    x_scales: tl.tensor,  # [num_rows, activation groups]
    weight: tl.tensor,  # int8 [num_outputs, INPUTS]
    weight_scales: tl.tensor,  # [weight groups, num_outputs]
    bias: tl.tensor | None,  # [num_outputs]
    out: tl.tensor,  # [num_rows, num_outputs]
    num_rows: int,
    num_outputs: int,
    INPUTS: tl.constexpr,
    WEIGHT_GROUP_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # The activations' group size.
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Computes one tile of x @ weight.T + bias. The grid is (blocks of rows, blocks of outputs)."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    is_row = rows < num_rows
    is_output = outputs < num_outputs
    num_groups = (INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for group in range(num_groups):
        inputs = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
        x_inputs = inputs[None, :]
        weight_inputs = inputs[:, None]
        x_tile = tl.load(x + rows * INPUTS + x_inputs, is_row & (x_inputs < INPUTS), other=0)
        weight_tile = tl.load(
            weight + outputs * INPUTS + weight_inputs, is_output & (weight_inputs < INPUTS), other=0
        )
        scale = tl.load(x_scales + rows * num_groups + group, is_row, other=0.0)
        if WEIGHT_GROUP_SIZE < INPUTS:
            weight_group = group * GROUP_SIZE // WEIGHT_GROUP_SIZE
            scale *= tl.load(weight_scales + weight_group * num_outputs + outputs, is_output)
        accumulator += tl.dot(x_tile, weight_tile, out_dtype=tl.int32).to(tl.float32) * scale
    if WEIGHT_GROUP_SIZE >= INPUTS:  # Each output has a single scale, which is applied once.
        accumulator *= tl.load(weight_scales + outputs, is_output)
    if bias is not None:
        accumulator += tl.load(bias + outputs, is_output).to(tl.float32)
    targets = out + rows * num_outputs + outputs
    tl.store(targets, accumulator.to(out.dtype.element_ty), is_row & is_output)


def int8_linear(chip: Chip, x: Tensor, weight: Matrix, dtype: torch.dtype) -> Tensor:
    """Implements `Kernels.linear` for an int8 weight. `x` must be contiguous."""
    num_rows = len(x)
    num_groups = triton.cdiv(weight.inputs, ACTIVATION_GROUP_SIZE)
    quantized = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(num_rows, num_groups, dtype=torch.float32)
    _quantize_activations[num_rows, triton.cdiv(num_groups, _GROUPS_PER_PROGRAM)](
        x,
        quantized,
        scales,
        INPUTS=weight.inputs,
        GROUP_SIZE=ACTIVATION_GROUP_SIZE,
        BLOCK_GROUPS=_GROUPS_PER_PROGRAM,
    )

    if num_rows <= _SMALL_BATCH_ROWS:
        # A small batch takes narrow tiles, so that more multiprocessors read the weights.
        block_rows = _SMALL_BATCH_ROWS
        block_outputs = 32
    else:
        block_rows = 64
        block_outputs = 64
    out = x.new_empty(num_rows, weight.outputs, dtype=dtype)
    _int8_matmul[triton.cdiv(num_rows, block_rows), triton.cdiv(weight.outputs, block_outputs)](
        quantized,
        scales,
        weight.data,
        weight.scales,
        weight.bias,
        out,
        num_rows,
        weight.outputs,
        INPUTS=weight.inputs,
        WEIGHT_GROUP_SIZE=weight.group_size,
        GROUP_SIZE=ACTIVATION_GROUP_SIZE,
        BLOCK_ROWS=block_rows,
        BLOCK_OUTPUTS=block_outputs,
        num_warps=chip.num_warps(128),
        num_stages=4,
    )
    return out
