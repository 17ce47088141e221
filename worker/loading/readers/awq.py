"""Reads AWQ checkpoints in the "gemm" layout, in which nearly all are published.

qweight  int32 [inputs, outputs / 8], with the 4-bit codes of eight outputs in each element
qzeros   int32 [groups, outputs / 8], packed in the same way
scales   float [groups, outputs]
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nanoserve.kernels.quantized import QuantizedWeight
from nanoserve.worker.loading.config_fields import Block
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.packed_codes import count_words, integer_weight
from nanoserve.worker.loading.readers.quantized_safetensors import QuantizedSafetensors


class AwqWeights(QuantizedSafetensors):
    """AWQ's scaling of the activations is already folded into the norms and the weights."""

    _CODES = ".weight", ".qweight"

    def __init__(self, files: ModelFiles, paths: Sequence[Path], blocks: Collection[Block]) -> None:
        super().__init__(files, paths)
        self._blocks = blocks

    def _unpacked_shape(self, name: str, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        inputs, words = codes_shape
        return 8 * words, inputs

    def _read_rows(self, name: str, shape: tuple[int, int], rows: range) -> QuantizedWeight:
        module = name.removesuffix(".weight")
        outputs, inputs = shape
        codes = self._read_packed(f"{module}.qweight", (outputs, inputs), rows)
        scale = self._read_transposed_scales(f"{module}.scales", shape, rows, self._blocks)
        groups = scale.values.shape[1]
        zeros = self._read_packed(f"{module}.qzeros", (outputs, groups), range(outputs))
        return integer_weight(codes, 4, scale, zeros, rows)

    def _read_packed(self, name: str, shape: tuple[int, int], rows: range) -> Tensor:
        """Returns these rows of a uint8 matrix of `shape` that is stored transposed and packed."""
        outputs, columns = shape
        part = range(rows.start // 8, count_words(rows.stop, 4))
        stored = self.read(name, (columns, count_words(outputs, 4)), part, dim=1, types=["I32"])
        words = stored.T.contiguous()  # Transposing costs less before unpacking than after it.
        codes = torch.empty(len(part), 8, columns, dtype=torch.uint8)
        for output in range(8):
            # The even outputs are in the low half of a word, and the odd ones in the high half.
            codes[:, output] = words >> (output // 2 * 4 + output % 2 * 16)
        codes &= 0xF
        first = rows.start % 8
        return codes.flatten(0, 1)[first : first + len(rows)]
