"""Reads checkpoints with the `quant_method` "fp8", such as Qwen's and those of AutoFP8."""

from collections.abc import Collection, Sequence
from pathlib import Path

from nanoserve.kernels.quantized import QuantizedWeight
from nanoserve.worker.loading.config_fields import Block
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.quantized_safetensors import (
    E8M0_TYPES,
    FP8_TYPE,
    QuantizedSafetensors,
)


class Fp8Weights(QuantizedSafetensors):
    """A matrix has a scale for the whole of it, for each output or for each block."""

    def __init__(self, files: ModelFiles, paths: Sequence[Path], blocks: Collection[Block]) -> None:
        super().__init__(files, paths)
        self._blocks = blocks

    def _read_rows(self, name: str, shape: tuple[int, int], rows: range) -> QuantizedWeight:
        codes = self.read(name, shape, rows, types=[FP8_TYPE])
        # Despite its name, `weight_scale_inv` multiplies the codes, just as `weight_scale` does.
        scale_name = f"{name}_scale"
        if scale_name not in self.shapes:
            scale_name += "_inv"
        if self._types.get(scale_name) in E8M0_TYPES:
            scale = self._read_powers_of_two(scale_name, shape, rows, self._blocks)
        else:
            scale = self._read_factor(scale_name, shape, rows, self._blocks)
        return QuantizedWeight(codes, 8, (scale,))
