"""Reads the int8 matrices of a compressed-tensors checkpoint."""

import math

import torch
from torch import Tensor

from nanoserve.kernels.int8 import Int8Weight, Weight
from nanoserve.worker.loading.model_files import Checkpoint
from nanoserve.worker.loading.readers.safetensors_weights import StoredWeights


class CompressedWeights(StoredWeights):
    """A matrix is int8 if it has a scale; the config's targets only repeat that."""

    def __init__(self, checkpoint: Checkpoint, group_sizes: set[int]) -> None:
        super().__init__(checkpoint)
        self._group_sizes = group_sizes

    def __contains__(self, name: str) -> bool:
        return name in self.shapes or f"{name}_packed" in self.shapes

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        if not any(f"{name}_{part}" in self.shapes for part in ("scale", "packed")):
            if self.kinds.get(name) == "I8":
                raise self._checkpoint.fault(f"tensor {name}_scale is missing")
            return super().read_matrix(name, shape, rows, columns)
        values = self._values(name, shape, rows)[:, columns.start : columns.stop]
        scales, size = self._scales(f"{name}_scale", shape, rows)
        if scales.shape[1] == 1:
            return Int8Weight.by_row(values, scales)
        span = math.gcd(size, columns.start)  # a rank's share may begin within a group
        return Int8Weight(values, scales[:, torch.tensor(columns[::span]) // size], span)

    def _values(self, name: str, shape: tuple[int, int], rows: range) -> Tensor:
        if name in self.shapes:
            return self.read(name, shape, rows, kinds=["I8"])
        # Four to a word, lowest first, and each 128 too high.
        words = self.read(f"{name}_packed", (shape[0], -(-shape[1] // 4)), rows, kinds=["I32"])
        return words.contiguous().view(torch.int8) ^ -128

    def _scales(self, name: str, shape: tuple[int, int], rows: range) -> tuple[Tensor, int]:
        """[rows, groups], and the size of a group."""
        (outputs, inputs), stored = shape, self.shapes.get(name)
        sizes = {(outputs, -(-inputs // size)): size for size in self._group_sizes}
        if stored in ((), (1,)):
            scales = self.read(name, stored, range(1)).expand(len(rows), 1)
        elif stored == (outputs,):
            scales = self.read(name, stored, rows)[:, None]
        else:
            scales = self.read(name, stored if stored in sizes else (outputs, 1), rows)
        return scales.float(), sizes.get((outputs, scales.shape[1]), inputs)
