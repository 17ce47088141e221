"""How a quantized weight lies in a GPU's memory. dequantize.py reads this layout.

The columns are cut into blocks of 128, and the codes are [blocks, outputs, 16 * bits] bytes, so a
program's tile is contiguous. Codes of 8 bits take a byte each. Narrower ones have a plane of their
low 4 bits, and then a plane of any higher bits. Within a byte, later codes take higher bits.

In a matrix instruction, four threads share a row of the weight, and take turns at a few columns
each. A plane is ordered by those threads, so that each reads its codes with one wide load.

Triton prefetches no load of less than 32 bits, so factors are [words, outputs, groups in a word].
They keep their dtype if a block's groups fill whole words, and otherwise become float32. Outputs
and columns are padded with zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.eight_bit import as_kernel_argument
from nanoserve.kernels.matrices import Matrix
from nanoserve.kernels.quantized import ROWS_PER_CHUNK, Factor, QuantizedWeight, round_up

BLOCK_COLUMNS = 128
THREADS_PER_ROW = 4
_OUTPUT_PADDING = 16  # Triton vectorizes a load only if its strides are multiples of this.
_WORD_BYTES = 4
_GROUP_SIZE_NAMES = "SCALE_GROUP", "SUBSCALE_GROUP", "OFFSET_GROUP", "SUBOFFSET_GROUP"


def table_constants(table: tuple[int, ...]) -> tuple[int, int]:
    """Packs the two halves of a table into 64-bit integers, with 128 added to each entry."""
    entries = bytes(value + 128 for value in table)
    return int.from_bytes(entries[:8], "little"), int.from_bytes(entries[8:], "little")


@dataclass(frozen=True)
class BlockedMatrix(Matrix):
    """A quantized matrix on a GPU. `data` is its codes.

    It always has a bias, so that layers with and without one share their compiled kernels.
    """

    columns: int  # without padding
    bits: int
    thread_columns: int  # The number of neighbouring columns that a thread takes in its turn.
    zero_point: int  # A stored code is larger than the code by this.
    table: tuple[int, ...] | None
    # Two levels of scales and then two of offsets. A level that the weight lacks is None.
    factors: tuple[Tensor | None, ...]
    group_sizes: tuple[int, ...]  # For each factor. 0 stands for a single group, or for none.
    input_order: Tensor | None

    @property
    def nbytes(self) -> int:
        tensors = self.data, *self.factors, self.input_order
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def num_blocks(self) -> int:
        return self.data.shape[0]

    @property
    def padded_outputs(self) -> int:
        return self.data.shape[1]

    @property
    def shared_columns(self) -> int:
        """The number of neighbouring columns of a block that share all their factors."""
        return math.gcd(BLOCK_COLUMNS, *self.group_sizes)

    @property
    def suits_matrix_units(self) -> bool:
        """Whether the chip multiplies the codes as they are, and a block of them has one scale."""
        _, _, offsets, _ = self.factors
        is_native = self.data.dtype in (torch.int8, torch.float8_e4m3fn)
        is_symmetric = offsets is None and self.zero_point == 0
        return is_native and is_symmetric and self.shared_columns == BLOCK_COLUMNS

    @property
    def constants(self) -> dict[str, int | None]:
        """The compile-time arguments of `dequantize_block`."""
        table_low, table_high = table_constants(self.table) if self.table else (None, None)
        return {
            "BITS": self.bits,
            "THREAD_COLUMNS": self.thread_columns,
            "ZERO_POINT": self.zero_point,
            "TABLE_LOW": table_low,
            "TABLE_HIGH": table_high,
            **dict(zip(_GROUP_SIZE_NAMES, self.group_sizes, strict=True)),
            "SHARED_COLUMNS": self.shared_columns,
        }


def pack_blocks(chip: Chip, weight: QuantizedWeight, bias: Tensor) -> BlockedMatrix:
    """Copies a weight to the device that `bias` is on."""
    device = bias.device
    num_blocks = cdiv(weight.columns, BLOCK_COLUMNS)
    padded_outputs = round_up(weight.outputs, _OUTPUT_PADDING)
    bits = 4 if weight.table else weight.bits
    thread_columns = 2 if chip.has_wgmma else 8

    # Whole bytes are stored as int8, which the matrix units take, and narrower codes as unsigned.
    stored_dtype = torch.int8 if bits == 8 else torch.uint8
    zero_point = 0
    if weight.codes.is_floating_point():
        stored_dtype = weight.codes.dtype
    elif weight.codes.dtype != stored_dtype:
        zero_point = -128 if bits == 8 else 1 << (bits - 1)

    shape = num_blocks, padded_outputs, BLOCK_COLUMNS * bits // 8
    data = torch.zeros(shape, dtype=torch.uint8, device=device)
    for first_row in range(0, weight.outputs, ROWS_PER_CHUNK):
        rows = weight.codes[first_row : first_row + ROWS_PER_CHUNK].to(device)
        stored = rows.view(torch.uint8) + zero_point % 256  # This sum wraps around.
        blocks = _pack_codes(stored, bits, thread_columns)
        data[:, first_row : first_row + len(rows)] = blocks.transpose(0, 1)

    def pack_factor(factor: Factor) -> Tensor:
        outputs, groups = factor.values.shape
        padded_groups = cdiv(num_blocks * BLOCK_COLUMNS, factor.group_size)
        num_groups = 1 if factor.is_per_output else max(groups, padded_groups)
        word_groups = _WORD_BYTES // factor.values.itemsize
        shape = padded_outputs, round_up(num_groups, word_groups)
        padded = torch.zeros(shape, dtype=factor.values.dtype, device=device)
        padded[:outputs, :groups] = factor.values
        words = padded.view(padded_outputs, -1, word_groups).transpose(0, 1)
        return as_kernel_argument(chip, words.contiguous())

    levels = (*_fit_to_words(weight.scales), None)[:2]
    levels += (*_fit_to_words(weight.offsets), None, None)[:2]
    order = weight.input_order
    return BlockedMatrix(
        data=as_kernel_argument(chip, data.view(stored_dtype)),
        outputs=weight.outputs,
        inputs=weight.inputs,
        bias=bias,
        columns=weight.columns,
        bits=bits,
        thread_columns=thread_columns,
        zero_point=zero_point,
        table=weight.table,
        factors=tuple(pack_factor(each) if each else None for each in levels),
        group_sizes=tuple(
            each.group_size if each and not each.is_per_output else 0 for each in levels
        ),
        input_order=None if order is None else order.to(device, copy=True).contiguous(),
    )


def _fit_to_words(levels: Sequence[Factor]) -> list[Factor]:
    """Converts a level to float32 if one of its words would cover more than a block.

    Two such levels with the same groups are multiplied into one, which saves a load.
    """
    fitted = []
    for level in levels:
        word_columns = level.group_size * _WORD_BYTES // level.values.itemsize
        keeps_dtype = not level.is_per_output and BLOCK_COLUMNS % word_columns == 0
        fitted.append(level if keeps_dtype else replace(level, values=level.values.float()))
    match fitted:
        case [first, second] if first.group_size == second.group_size >= BLOCK_COLUMNS:
            return [replace(first, values=first.values * second.values)]
    return fitted


def _pack_codes(codes: Tensor, bits: int, thread_columns: int) -> Tensor:
    """Turns uint8 [outputs, columns] into [outputs, blocks, the bytes of a block]."""
    padded = functional.pad(codes, (0, -codes.shape[1] % BLOCK_COLUMNS))
    blocks = padded.reshape(len(codes), -1, BLOCK_COLUMNS)
    if bits == 8:
        return blocks
    turns = blocks.unflatten(2, (-1, THREADS_PER_ROW, thread_columns))
    blocks = turns.transpose(2, 3).flatten(2)
    planes = [_pack_plane(blocks & 0xF, 4)]
    if bits > 4:
        planes.append(_pack_plane(blocks >> 4, bits - 4))
    return torch.cat(planes, dim=2)


def _pack_plane(blocks: Tensor, bits: int) -> Tensor:
    plane, *later_parts = torch.unflatten(blocks, 2, (-1, 8 // bits)).unbind(3)
    for index, part in enumerate(later_parts, start=1):
        plane = plane | (part << (index * bits))
    return plane
