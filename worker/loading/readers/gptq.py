"""Reads GPTQ checkpoints, as AutoGPTQ and GPTQModel write them.

qweight  int32 [inputs * bits / 32, outputs], packed along the inputs
qzeros   int32 [groups, outputs * bits / 32], packed along the outputs
scales   float [groups, outputs]
g_idx    int32 [inputs]: each input's group
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nanoserve.common.cluster.fingerprint import digest
from nanoserve.kernels.quantized import QuantizedWeight
from nanoserve.worker.loading.gptq_config import GptqOptions
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.packed_codes import count_words, integer_weight, unpack_codes
from nanoserve.worker.loading.readers.quantized_safetensors import QuantizedSafetensors


class GptqWeights(QuantizedSafetensors):
    """Where `dynamic` gives several widths or group sizes, a matrix's shapes show its own."""

    _CODES = ".weight", ".qweight"

    def __init__(self, files: ModelFiles, paths: Sequence[Path], options: GptqOptions) -> None:
        super().__init__(files, paths)
        self._options = options

    def digest(self) -> str:
        """The same bytes are another model in the other version of the format."""
        return digest([super().digest(), self._options.stores_zeros_less_one])

    def _unpacked_shape(self, name: str, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The zero points show the width, because their number of outputs is known."""
        words, outputs = codes_shape
        zero_words = self.shapes.get(name.removesuffix("weight") + "qzeros", ())[-1:]
        widths = self._options.widths
        fitting = [bits for bits in widths if (count_words(outputs, bits),) == zero_words]
        return outputs, words * 32 // min(fitting or widths)

    def _read_rows(self, name: str, shape: tuple[int, int], rows: range) -> QuantizedWeight:
        outputs, inputs = shape
        module = name.removesuffix(".weight")
        codes_name = f"{module}.qweight"
        shape_of = {bits: (count_words(inputs, bits), outputs) for bits in self._options.widths}
        fitting = [bits for bits in shape_of if shape_of[bits] == self.shapes.get(codes_name)]
        bits = min(fitting or shape_of)  # If none fits, reading reports the expected shape.
        words = self.read(codes_name, shape_of[bits], rows, dim=1, types=["I32"])
        codes = unpack_codes(words.T, bits, inputs)
        scale = self._read_transposed_scales(f"{module}.scales", shape, rows, self._options.blocks)
        zeros = self._read_zero_points(f"{module}.qzeros", scale.values.shape[1], outputs, bits)
        weight = integer_weight(codes, bits, scale, zeros, rows)

        order_name = f"{module}.g_idx"
        if order_name not in self.shapes and not self._options.has_act_order:
            return weight
        groups = self.read(order_name, (inputs,), range(inputs), types=["I32", "I64"])
        return self._sort_by_group(weight, order_name, groups)

    def _read_zero_points(self, name: str, groups: int, outputs: int, bits: int) -> Tensor:
        """Returns uint8 [outputs, groups]."""
        words = self.read(name, (groups, count_words(outputs, bits)), range(groups), types=["I32"])
        if not self._options.stores_zeros_less_one:
            zeros = unpack_codes(words, bits, outputs)
        elif bits == 3:
            zeros = (unpack_codes(words, bits, outputs) + 1) % 8
        else:
            # GPTQModel subtracts the ones from a whole word, so a zero point of 0 borrows from its
            # neighbour. Adding them to the word returns what was borrowed.
            ones = (2**32 - 1) // (2**bits - 1)
            zeros = unpack_codes((words.long() + ones).to(torch.int32), bits, outputs)

        lowest, highest = map(int, zeros.aminmax())
        middle = 2 ** (bits - 1)
        if self._options.is_symmetric and lowest == highest != middle:
            problem = f"has the zero point {lowest}, but sym implies {middle}"
            raise self._tensor_fault(name, f"{problem}; check checkpoint_format in the config")
        return zeros.T
