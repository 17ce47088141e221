"""Reads checkpoints with the `quant_method` "mxfp4", in which gpt-oss is published.

Only the stacks of experts are quantized. Each is two tensors, named after the float one:

NAME_blocks  uint8 [experts, outputs, inputs / 32, 16], with two FP4 codes in a byte, lowest first
NAME_scales  uint8 [experts, outputs, inputs / 32], the exponents of powers of two
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nanoserve.common.errors import Reason
from nanoserve.kernels.quantized import Weight
from nanoserve.worker.loading.config_fields import Block
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.packed_codes import fp4_weight
from nanoserve.worker.loading.readers.quantized_safetensors import QuantizedSafetensors


class Mxfp4Weights(QuantizedSafetensors):
    """The codes have a row for each output, although the float stacks are transposed."""

    _CODES = "", "_blocks"

    def __init__(self, files: ModelFiles, paths: Sequence[Path], block: Block) -> None:
        super().__init__(files, paths)
        self._block = block

    def stored_shapes(self) -> Mapping[str, tuple[int, ...]]:
        shapes = dict(self.shapes)
        for codes_name, codes_shape in self.shapes.items():
            if codes_name.endswith("_blocks") and len(codes_shape) == 4:
                name = codes_name.removesuffix("_blocks")
                num_experts, outputs, groups, _ = shapes.pop(codes_name)
                shapes.pop(f"{name}_scales", None)
                shapes[name] = num_experts, groups * self._block.inputs, outputs
        return shapes

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        if self._is_quantized(name):
            problem = f"{name} is quantized, and mxfp4 is supported only for gpt-oss's experts"
            raise self._files.fault(problem, Reason.UNSUPPORTED_MODEL)
        return super().read_matrix(name, shape, rows, columns)

    def read_stacked_matrix(
        self,
        name: str,
        shape: tuple[int, int, int],
        index: int,
        rows: range,
        columns: range,
        transposed: bool = False,
    ) -> Weight:
        if name in self.shapes or name not in self:
            return super().read_stacked_matrix(name, shape, index, rows, columns, transposed)
        if not transposed:
            problem = f"{name} is in mxfp4, which only the native decoder reads, and for gpt-oss"
            raise self._files.fault(problem, Reason.UNSUPPORTED_MODEL)

        num_experts, outputs, inputs = shape
        group_size = self._block.inputs
        if inputs % group_size:
            problem = f"cannot hold {inputs} inputs, which is not a multiple of {group_size}"
            raise self._tensor_fault(f"{name}_blocks", problem)
        grid = num_experts, outputs, inputs // group_size
        expert = range(index, index + 1)
        own_rows = slice(rows.start, rows.stop, rows.step)
        blocks = self.read(f"{name}_blocks", (*grid, group_size // 2), expert, types=["U8"])
        exponents = self.read(f"{name}_scales", grid, expert, types=["U8"])
        scale = self._powers_of_two(f"{name}_scales", exponents[0, own_rows], group_size)
        return fp4_weight(blocks[0, own_rows].flatten(1), scale).select_inputs(columns)
