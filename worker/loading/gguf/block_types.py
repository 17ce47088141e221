"""Takes the blocks of GGUF's quantized types apart into codes, scales and offsets.

A block holds 32 or 256 neighbouring weights of a row. Each function here takes uint8
[blocks, bytes in a block], and changes no value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

Array = NDArray[Any]

# MXFP4's scale for each exponent, of which the last means NaN. They are halved, because the table
# has twice the values of FP4, so that those are integers.
_MXFP4_SCALES = np.array([*(2.0 ** (exponent - 128) for exponent in range(255)), np.nan], "<f4")
_MXFP4_SCALES_IN_BFLOAT16 = (_MXFP4_SCALES.view("<u4") >> 16).astype(np.uint16)


class BlockFields(NamedTuple):
    """Each array is [blocks, groups in a block].

    NumPy lacks two types, so a factor in uint16 holds bfloat16, and one in uint8 holds FP8.
    """

    codes: Array
    scales: tuple[Array, ...]
    offsets: tuple[Array, ...] = ()


@dataclass(frozen=True)
class BlockType:
    """How the blocks of one type become a QuantizedWeight."""

    unpack: Callable[[Array], BlockFields]
    bits: int
    table: tuple[int, ...] | None = None
    constant_scale: float | None = None  # a second level of scales that the type implies
    is_widened: bool = False  # The file's codes have fewer than `bits` bits.


def _q4_0(blocks: Array) -> BlockFields:
    scale, codes = _cut(blocks, 2, 16)
    return BlockFields(_signed(_spread(codes, 4, 16), 8), (_half(scale),))


def _q4_1(blocks: Array) -> BlockFields:
    scale, offset, codes = _cut(blocks, 2, 2, 16)
    return BlockFields(_spread(codes, 4, 16), (_half(scale),), (_half(offset),))


def _q5_0(blocks: Array) -> BlockFields:
    scale, high, low = _cut(blocks, 2, 4, 16)
    codes = _join(_spread(low, 4, 16), _single_bits(high), 4)
    return BlockFields(_signed(codes, 16), (_half(scale),))


def _q5_1(blocks: Array) -> BlockFields:
    scale, offset, high, low = _cut(blocks, 2, 2, 4, 16)
    codes = _join(_spread(low, 4, 16), _single_bits(high), 4)
    return BlockFields(codes, (_half(scale),), (_half(offset),))


def _q8_0(blocks: Array) -> BlockFields:
    scale, codes = _cut(blocks, 2, 32)
    return BlockFields(codes.view(np.int8), (_half(scale),))


def _q2_k(blocks: Array) -> BlockFields:
    groups, codes, scale, minimum = _cut(blocks, 16, 64, 2, 2)
    groups_and_minimums = _spread(groups, 4, 16).view(np.int8)
    scales = _half(scale), groups_and_minimums[:, :16]
    offsets = _half(minimum), -groups_and_minimums[:, 16:]
    return BlockFields(_spread(codes, 2, 32), scales, offsets)


def _q3_k(blocks: Array) -> BlockFields:
    high, low, groups_low, groups_high, scale = _cut(blocks, 32, 64, 8, 4, 2)
    codes = _join(_spread(low, 2, 32), _spread(high, 1, 32), 2)
    groups = _join(_spread(groups_low, 4, 8), _spread(groups_high, 2, 4), 4)
    return BlockFields(_signed(codes, 4), (_half(scale), _signed(groups, 32)))


def _q4_k(blocks: Array) -> BlockFields:
    factors, codes = _cut(blocks, 16, 128)
    return _with_k_factors(_spread(codes, 4, 32), factors)


def _q5_k(blocks: Array) -> BlockFields:
    factors, high, low = _cut(blocks, 16, 32, 128)
    return _with_k_factors(_join(_spread(low, 4, 32), _spread(high, 1, 32), 4), factors)


def _with_k_factors(codes: Array, factors: Array) -> BlockFields:
    """Q4_K and Q5_K have two float16 factors, and then 8 scales and 8 minimums of 6 bits.

    The first four of each kind have a byte each. The last four have their low halves in the last
    four bytes, and their top two bits in the spare bits of the first four.
    """
    # Each word holds four groups' bytes, so that one operation handles all four.
    _, scale_word, minimum_word, low_halves = np.ascontiguousarray(factors.view("<u4").T)

    def unpack(word: Array, own_low_halves: Array) -> Array:
        first = word & 0x3F3F3F3F
        last = (own_low_halves & 0x0F0F0F0F) | ((word >> 2) & 0x30303030)
        return np.stack((first, last), axis=1).view(np.int8)

    scales = _half(factors[:, 0:2]), unpack(scale_word, low_halves)
    offsets = _half(factors[:, 2:4]), -unpack(minimum_word, low_halves >> 4)
    return BlockFields(codes, scales, offsets)


def _q6_k(blocks: Array) -> BlockFields:
    low, high, groups, scale = _cut(blocks, 128, 64, 16, 2)
    codes = _join(_spread(low, 4, 64), _spread(high, 2, 32), 4)
    return BlockFields(_signed(codes, 32), (_half(scale), groups.view(np.int8)))


def _iq4_nl(blocks: Array) -> BlockFields:
    scale, codes = _cut(blocks, 2, 16)
    return BlockFields(_spread(codes, 4, 16), (_half(scale),))


def _iq4_xs(blocks: Array) -> BlockFields:
    scale, groups_high, groups_low, codes = _cut(blocks, 2, 2, 4, 128)
    groups = _join(_spread(groups_low, 4, 1), _spread(groups_high, 2, 1), 4)
    return BlockFields(_spread(codes, 4, 16), (_half(scale), _signed(groups, 32)))


def _mxfp4(blocks: Array) -> BlockFields:
    exponent, codes = _cut(blocks, 1, 16)
    return BlockFields(_spread(codes, 4, 16), (_MXFP4_SCALES_IN_BFLOAT16[exponent],))


def _nvfp4(blocks: Array) -> BlockFields:
    scales, codes = _cut(blocks, 4, 32)
    # llama.cpp ignores the sign, and takes FP8's NaN for zero.
    scales = np.where(scales == 0x7F, 0, scales & 0x7F).astype(np.uint8)
    return BlockFields(_spread(codes, 4, 8), (scales,))


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    """Cuts each block into fields with these numbers of bytes."""
    ends = accumulate(sizes)
    return [blocks[:, end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Gives each number of `bits` bits a byte.

    Of each `run` bytes, the lowest bits of all come first, then the next bits of all, and so on.
    """
    # NumPy is slow on short rows. So the arithmetic is on flat arrays, and a run moves as one item.
    run_type = np.dtype((np.void, run))
    flat = np.ascontiguousarray(packed.view(run_type)).reshape(-1).view(np.uint8)
    words = flat.view(np.uint64) if run % 8 == 0 else flat
    mask = int.from_bytes(bytes([2**bits - 1]) * words.itemsize)
    spread = np.empty((len(flat) // run, 8 // bits), run_type)
    for index in range(8 // bits):
        numbers = words >> (index * bits)
        numbers &= mask
        spread[:, index] = numbers.view(run_type)
    return spread.view(np.uint8).reshape(len(packed), -1)


def _single_bits(packed: Array) -> Array:
    return np.unpackbits(packed.reshape(-1), bitorder="little").reshape(len(packed), -1)


def _join(low: Array, high: Array, low_bits: int) -> Array:
    """Puts the bits of `high` above those of `low`, in place."""
    high *= 2**low_bits
    low |= high
    return low


def _signed(numbers: Array, zero_point: int) -> Array:
    """Subtracts the zero point, in place."""
    signed = numbers.view(np.int8)
    signed -= zero_point
    return signed


def _half(field: Array) -> Array:
    return field.view(np.float16)


BLOCK_TYPES: Mapping[GGMLQuantizationType, BlockType] = {
    GGMLQuantizationType.Q4_0: BlockType(_q4_0, 4),
    GGMLQuantizationType.Q4_1: BlockType(_q4_1, 4),
    GGMLQuantizationType.Q5_0: BlockType(_q5_0, 5),
    GGMLQuantizationType.Q5_1: BlockType(_q5_1, 5),
    GGMLQuantizationType.Q8_0: BlockType(_q8_0, 8),
    GGMLQuantizationType.Q2_K: BlockType(_q2_k, 4, is_widened=True),
    GGMLQuantizationType.Q3_K: BlockType(_q3_k, 4, is_widened=True),
    GGMLQuantizationType.Q4_K: BlockType(_q4_k, 4),
    GGMLQuantizationType.Q5_K: BlockType(_q5_k, 5),
    GGMLQuantizationType.Q6_K: BlockType(_q6_k, 6),
    GGMLQuantizationType.IQ4_NL: BlockType(_iq4_nl, 4, gguf.quants.IQ4_NL.kvalues),
    GGMLQuantizationType.IQ4_XS: BlockType(_iq4_xs, 4, gguf.quants.IQ4_NL.kvalues),
    GGMLQuantizationType.MXFP4: BlockType(_mxfp4, 4, gguf.quants.MXFP4.kvalues),
    GGMLQuantizationType.NVFP4: BlockType(_nvfp4, 4, gguf.quants.NVFP4.kvalues, 0.5),
}
