"""Packs weights into the layouts that the C++ kernels read. matmul/panels.h defines them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.cpu.arguments import DTYPE_CODES, Arguments
from nanoserve.kernels.cpu.library import KernelLibrary
from nanoserve.kernels.host_memory import WeightArena
from nanoserve.kernels.matrices import FusedMatrix, LinearWeight, Matrix
from nanoserve.kernels.quantized import Factor, QuantizedWeight, Weight, round_up

# These equal kPanelOutputs, kChunkInputs and kBlockInputs in matmul/panels.h.
_PANEL_OUTPUTS = 16
_CHUNK_INPUTS = 32
_BLOCK_INPUTS = 256
_CACHE_LINE_BYTES = 64
_WINOGRAD_STEP = 4  # The first two of this many inputs are a pair.
# The fields of PackedMatrix that only some formats use.
_UNUSED_FIELDS = {
    "scales": None,
    "group_size": 0,
    "bits": 0,
    "table": None,
    "zero_code": 0,
    "max_code": 0,
    "level_words": None,
    "num_scale_levels": 0,
    "num_offset_levels": 0,
    "factor_bytes": 0,
}


@dataclass(frozen=True)
class PanelMatrix(Matrix):
    """A matrix in panels. `fields` are those of PackedMatrix, whose `inputs` are the columns."""

    fields: Arguments
    input_order: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.fields.values() if isinstance(each, Tensor))


def segments_of(weight: LinearWeight) -> list[Arguments]:
    """Returns the fields of a Segment (linear.h) for each of a weight's matrices."""
    segments: list[Arguments] = []
    first_output = 0
    for matrix in weight.segments if isinstance(weight, FusedMatrix) else [weight]:
        assert isinstance(matrix, PanelMatrix)
        own_fields = {"bias": matrix.bias, "input_order": matrix.input_order}
        segments.append({**matrix.fields, **own_fields, "first_output": first_output})
        first_output += matrix.outputs
    return segments


class MatrixPacker:
    """Chooses each weight's format, and writes the weight into memory that it allocates."""

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._arena = WeightArena()

    def pack(self, weight: Weight, bias: Tensor | None, is_compute_bound: bool) -> PanelMatrix:
        if isinstance(weight, Tensor):
            outputs, inputs = weight.shape
            may_pair = is_compute_bound and weight.dtype == torch.float32
            if may_pair and self._library.prefers_winograd():
                fields = self._pack_winograd(weight)
            else:
                fields = self._pack_in_place(weight)
            return PanelMatrix(fields["panels"], outputs, inputs, bias, fields, None)
        fields = self._pack_int8(weight) if _is_plain_int8(weight) else self._pack_blocks(weight)
        order = None if weight.input_order is None else weight.input_order.contiguous()
        return PanelMatrix(fields["panels"], weight.outputs, weight.inputs, bias, fields, order)

    def _pack_in_place(self, values: Tensor, **more_fields: object) -> Arguments:
        outputs, columns = values.shape
        count = _padded_outputs(outputs) * round_up(columns, _CHUNK_INPUTS)
        panels = self._arena.zeros(count, values.dtype)
        return self._fill(panels, values, dtype=values.dtype, **more_fields)

    def _pack_winograd(self, weight: Tensor) -> Arguments:
        """matmul/winograd_microkernel.h explains the scales and the sums of pairs."""
        inputs = weight.shape[1]
        rms = (weight.square().mean(dim=1, keepdim=True) + 1e-37).sqrt()
        scales = rms.log2().floor().exp2()
        scaled = weight / scales
        padded = functional.pad(scaled, (0, -inputs % _WINOGRAD_STEP))
        products = padded[:, 0::_WINOGRAD_STEP].double() * padded[:, 1::_WINOGRAD_STEP]
        pair_sums = products.sum(dim=1, keepdim=True).float()
        factors = torch.cat([_pad_outputs(scales), _pad_outputs(pair_sums)])
        return self._pack_in_place(scaled, scales=factors, group_size=inputs)

    def _pack_int8(self, weight: QuantizedWeight) -> Arguments:
        [factor] = weight.scales
        by_panels = _pad_outputs(factor.values.float()).unflatten(0, (-1, _PANEL_OUTPUTS))
        scales = by_panels.transpose(1, 2).contiguous()
        return self._pack_in_place(weight.codes, scales=scales, group_size=weight.group_size)

    def _pack_blocks(self, weight: QuantizedWeight) -> Arguments:
        """matmul/blocks.h describes this layout. C++ writes the codes, and this the factors."""
        scales = _levels(weight.scales, weight.columns)
        offsets = _levels(weight.offsets, weight.columns)
        levels = scales + offsets
        level_bytes = [level.view(torch.uint8).flatten(2) for level in levels]
        factor_section = torch.cat(level_bytes, dim=2)
        num_panels, num_blocks, num_used_bytes = factor_section.shape
        factor_bytes = round_up(num_used_bytes, _CACHE_LINE_BYTES)

        bytes_per_column = _PANEL_OUTPUTS * weight.bits // 8
        code_bytes = round_up(weight.columns, _CHUNK_INPUTS) * bytes_per_column
        panel_bytes = num_blocks * factor_bytes + code_bytes
        block_bytes = factor_bytes + _BLOCK_INPUTS * bytes_per_column
        panels = self._arena.zeros(num_panels * panel_bytes, torch.uint8)

        codes, code_fields = _unsigned_codes(weight)
        counts = [level.shape[2] for level in levels]
        level_words = [[DTYPE_CODES[level.dtype], level.shape[2]] for level in levels]
        fields = self._fill(
            panels,
            codes,
            **code_fields,
            bits=weight.bits,
            group_size=_BLOCK_INPUTS // max(counts),
            level_words=torch.tensor(level_words),
            num_scale_levels=len(scales),
            num_offset_levels=len(offsets),
            factor_bytes=factor_bytes,
        )
        # This comes last, so that the kernels' threads share the cost of the page faults.
        panels.as_strided(factor_section.shape, (panel_bytes, block_bytes, 1)).copy_(factor_section)
        return fields

    def _fill(self, panels: Tensor, source: Tensor, **own_fields: object) -> Arguments:
        outputs, columns = source.shape
        shape = {"panels": panels, "outputs": outputs, "inputs": columns}
        fields = {**_UNUSED_FIELDS, **shape, **own_fields}
        self._library.call("pack", **fields, source=source.contiguous())
        return fields


def _is_plain_int8(weight: QuantizedWeight) -> bool:
    """Whether the int8 microkernel can read it in place, which is a little faster."""
    is_symmetric = weight.codes.dtype == torch.int8 and not weight.offsets
    has_whole_chunks = len(weight.scales) == 1 and weight.group_size % _CHUNK_INPUTS == 0
    return weight.bits == 8 and is_symmetric and has_whole_chunks


def _unsigned_codes(weight: QuantizedWeight) -> tuple[Tensor, Arguments]:
    """Returns the codes to store, and the fields of PackedMatrix that say what they mean."""
    if weight.codes.is_floating_point():
        return weight.codes, {"dtype": weight.codes.dtype}
    codes = weight.codes.view(torch.uint8)
    fields: dict[str, object] = {"dtype": torch.uint8, "max_code": 2**weight.bits - 1}
    if weight.table is not None:
        # Small codes multiply faster on AVX2. A power of two times a scale is exact.
        zero_code = 16 if max(map(abs, weight.table)) < 16 else 128
        table = (torch.tensor(weight.table) + zero_code).to(torch.uint8)
        fields |= {"table": table, "zero_code": zero_code, "max_code": int(table.max())}
    elif weight.codes.dtype == torch.int8:
        zero_code = 2 ** (weight.bits - 1)
        codes = codes + zero_code
        fields["zero_code"] = zero_code
    return codes, fields


def _levels(factors: Sequence[Factor], columns: int) -> list[Tensor]:
    """Lays out the factors by blocks. Of two levels, the first has one value for each block."""
    levels = [_by_blocks(factor, columns) for factor in factors]
    levels.sort(key=lambda level: level.shape[2])
    if len(levels) < 2 or levels[0].shape[2] == 1:
        return levels
    coarse, fine = (level.float() for level in levels)
    return [torch.repeat_interleave(coarse, fine.shape[2] // coarse.shape[2], dim=2) * fine]


def _by_blocks(factor: Factor, columns: int) -> Tensor:
    """Returns a factor's values as [panels, blocks, groups of a block, lanes].

    Where a group would cross the end of a block, smaller groups repeat its value.
    """
    size = _BLOCK_INPUTS if factor.is_per_output else math.gcd(factor.group_size, _BLOCK_INPUTS)
    first_columns = torch.arange(0, round_up(columns, _BLOCK_INPUTS), size)
    values = factor.values
    if len(first_columns) != values.shape[1] or size != factor.group_size:
        values = values[:, first_columns.clamp(max=columns - 1) // factor.group_size]
    by_panels = _pad_outputs(values).unflatten(0, (-1, _PANEL_OUTPUTS))
    by_blocks = torch.unflatten(by_panels, 2, (-1, _BLOCK_INPUTS // size))
    return by_blocks.permute(0, 2, 3, 1).contiguous()


def _pad_outputs(values: Tensor) -> Tensor:
    """Pads [outputs, any] with zeros as the panels are padded, at the end of each half."""
    padded_half = _padded_outputs(len(values)) // 2
    halves = values.tensor_split(2)
    return torch.cat([functional.pad(half, (0, 0, 0, padded_half - len(half))) for half in halves])


def _padded_outputs(outputs: int) -> int:
    return 2 * round_up(-(-outputs // 2), _PANEL_OUTPUTS)
