"""Reads compressed-tensors checkpoints: integers of 2 to 8 bits, FP8, MXFP8, MXFP4 and NVFP4."""

import math
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from nanoserve.kernels.quantized import Factor, QuantizedWeight
from nanoserve.worker.loading.compressed_config import CompressedScheme
from nanoserve.worker.loading.config_fields import Block
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers import packed_codes
from nanoserve.worker.loading.readers.quantized_safetensors import (
    E8M0_TYPES,
    FP8_TYPE,
    QuantizedSafetensors,
)

_Schemes = Sequence[CompressedScheme]


class CompressedWeights(QuantizedSafetensors):
    """Where the config has several schemes, a matrix's types and shapes show which is its own."""

    _CODES = "", "_packed"

    def __init__(self, files: ModelFiles, paths: Sequence[Path], schemes: _Schemes) -> None:
        super().__init__(files, paths)
        self._schemes = schemes

    def _unpacked_shape(self, name: str, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        outputs, columns = codes_shape
        stored_type = self._types[self._codes_name(name)]
        if stored_type != "I32":
            return outputs, 2 * columns if stored_type == "U8" else columns
        # The words do not show the width of the codes, nor whether the last one is full.
        shape_name = f"{name}_shape"
        stored_shape = self.shapes.get(shape_name, (2,))
        everything = range(math.prod(stored_shape))
        sizes = self.read(shape_name, stored_shape, everything, types=["I32", "I64"])
        return outputs, int(sizes.flatten()[-1])

    def _read_rows(self, name: str, shape: tuple[int, int], rows: range) -> QuantizedWeight:
        if f"{name}_scale" not in self.shapes:
            raise self._files.fault(f"tensor {name}_scale is missing")
        schemes = self._find_schemes(name, shape)
        if schemes[0].name.startswith("int"):
            weight = self._read_integers(name, shape, rows, schemes)
        else:
            weight = self._read_floats(name, shape, rows, schemes)

        order_name = f"{name}_g_idx"
        if order_name in self.shapes or all(scheme.has_act_order for scheme in schemes):
            groups = self.read(order_name, shape[1:], range(shape[1]), types=["I32", "I64"])
            if (groups != -1).any():  # The library fills the tensor with -1 until it has an order.
                return self._sort_by_group(weight, order_name, groups)
        return weight

    def _find_schemes(self, name: str, shape: tuple[int, int]) -> _Schemes:
        """The schemes that may have stored this matrix. They agree on how to read its codes."""
        codes_name = self._codes_name(name)
        stored_type = self._types[codes_name]
        has_mx_scales = self._types[f"{name}_scale"] in E8M0_TYPES
        schemes = [
            scheme
            for scheme in self._schemes
            if _codes_type(scheme) == stored_type and scheme.name.startswith("mx") == has_mx_scales
        ]
        if stored_type == "I32":
            words = self.shapes[codes_name][1:]
            schemes = [s for s in schemes if (packed_codes.count_words(shape[1], s.bits),) == words]
        is_ambiguous = stored_type == "I32" and len({scheme.bits for scheme in schemes}) > 1
        if not schemes or is_ambiguous:
            stored = f"{stored_type} {list(self.shapes[codes_name])}"
            problem = f"is {stored}, which no scheme in config.json implies for {list(shape)}"
            raise self._tensor_fault(codes_name, problem)
        return schemes

    def _read_integers(
        self, name: str, shape: tuple[int, int], rows: range, schemes: _Schemes
    ) -> QuantizedWeight:
        """Codes and zero points are signed, but packing adds half their range to them."""
        bits = max(scheme.bits for scheme in schemes)
        is_packed = schemes[0].is_packed
        if is_packed:
            packed_shape = shape[0], packed_codes.count_words(shape[1], bits)
            words = self.read(f"{name}_packed", packed_shape, rows, types=["I32"])
            codes = packed_codes.unpack_codes(words, bits, shape[1])
        else:
            codes = self.read(name, shape, rows, types=["I8"])
            self._check_range(name, codes, bits)
        scale = self._read_factor(f"{name}_scale", shape, rows, _blocks(schemes))

        expected = {scheme.has_zero_points for scheme in schemes}
        is_stored = f"{name}_zero_point" in self.shapes
        if expected == {True} or (True in expected and is_stored):
            zeros = self._read_zero_points(name, shape, rows, bits, _blocks(schemes))
            unsigned = codes if is_packed else packed_codes.to_unsigned(codes, bits)
            return packed_codes.asymmetric_weight(unsigned, bits, scale, zeros)
        signed = packed_codes.to_signed(codes, bits) if is_packed else codes
        return packed_codes.symmetric_weight(signed, bits, scale)

    def _read_zero_points(
        self, name: str, shape: tuple[int, int], rows: range, bits: int, blocks: list[Block]
    ) -> Tensor:
        """Returns them unsigned, as [rows, groups]."""
        zeros_name = f"{name}_zero_point"
        scales_shape = self.shapes[f"{name}_scale"]
        if self._types.get(zeros_name) == "I32":  # These are packed along the outputs.
            packed_shape = packed_codes.count_words(shape[0], bits), *scales_shape[1:]
            words = self.read(zeros_name, packed_shape, range(packed_shape[0]), types=["I32"])
            zeros = packed_codes.unpack_codes(words.reshape(len(words), -1).T, bits, shape[0])
            return zeros.T[rows.start : rows.stop].contiguous()
        if self.shapes.get(zeros_name, scales_shape) != scales_shape:
            raise self._tensor_fault(zeros_name, "does not have the shape of its scales")
        zeros = self._read_factor(zeros_name, shape, rows, blocks, types=["I8"]).values
        self._check_range(zeros_name, zeros, bits)
        return packed_codes.to_unsigned(zeros, bits)

    def _read_floats(
        self, name: str, shape: tuple[int, int], rows: range, schemes: _Schemes
    ) -> QuantizedWeight:
        kind = schemes[0].name
        scale_name = f"{name}_scale"
        if kind.startswith("mx"):
            scale = self._read_powers_of_two(scale_name, shape, rows, _blocks(schemes))
        elif kind == "nvfp4":
            scale = self._read_factor(scale_name, shape, rows, _blocks(schemes), [FP8_TYPE])
        else:
            scale = self._read_factor(scale_name, shape, rows, _blocks(schemes))
        if kind.endswith("fp8"):
            return QuantizedWeight(self.read(name, shape, rows, types=[FP8_TYPE]), 8, (scale,))

        packed = self._read_fp4_codes(f"{name}_packed", shape, rows)
        if kind == "mxfp4":
            return packed_codes.fp4_weight(packed, scale)
        # The library divides by this scale.
        divisor = self._read_factor(f"{name}_global_scale", shape, rows)
        global_scale = Factor(1 / divisor.values.float(), divisor.group_size)
        self._check_values(f"{name}_global_scale", global_scale.values.flatten())
        return packed_codes.fp4_weight(packed, global_scale, scale)

    def _check_range(self, name: str, codes: Tensor, bits: int) -> None:
        if bits < 8 and codes.numel():
            lowest, highest = codes.aminmax()
            if lowest < -(2 ** (bits - 1)) or highest >= 2 ** (bits - 1):
                raise self._tensor_fault(name, f"holds a value that does not fit in {bits} bits")


def _codes_type(scheme: CompressedScheme) -> str:
    """safetensors' name for the type of the tensor that holds the codes."""
    if scheme.name.startswith("int"):
        return "I32" if scheme.is_packed else "I8"
    return "U8" if scheme.is_packed else FP8_TYPE


def _blocks(schemes: _Schemes) -> list[Block]:
    return [scheme.block for scheme in schemes if scheme.block]
