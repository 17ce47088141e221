"""Turns the packed codes of safetensors formats into quantized weights."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.quantized import DOUBLED_FP4, Factor, QuantizedWeight

# The width that the kernels keep for each stored width.
_KERNEL_BITS = {2: 4, 3: 4, 4: 4, 5: 5, 6: 6, 7: 8, 8: 8}


def count_words(codes: int, bits: int) -> int:
    """The number of int32 elements that hold this many packed codes."""
    return math.ceil(codes * bits / 32)


def unpack_codes(packed: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` codes of each row, as uint8 [rows, count].

    A row of `packed` is a stream of bits, lowest first, in which a code may straddle two elements.
    The result may be a view of `packed`.
    """
    stream = packed.contiguous().flatten().view(torch.uint8)
    stream = stream.view(len(packed), packed.shape[1] * packed.itemsize)
    if bits == 8:
        return stream[:, :count]
    if bits == 4:
        # Each byte widens to two, with a code in each. This is much faster than interleaving.
        pairs = stream.short()
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(torch.uint8)[:, :count]
    # Eight codes fill `bits` bytes, so the same shifts apply to every run of that many bytes.
    runs = functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    codes = torch.empty(*runs.shape[:2], 8, dtype=torch.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes[..., index] = code & (2**bits - 1)
    return codes.flatten(1)[:, :count]


def to_signed(codes: Tensor, bits: int) -> Tensor:
    """Subtracts the middle of the range from unsigned codes, and returns int8."""
    return (codes - (1 << (bits - 1))).view(torch.int8)


def to_unsigned(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `to_signed`."""
    return codes.view(torch.uint8) + (1 << (bits - 1))


def symmetric_weight(codes: Tensor, bits: int, scale: Factor) -> QuantizedWeight:
    """The weight scale * code, for int8 codes."""
    if bits == 8:
        scale = Factor(scale.values.float(), scale.group_size)
    return QuantizedWeight(codes, _KERNEL_BITS[bits], (scale,))


def asymmetric_weight(codes: Tensor, bits: int, scale: Factor, zeros: Tensor) -> QuantizedWeight:
    """The weight scale * (code - zero point). Both are uint8, and `zeros` has the scale's shape."""
    if bits < 8:
        offsets = scale, Factor(-zeros.view(torch.int8), scale.group_size)
        return QuantizedWeight(codes, _KERNEL_BITS[bits], (scale,), offsets)
    # An int8 cannot hold the negative of every 8-bit zero point, so the scale takes the sign.
    negated_scale = Factor(-scale.values, scale.group_size)
    offsets = negated_scale, Factor(to_signed(zeros, 8), scale.group_size)
    return QuantizedWeight(to_signed(codes, 8), 8, (scale,), offsets)


def integer_weight(
    codes: Tensor, bits: int, scale: Factor, zeros: Tensor, rows: range
) -> QuantizedWeight:
    """Leaves out the offsets if a format stores zero points even for a symmetric matrix.

    `zeros` is the whole matrix's, so that all ranks decide alike. The rest covers only `rows`.
    """
    if (zeros == 2 ** (bits - 1)).all():
        return symmetric_weight(to_signed(codes, bits), bits, scale)
    return asymmetric_weight(codes, bits, scale, zeros[rows.start : rows.stop].contiguous())


def fp4_weight(packed: Tensor, first_scale: Factor, *other_scales: Factor) -> QuantizedWeight:
    """The weight product(scales) * FP4 code. `packed` has two codes in a byte, lowest first."""
    codes = unpack_codes(packed, 4, 2 * packed.shape[1])
    halved_scale = Factor(first_scale.values / 2, first_scale.group_size)
    return QuantizedWeight(codes, 4, (halved_scale, *other_scales), table=DOUBLED_FP4)
