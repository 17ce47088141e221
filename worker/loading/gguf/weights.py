"""Reads a model's tensors from GGUF files."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from nanoserve.common.config.files import file_state
from nanoserve.common.errors import NanoserveError, first_line, quote
from nanoserve.kernels.quantized import QuantizedWeight, Weight
from nanoserve.worker.loading.gguf.block_types import BLOCK_TYPES, Array
from nanoserve.worker.loading.gguf.decoding import FLOAT_DTYPES, to_floats, to_quantized
from nanoserve.worker.loading.gguf.header import GgufHeader, StoredTensor
from nanoserve.worker.loading.gguf.rope import ROPE_TENSORS
from nanoserve.worker.loading.gguf.tensor_names import (
    TensorLocation,
    TensorLocator,
    layer_of,
    name_of_expert,
    split_name,
)
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.file_digests import digest_files
from nanoserve.worker.loading.weights import Weights

# Scales for activations and the KV cache, which we compute at run time.
_RUN_TIME_SCALES = ".input_scale", ".k_scale", ".v_scale"
_WIDENED_BITS = 5  # for a weight whose code is widened to 4 bits, with its share of the factors

log = logging.getLogger(__name__)


class GgufWeights(Weights):
    """Reads only the rows that a rank needs. Nothing is mapped, so no file stays resident."""

    def __init__(self, files: ModelFiles, header: GgufHeader, names: TensorLocator) -> None:
        self._files = files
        self._tensors = {
            name: tensor for name, tensor in header.tensors.items() if names.is_needed(name)
        }
        self._file_states = header.file_states
        self._names = names
        self._names_read = set(ROPE_TENSORS)  # The config has their values.
        self._expected_dtype = torch.float32
        types = {tensor.type for tensor in self._tensors.values()}
        self.is_quantized = not types <= FLOAT_DTYPES.keys()
        if widened := sorted(filter(None, map(_describe_widening, types))):
            message = "model %s takes more memory than its file, because of widened types: %s"
            log.warning(message, quote(files.name), ", ".join(widened))

    def __contains__(self, name: str) -> bool:
        return self._names.has(name)

    def stored_dtype(self) -> torch.dtype:
        """A quantized file does not say what its model's type was. Most were bfloat16."""
        if self.is_quantized:
            return torch.bfloat16
        return FLOAT_DTYPES[self._tensors["token_embd.weight"].type]

    def estimate_bytes(self) -> int:
        return sum(map(self._loaded_bytes, self._tensors.values()))

    def expect_dtype(self, dtype: torch.dtype) -> None:
        self._expected_dtype = dtype

    def read(self, name: str, shape: tuple[int, ...], part: range, dim: int = 0) -> Tensor:
        if halves := split_name(name):
            return self._read_fused_biases(halves, shape).narrow(dim, part.start, len(part))
        tensor, location = self._find(name, shape)
        rows = location.stored_rows(part if dim == 0 else range(shape[0]))
        if len(shape) == 1:
            data = self._read_rows(tensor, np.arange(1))
            values = to_floats(data, tensor.type, torch.float32)[0, torch.from_numpy(rows)]
        else:
            values = to_floats(self._read_rows(tensor, rows), tensor.type, self._expected_dtype)
            if location.move_columns:
                values = values[:, torch.from_numpy(location.stored_columns(range(shape[-1])))]
            values = values.view(len(rows), *shape[1:])
        if dim != 0:
            values = values.narrow(dim, part.start, len(part))
        if location.restore:
            with np.errstate(all="ignore"):  # A value that is not finite is reported below.
                values = torch.from_numpy(location.restore(values.float().numpy()))
        self._check_values(tensor, values)
        return values

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        if halves := split_name(name):
            return self._read_half(halves, shape, rows, columns)
        tensor, location = self._find(name, shape)
        if tensor.type not in BLOCK_TYPES:
            return super().read_matrix(name, shape, rows, columns)
        data = self._read_rows(tensor, location.stored_rows(rows))
        if location.move_columns:
            # A block's weights share their scales, so the columns stay where the file has them.
            order = torch.from_numpy(location.stored_columns(range(shape[1]))).argsort()
            weight = replace(self._unpack(tensor, location, data), input_order=order.int())
            return weight.select_inputs(columns)
        # Only the blocks that hold some of the columns are unpacked.
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
        first_block = columns.start // block_size
        end_block = -(-columns.stop // block_size)
        data = data[:, first_block * block_bytes : end_block * block_bytes]
        weight = self._unpack(tensor, location, data)
        if len(columns) == weight.columns:
            return weight
        first_column = columns.start - first_block * block_size
        return weight.select_inputs(range(first_column, first_column + len(columns)))

    def read_stacked_matrix(
        self,
        name: str,
        shape: tuple[int, int, int],
        index: int,
        rows: range,
        columns: range,
        transposed: bool = False,
    ) -> Weight:
        """A file's stacks are never transposed."""
        return self.read_matrix(name_of_expert(name, index), shape[1:], rows, columns)

    def check_all_used(self, layers_elsewhere: Collection[int], ignored: Collection[str]) -> None:
        """`ignored` is about transformers' names for tensors that the converter drops."""
        unused = []
        for name in sorted(self._tensors.keys() - self._names_read):
            is_elsewhere = layer_of(name) in layers_elsewhere
            if not is_elsewhere and not name.endswith(_RUN_TIME_SCALES):
                unused.append(name)
        if unused:
            others = f", nor {len(unused) - 1:,} more" if len(unused) > 1 else ""
            problem = f"is not used by the model that the metadata describes{others}"
            advice = "no built-in family can run this model"
            raise self._tensor_fault(self._tensors[unused[0]], f"{problem}; {advice}")

    def digest(self) -> str:
        states = self._file_states
        try:
            digest = digest_files(list(states))
            changed = [path for path, state in states.items() if file_state(path) != state]
        except OSError as error:
            raise self._files.fault(f"cannot read its weights: {first_line(error)}") from error
        if changed:
            raise self._changed_fault(changed[0])
        return digest

    def _loaded_bytes(self, tensor: StoredTensor) -> int:
        num_weights = math.prod(tensor.shape)
        if tensor.type not in BLOCK_TYPES:
            return num_weights * self._expected_dtype.itemsize
        if BLOCK_TYPES[tensor.type].is_widened:
            return num_weights * _WIDENED_BITS // 8
        return tensor.nbytes

    def _read_half(
        self, halves: tuple[str, str], shape: tuple[int, int], rows: range, columns: range
    ) -> Weight:
        """Reads rows of a fused matrix, which must be all the gate's or all the up projection's."""
        gate_rows, up_rows = self._names.gate_and_up_outputs(shape[0])
        name, own_rows = (halves[0], gate_rows) if rows[0] in gate_rows else (halves[1], up_rows)
        first_row = own_rows.index(rows[0])
        part = range(first_row, first_row + len(rows))
        assert own_rows[part.start : part.stop] == rows, "a shard lies within one half"
        return self.read_matrix(name, (len(own_rows), shape[1]), part, columns)

    def _read_fused_biases(self, halves: tuple[str, str], shape: tuple[int, ...]) -> Tensor:
        """Joins the biases of the experts' gate and up projections, as [experts, outputs]."""
        num_experts, outputs = shape
        biases = torch.empty(shape)
        for name, places in zip(halves, self._names.gate_and_up_outputs(outputs), strict=True):
            half = self.read(name, (num_experts, len(places)), range(num_experts))
            biases[:, places.start : places.stop : places.step] = half
        return biases

    def _unpack(
        self, tensor: StoredTensor, location: TensorLocation, data: Array
    ) -> QuantizedWeight:
        weight = to_quantized(data, tensor.type)
        if tensor.type == gguf.GGMLQuantizationType.NVFP4:
            weight = self._with_tensor_scale(weight, tensor, location)
        self._check_factors(tensor, weight)
        return weight

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[StoredTensor, TensorLocation]:
        location = self._names.locate(name)
        if location.name not in self._tensors:
            raise self._files.fault(f"tensor {location.name} is missing; convert the model again")
        tensor = self._tensors[location.name]
        expected = (location.stacked_shape or shape[:1]) + shape[1:]
        # llama.cpp's tools drop sizes of 1, as in a shared expert's gate or in a convolution.
        is_squeezed = _without_ones(tensor.shape) == _without_ones(expected)
        if is_squeezed and tensor.shape[-1] == expected[-1]:
            tensor = replace(tensor, shape=expected)
        if tensor.shape != expected:
            problem = f"is {list(tensor.shape)}; the metadata implies {list(expected)}"
            raise self._tensor_fault(tensor, f"{problem}; download or convert the model again")
        self._names_read.add(tensor.name)
        return tensor, location

    def _read_rows(self, tensor: StoredTensor, rows: Array) -> Array:
        """Returns uint8 [rows, bytes in a row]. The rows must lie close together."""
        span = np.arange(rows.min(), rows.max() + 1)
        data = np.empty((len(span), tensor.row_bytes), np.uint8)
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + int(span[0]) * tensor.row_bytes)
                bytes_read = file.readinto(data.data)
        except OSError as error:
            raise self._tensor_fault(tensor, f"cannot be read: {first_line(error)}") from error
        if bytes_read < data.nbytes:
            raise self._changed_fault(tensor.path)
        return data if np.array_equal(rows, span) else data[rows - span[0]]

    def _with_tensor_scale(
        self, weight: QuantizedWeight, tensor: StoredTensor, location: TensorLocation
    ) -> QuantizedWeight:
        """NVFP4's second level of scales is a tensor of its own, with a number for each expert."""
        stored = self._tensors.get(tensor.name.removesuffix("weight") + "scale")
        if stored is None:
            return weight
        num_experts = tensor.shape[0] if len(tensor.shape) == 3 else 1
        if stored.shape != (num_experts,):
            raise self._tensor_fault(stored, f"is {list(stored.shape)}, and not [{num_experts}]")
        self._names_read.add(stored.name)
        scales = to_floats(self._read_rows(stored, np.arange(1)), stored.type, torch.float32)
        expert = location.first_row // tensor.shape[-2]
        per_output, per_group = weight.scales
        per_output = replace(per_output, values=per_output.values * scales[0, expert])
        return replace(weight, scales=(per_output, per_group))

    def _check_factors(self, tensor: StoredTensor, weight: QuantizedWeight) -> None:
        for factor in weight.scales + weight.offsets:
            if factor.values.is_floating_point():
                extremes = torch.stack(factor.values.float().aminmax())
                if not extremes.isfinite().all():
                    problem = "has a scale that is not finite; download the file again"
                    raise self._tensor_fault(tensor, problem)

    def _check_values(self, tensor: StoredTensor, values: Tensor) -> None:
        extremes = torch.stack(values.aminmax())  # a NaN anywhere makes both NaN
        if not extremes.isfinite().all():
            problem = "holds a value that is not finite; download the file again"
            raise self._tensor_fault(tensor, problem)
        # Vectors stay in float32, so only matrices can overflow.
        if values.ndim == 2 and not extremes.to(self._expected_dtype).isfinite().all():
            dtype = str(self._expected_dtype).removeprefix("torch.")
            raise self._tensor_fault(tensor, f"holds a value too large for {dtype}; change dtype")

    def _tensor_fault(self, tensor: StoredTensor, problem: str) -> NanoserveError:
        return self._files.fault(f"{quote(tensor.path.name)}: {quote(tensor.name)} {problem}")

    def _changed_fault(self, path: Path) -> NanoserveError:
        problem = f"{quote(path.name)} changed while it was being loaded"
        return self._files.fault(f"{problem}; start again once it is whole")


def _describe_widening(tensor_type: gguf.GGMLQuantizationType) -> str | None:
    """Returns None for a type that keeps about its size in memory."""
    if tensor_type in FLOAT_DTYPES:
        return None
    if tensor_type not in BLOCK_TYPES:
        return f"{tensor_type.name} to floats"
    block_type = BLOCK_TYPES[tensor_type]
    return f"{tensor_type.name} to {block_type.bits} bits" if block_type.is_widened else None


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
