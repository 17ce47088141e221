"""Rounds weights to 4 bits: value = scale * code, with a scale for each group of inputs.

There are no zero points. For the memory that they take, smaller groups lose less.
"""

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.quantized import Factor, QuantizedWeight

# The smallest group that the kernels multiply at full speed. A weight then takes 4.5 bits.
INT4_GROUP_SIZE = 32
MIN_CODE = -8
_MAX_CODE = 7

# A chunk in float32 stays in a core's cache, through the several passes over it.
_VALUES_PER_CPU_CHUNK = 2**18
_VALUES_PER_GPU_CHUNK = 2**24


def round_to_int4(weight: Tensor) -> QuantizedWeight:
    """Quantizes `weight` by rounding to nearest.

    No group depends on another, so a shard that ends on groups gets the whole matrix's values.
    """
    outputs, inputs = weight.shape
    num_groups = -(-inputs // INT4_GROUP_SIZE)
    codes = weight.new_empty(outputs, inputs, dtype=torch.int8)
    scales = weight.new_empty(outputs, num_groups, dtype=torch.bfloat16)
    for rows in row_chunks(weight):
        values = weight[rows].float()
        if inputs % INT4_GROUP_SIZE:
            values = functional.pad(values, (0, -inputs % INT4_GROUP_SIZE))
        groups = values.unflatten(1, (num_groups, INT4_GROUP_SIZE))
        chunk_scales = scales_reaching(extremes(groups), scales.dtype)
        codes[rows] = nearest_codes(groups, chunk_scales).flatten(1)[:, :inputs]
        scales[rows] = chunk_scales[:, :, 0]
    return QuantizedWeight(codes, 4, (Factor(scales, INT4_GROUP_SIZE),))


def extremes(groups: Tensor) -> Tensor:
    """For `groups` [..., size], returns each one's value that is furthest from zero: [..., 1]."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


def scales_reaching(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales that give `values` the lowest code. They are float32, and exact in `dtype`.

    Codes have eight steps below zero and only seven above. A negative scale turns the longer side
    towards a positive value.
    """
    scales = (values / MIN_CODE).to(dtype).float()
    return scales.masked_fill_(scales == 0, 1)  # A group of zeros must not divide by zero.


def nearest_codes(values: Tensor, scales: Tensor) -> Tensor:
    """Returns the codes as float32."""
    return (values / scales).round_().clamp_(MIN_CODE, _MAX_CODE)


def row_chunks(weight: Tensor) -> list[slice]:
    """Cuts a matrix's rows into chunks of a size that suits elementwise work on its device."""
    num_values = _VALUES_PER_CPU_CHUNK if weight.is_cpu else _VALUES_PER_GPU_CHUNK
    num_rows = max(num_values // max(weight.shape[1], 1), 1)
    return [slice(start, start + num_rows) for start in range(0, len(weight), num_rows)]
