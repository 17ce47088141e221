"""Multiplies by int8 weights on the integer matrix units, one group of activations at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.int8 import INT8_GROUP
from nanoserve.kernels.interface import Matrix

_GROUPS_AT_ONCE = 32
_FEW_ROWS = 16


@triton.jit
def int8_scale(x: tl.tensor) -> tl.tensor:
    """For each row, as [rows, 1]; NaN if the row is not finite."""
    return (tl.maximum(tl.max(tl.abs(x), axis=1), 1e-30) / 127 + tl.sum(x * 0.0, axis=1))[:, None]


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, tl.floor(x + 0.5), 0.0)


@triton.jit
def _round_groups(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of groups)."""
    row, num_groups = tl.program_id(0).to(tl.int64), (INPUTS + GROUP - 1) // GROUP
    groups = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    i = groups * GROUP + tl.arange(0, GROUP)[None, :]
    own = tl.load(x + row * INPUTS + i, i < INPUTS, other=0.0).to(tl.float32)
    scale = int8_scale(own)
    tl.store(values + row * INPUTS + i, nearest(own / scale).to(tl.int8), i < INPUTS)
    tl.store(scales + row * num_groups + groups, scale, groups < num_groups)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_int8(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    num_rows: int,
    num_outputs: int,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: (tiles of rows, tiles of outputs)."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_output = rows < num_rows, outputs < num_outputs
    num_groups = (INPUTS + GROUP - 1) // GROUP
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for group in range(num_groups):
        i = group * GROUP + tl.arange(0, GROUP)
        across, down = i[None, :], i[:, None]
        left = tl.load(x + rows * INPUTS + across, is_row & (across < INPUTS), other=0)
        right = tl.load(weight + outputs * INPUTS + down, is_output & (down < INPUTS), other=0)
        scale = tl.load(x_scales + rows * num_groups + group, is_row, other=0.0)
        if SPAN < INPUTS:
            span = group * GROUP // SPAN
            scale *= tl.load(weight_scales + span * num_outputs + outputs, is_output)
        total += tl.dot(left, right, out_dtype=tl.int32).to(tl.float32) * scale
    if SPAN >= INPUTS:
        total *= tl.load(weight_scales + outputs, is_output)
    if bias is not None:
        total += tl.load(bias + outputs, is_output).to(tl.float32)
    tl.store(out + rows * num_outputs + outputs, total.to(out.dtype.element_ty), is_row & is_output)


def int8_linear(chip: Chip, x: Tensor, weight: Matrix, dtype: torch.dtype) -> Tensor:
    count, groups = len(x), triton.cdiv(weight.inputs, INT8_GROUP)
    values = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(count, groups, dtype=torch.float32)
    _round_groups[count, triton.cdiv(groups, _GROUPS_AT_ONCE)](
        x, values, scales, weight.inputs, INT8_GROUP, _GROUPS_AT_ONCE
    )
    out = x.new_empty(count, weight.outputs, dtype=dtype)
    # Few rows take narrow tiles, so that more multiprocessors read the weights.
    rows, columns = (_FEW_ROWS, 32) if count <= _FEW_ROWS else (64, 64)
    operands = values, scales, weight.data, weight.scales, weight.bias
    sizes = count, weight.outputs, weight.inputs, weight.span, INT8_GROUP, rows, columns
    _multiply_int8[triton.cdiv(count, rows), triton.cdiv(weight.outputs, columns)](
        *operands, out, *sizes, num_warps=chip.warps(128), num_stages=4
    )
    return out
