"""What the readers of quantized safetensors share."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from nanoserve.kernels.quantized import Factor, QuantizedWeight, Weight
from nanoserve.worker.loading.config_fields import Block
from nanoserve.worker.loading.readers.safetensors_weights import (
    FLOAT_TYPES,
    RUN_TIME_SCALES,
    SafetensorsWeights,
)

FP8_TYPE = "F8_E4M3"
E8M0_TYPES = "U8", "F8_E8M0"  # Either holds powers of two, by their exponents.
# The tensors that go with a quantized matrix: by what they add to its name, or to its module's.
_SUFFIXES = "_scale", "_scale_inv", "_scale_2", "_global_scale", "_zero_point", "_g_idx", "_shape"
_MODULE_SUFFIXES = ".scales", ".qzeros", ".g_idx"


class QuantizedSafetensors(SafetensorsWeights):
    """The base of readers that find a matrix's codes and scales by the matrix's name.

    The stored tensors show which matrices are quantized, so a config's lists of modules are not
    consulted. The other matrices are read as floats.
    """

    is_quantized = True
    # The end of a matrix's name, and what replaces it in the name of its codes.
    _CODES = "", ""

    def __contains__(self, name: str) -> bool:
        return name in self.shapes or self._codes_name(name) in self.shapes

    def stored_shapes(self) -> Mapping[str, tuple[int, ...]]:
        ending, codes_ending = self._CODES
        shapes = dict(self.shapes)
        for stored_name, stored_shape in self.shapes.items():
            name = stored_name
            if stored_name.endswith(codes_ending):
                name = stored_name.removesuffix(codes_ending) + ending
            companions = [name + suffix for suffix in _SUFFIXES]
            companions += [name.removesuffix(".weight") + suffix for suffix in _MODULE_SUFFIXES]
            has_scales = any(each in self.shapes for each in companions)
            if has_scales and len(stored_shape) >= 2 and self._is_quantized(name):
                for each in stored_name, *companions:
                    shapes.pop(each, None)
                shapes[name] = *stored_shape[:-2], *self._unpacked_shape(name, stored_shape[-2:])
        # A tied LM head may have a scale and no codes.
        unwanted = re.compile(rf"{RUN_TIME_SCALES}|\.weight_scale$")
        return {name: shape for name, shape in shapes.items() if not unwanted.search(name)}

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        if not self._is_quantized(name):
            return super().read_matrix(name, shape, rows, columns)
        return self._read_rows(name, shape, rows).select_inputs(columns)

    def _read_rows(self, name: str, shape: tuple[int, int], rows: range) -> QuantizedWeight:
        """Reads these outputs of a matrix, with all their inputs."""
        raise NotImplementedError

    def _unpacked_shape(self, name: str, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The [outputs, inputs] of a matrix whose codes are stored in `codes_shape`."""
        return codes_shape

    def _is_quantized(self, name: str) -> bool:
        """A float matrix with a stray scale is not, and `check_all_used` refuses the scale."""
        codes_type = self._types.get(self._codes_name(name))
        return codes_type is not None and codes_type not in FLOAT_TYPES

    def _codes_name(self, name: str) -> str:
        ending, codes_ending = self._CODES
        own_name = name.removesuffix(ending) + codes_ending
        return own_name if name.endswith(ending) and own_name in self.shapes else name

    def _read_factor(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range,
        blocks: Collection[Block] = (),
        types: Collection[str] = FLOAT_TYPES,
    ) -> Factor:
        """Reads a tensor with a number for the whole matrix, for each output, or for each block.

        `shape` is the matrix's, and `blocks` are the sizes that the config declares.
        """
        outputs, inputs = shape
        stored_shape = self.shapes.get(name)
        if stored_shape in ((), (1,), (1, 1)):
            value = self.read(name, stored_shape, range(1), types=types)
            return Factor.per_output(value.expand(len(rows), 1).contiguous(), inputs)
        if stored_shape == (outputs,):
            values = self.read(name, stored_shape, rows, types=types)
            return Factor.per_output(values[:, None], inputs)

        block = self._find_block(name, stored_shape, shape, blocks)
        grid = _grid(shape, block)
        if block.outputs == 1:
            values = self.read(name, grid, rows, types=types)
        else:
            block_rows = torch.arange(rows.start, rows.stop) // block.outputs
            values = self.read(name, grid, range(grid[0]), types=types)[block_rows]
        return Factor(values, block.inputs) if grid[1] > 1 else Factor.per_output(values, inputs)

    def _read_transposed_scales(
        self, name: str, shape: tuple[int, int], rows: range, blocks: Collection[Block]
    ) -> Factor:
        """Reads scales that are stored as [groups, outputs]."""
        block = self._find_block(name, self.shapes.get(name, ())[::-1], shape, blocks)
        outputs, groups = _grid(shape, block)
        values = self.read(name, (groups, outputs), rows, dim=1).T.contiguous()
        return Factor(values, block.inputs) if groups > 1 else Factor.per_output(values, shape[1])

    def _find_block(
        self,
        name: str,
        grid: tuple[int, ...] | None,
        shape: tuple[int, int],
        blocks: Collection[Block],
    ) -> Block:
        """The block that divides a matrix of `shape` into `grid`, as the tensor `name` does."""
        outputs, inputs = shape
        clipped = {Block(min(each.outputs, outputs), min(each.inputs, inputs)) for each in blocks}
        candidates = sorted(clipped | {Block(1, inputs)})
        fitting = [each for each in candidates if _grid(shape, each) == grid]
        if len(fitting) > 1:
            raise self._tensor_fault(name, "fits several of the group sizes in config.json")
        # If none fits, reading the tensor reports the shape that was expected.
        return (fitting or sorted(clipped) or candidates)[0]

    def _read_powers_of_two(
        self, name: str, shape: tuple[int, int], rows: range, blocks: Collection[Block]
    ) -> Factor:
        stored = self._read_factor(name, shape, rows, blocks, types=E8M0_TYPES)
        return self._powers_of_two(name, stored.values.view(torch.uint8), stored.group_size)

    def _powers_of_two(self, name: str, exponents: Tensor, group_size: int) -> Factor:
        """Returns the scales of an MX format (E8M0) as bfloat16, which has the same exponents."""
        if (exponents == 0xFF).any():
            raise self._tensor_fault(name, "holds a value that is not finite")
        # 2 ** -127 is subnormal, so its one bit is the highest of the mantissa.
        patterns = (exponents.short() << 7).clamp(min=1 << 6)
        return Factor(patterns.view(torch.bfloat16), group_size)

    def _read_fp4_codes(self, name: str, shape: tuple[int, int], rows: range) -> Tensor:
        """Returns them as they are stored, with two in a byte."""
        packed = self.read(name, (shape[0], shape[1] // 2), rows, types=["U8"])
        if shape[1] % 2:
            raise self._tensor_fault(name, f"cannot hold {shape[1]} inputs, which is an odd number")
        return packed

    def _sort_by_group(self, weight: QuantizedWeight, name: str, groups: Tensor) -> QuantizedWeight:
        """Applies act-order. `groups` is the tensor `name`, which has each input's group."""
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, torch.arange(weight.columns) // weight.group_size):
            problem = "does not divide the inputs into groups of the size in config.json"
            raise self._tensor_fault(name, problem)
        if torch.equal(sorted_groups, groups):
            return weight
        codes = weight.codes.gather(1, order.expand(weight.outputs, -1))
        return replace(weight, codes=codes, input_order=order.int())


def _grid(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    return math.ceil(shape[0] / block.outputs), math.ceil(shape[1] / block.inputs)
