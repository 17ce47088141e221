"""How a quantized weight lies in a GPU's memory. dequantize.py reads this layout.

The columns are cut into blocks of 128, and the codes are [blocks, outputs, 16 * bits] bytes, so a
program's tile is contiguous. Codes of 8 bits take a byte each. Narrower ones have a plane of their
low 4 bits, and then a plane of any higher bits. Within a byte, later codes take higher bits.

In a matrix instruction, four threads share a row of the weight, and take turns at a few columns
each. A plane is ordered by those threads, so that each reads its codes with one wide load.

Factors keep their dtypes, and are [groups, outputs]. Outputs and columns are padded with zeros.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.eight_bit import as_kernel_argument
from nanoserve.kernels.interface import Matrix
from nanoserve.kernels.quantized import ROWS_PER_CHUNK, Factor, QuantizedWeight

BLOCK_COLUMNS = 128
THREADS_PER_ROW = 4
_OUTPUT_PADDING = 16  # Triton vectorizes a load only if its strides are multiples of this.
_TABLE_ZERO_POINT = 128
_GROUP_SIZE_NAMES = "SCALE_GROUP", "SUBSCALE_GROUP", "OFFSET_GROUP", "SUBOFFSET_GROUP"


@dataclass(frozen=True)
class BlockedMatrix(Matrix):
    """A quantized matrix on a GPU. `data` is its codes.

    It always has a bias, so that layers with and without one share their compiled kernels.
    """

    columns: int  # without padding
    bits: int
    thread_columns: int  # The number of neighbouring columns that a thread takes in its turn.
    zero_point: int  # A stored code, or its entry in the table, is larger than the code by this.
    table: bytes | None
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
        table = self.table
        return {
            "BITS": self.bits,
            "THREAD_COLUMNS": self.thread_columns,
            "ZERO_POINT": self.zero_point,
            "TABLE_LOW": int.from_bytes(table[:8], "little") if table else None,
            "TABLE_HIGH": int.from_bytes(table[8:], "little") if table else None,
            **dict(zip(_GROUP_SIZE_NAMES, self.group_sizes, strict=True)),
            "SHARED_COLUMNS": self.shared_columns,
        }


def pack_blocks(chip: Chip, weight: QuantizedWeight, bias: Tensor) -> BlockedMatrix:
    """Copies a weight to the device that `bias` is on."""
    device = bias.device
    num_blocks = cdiv(weight.columns, BLOCK_COLUMNS)
    padded_outputs = cdiv(weight.outputs, _OUTPUT_PADDING) * _OUTPUT_PADDING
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
        packed = torch.zeros(num_groups, padded_outputs, dtype=factor.values.dtype, device=device)
        packed[:groups, :outputs] = factor.values.to(device).T
        return as_kernel_argument(chip, packed)

    table = None
    if weight.table:
        zero_point = _TABLE_ZERO_POINT
        table = bytes(value + zero_point for value in weight.table)
    levels = (*weight.scales, None)[:2] + (*weight.offsets, None, None)[:2]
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
        table=table,
        factors=tuple(pack_factor(each) if each else None for each in levels),
        group_sizes=tuple(
            each.group_size if each and not each.is_per_output else 0 for each in levels
        ),
        input_order=None if order is None else order.to(device, copy=True).contiguous(),
    )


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
