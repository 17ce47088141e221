"""Conversions to and from int8 and FP8 (e4m3), for weights, activations and the KV cache.

Triton has a type for FP8 only on some GPUs. On the others, FP8 reaches a kernel as uint8, and is
converted with integer instructions. So in this file, uint8 always stands for FP8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip

_LARGEST_INT8 = tl.constexpr(127.0)
_LARGEST_FP8 = tl.constexpr(448.0)
# An FP8 number's bits, moved to their places in a float16, give that number divided by this.
_FP8_IN_FLOAT16 = tl.constexpr(256.0)
# Adding a small integer to the bits of this float32 adds the same integer to its value.
_MAGIC_FLOAT = tl.constexpr(1.5 * 2**23)
_MAGIC_BITS = tl.constexpr(0x4B400000)


def as_kernel_argument(chip: Chip, tensor: Tensor) -> Tensor:
    """Views FP8 as uint8 if the chip has no type for it."""
    lacks_type = tensor.dtype == torch.float8_e4m3fn and not chip.has_fp8
    return tensor.view(torch.uint8) if lacks_type else tensor


@triton.jit
def integer_to_float(x: tl.tensor, ZERO_POINT: tl.constexpr) -> tl.tensor:
    """Returns x - ZERO_POINT in float32, for an `x` below 2**22 in size.

    It takes two additions, because a conversion instruction has a fraction of their throughput.
    """
    shifted = (x.to(tl.int32) + _MAGIC_BITS).to(tl.float32, bitcast=True)
    return shifted - (_MAGIC_FLOAT + ZERO_POINT)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Converts int8, FP8 or any other float to float32. FP8's NaN may become 480."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        half_bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        result = half_bits.to(tl.float16, bitcast=True).to(tl.float32) * _FP8_IN_FLOAT16
    elif x.dtype == tl.int8:
        result = integer_to_float(x, 0)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def row_scales(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns [rows, 1]: the scale that fits each row of `x` to `dtype`, or NaN if none does."""
    largest_code: tl.constexpr = _LARGEST_INT8 if dtype == tl.int8 else _LARGEST_FP8
    absmax = tl.maximum(tl.max(tl.abs(x), axis=1), 1e-30)
    # x * 0 is NaN exactly if x is not finite.
    return (absmax / largest_code + tl.sum(x * 0.0, axis=1))[:, None]


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to int8 or FP8. What is too large saturates, and NaN becomes 0.

    FP8 is rounded by the same instructions on every chip, so that the interpreter can check them.
    """
    largest_code: tl.constexpr = _LARGEST_INT8 if dtype == tl.int8 else _LARGEST_FP8
    x = tl.where(x == x, tl.minimum(tl.maximum(x, -largest_code), largest_code), 0.0)
    if dtype == tl.int8:
        result = tl.floor(x + 0.5).to(tl.int8)
    else:
        # FP8 has 20 bits of mantissa fewer than float32, and is subnormal below 2**-6. A sum with
        # 2**20 times the leading power of two therefore rounds as FP8 does.
        leading_power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(leading_power, 2.0**-6) * 2.0**20
        magnitude = (tl.abs(x) + rounder) - rounder
        half_bits = (magnitude * (1 / _FP8_IN_FLOAT16)).to(tl.float16).to(tl.uint16, bitcast=True)
        bits = (half_bits >> 7) | tl.where(x < 0, 0x80, 0)
        result = bits.to(tl.uint8).to(dtype, bitcast=True)
    return result
