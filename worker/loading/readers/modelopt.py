"""Reads the FP8 and NVFP4 checkpoints of NVIDIA's Model Optimizer."""

from nanoserve.kernels.quantized import QuantizedWeight
from nanoserve.worker.loading.readers.fp8 import Fp8Weights
from nanoserve.worker.loading.readers.packed_codes import fp4_weight
from nanoserve.worker.loading.readers.quantized_safetensors import FP8_TYPE


class ModelOptWeights(Fp8Weights):
    """A matrix is NVFP4 if it is stored as bytes, and otherwise is stored as AutoFP8 does it."""

    def _unpacked_shape(self, name: str, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        outputs, columns = codes_shape
        return outputs, 2 * columns if self._types[name] == "U8" else columns

    def _read_rows(self, name: str, shape: tuple[int, int], rows: range) -> QuantizedWeight:
        if self._types[name] != "U8":
            return super()._read_rows(name, shape, rows)
        packed = self._read_fp4_codes(name, shape, rows)
        global_scale = self._read_factor(f"{name}_scale_2", shape, rows, types=["F32"])
        scale = self._read_factor(f"{name}_scale", shape, rows, self._blocks, [FP8_TYPE])
        return fp4_weight(packed, global_scale, scale)
