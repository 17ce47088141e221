"""Reads the int8 matrices of a compressed-tensors checkpoint."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nanoserve.kernels.quantized import Factor, QuantizedWeight, Weight
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.safetensors_weights import SafetensorsWeights


class CompressedWeights(SafetensorsWeights):
    """Takes a matrix for int8 if a scale is stored with it, and reads the others as floats.

    The config's list of target modules says the same, so it is not consulted.
    """

    is_quantized = True

    def __init__(self, files: ModelFiles, paths: Sequence[Path], group_sizes: set[int]) -> None:
        """`group_sizes` are those that the config declares, for inputs that share a scale."""
        super().__init__(files, paths)
        self._group_sizes = group_sizes

    def __contains__(self, name: str) -> bool:
        return name in self.shapes or f"{name}_packed" in self.shapes

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        is_quantized = f"{name}_scale" in self.shapes or f"{name}_packed" in self.shapes
        if not is_quantized:
            if self._types.get(name) == "I8":
                raise self._files.fault(f"tensor {name}_scale is missing")
            return super().read_matrix(name, shape, rows, columns)
        codes = self._read_values(name, shape, rows)
        scales, group_size = self._read_scales(f"{name}_scale", shape, rows)
        return QuantizedWeight(codes, 8, (Factor(scales, group_size),)).select_inputs(columns)

    def _read_values(self, name: str, shape: tuple[int, int], rows: range) -> Tensor:
        if name in self.shapes:
            return self.read(name, shape, rows, types=["I8"])
        # The packed format has four values in an int32, lowest byte first, each offset by 128.
        packed_shape = shape[0], math.ceil(shape[1] / 4)
        words = self.read(f"{name}_packed", packed_shape, rows, types=["I32"])
        return words.contiguous().view(torch.int8) ^ -128

    def _read_scales(self, name: str, shape: tuple[int, int], rows: range) -> tuple[Tensor, int]:
        """Returns the scales as [rows, groups], and the number of inputs in a group."""
        outputs, inputs = shape
        stored_shape = self.shapes.get(name)
        group_size_of = {(outputs, math.ceil(inputs / size)): size for size in self._group_sizes}
        if stored_shape in ((), (1,)):  # one scale for the whole tensor
            scales = self.read(name, stored_shape, range(1)).expand(len(rows), 1)
        elif stored_shape == (outputs,):
            scales = self.read(name, stored_shape, rows)[:, None]
        elif stored_shape in group_size_of:
            scales = self.read(name, stored_shape, rows)
        else:
            scales = self.read(name, (outputs, 1), rows)
        return scales.float(), group_size_of.get((outputs, scales.shape[1]), inputs)
