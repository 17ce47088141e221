"""Turns rows of a GGUF tensor, given as their bytes, into a tensor or a QuantizedWeight."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from nanoserve.kernels.quantized import Factor, QuantizedWeight
from nanoserve.worker.distributed.shards import split
from nanoserve.worker.loading.gguf.block_types import BLOCK_TYPES, Array

FLOAT_DTYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
# The temporary arrays for this many weights stay in the processor's cache.
_WEIGHTS_PER_CHUNK = 2**20
_MAX_THREADS = 4  # NumPy releases the GIL only inside each operation, so more would wait for it.


def to_quantized(data: Array, tensor_type: GGMLQuantizationType) -> QuantizedWeight:
    """`data` is uint8 [rows, bytes], and its type is one of BLOCK_TYPES."""
    block_type = BLOCK_TYPES[tensor_type]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    blocks = data.reshape(-1, block_bytes)
    example = block_type.unpack(blocks[:1])

    def allocate(field: Array) -> Array:
        return np.empty((len(blocks), field.shape[1]), field.dtype)

    codes = allocate(example.codes)
    scales = [allocate(field) for field in example.scales]
    offsets = [allocate(field) for field in example.offsets]

    def unpack(chunk: slice) -> None:
        fields = block_type.unpack(blocks[chunk])
        codes[chunk] = fields.codes
        for whole, part in zip(scales + offsets, fields.scales + fields.offsets, strict=True):
            whole[chunk] = part

    _run_on_threads(unpack, _chunks(len(blocks), block_size))

    def to_factor(field: Array) -> Factor:
        values = torch.from_numpy(field.reshape(len(data), -1))
        true_dtypes = {torch.uint16: torch.bfloat16, torch.uint8: torch.float8_e4m3fn}
        values = values.view(true_dtypes.get(values.dtype, values.dtype))
        return Factor(values, block_size // field.shape[1])

    matrix = torch.from_numpy(codes.reshape(len(data), -1))
    scale_factors = [to_factor(field) for field in scales]
    if block_type.constant_scale:
        constants = torch.full((len(data), 1), block_type.constant_scale)
        scale_factors.insert(0, Factor.per_output(constants, matrix.shape[1]))
    offset_factors = tuple(to_factor(field) for field in offsets)
    return QuantizedWeight(
        matrix, block_type.bits, tuple(scale_factors), offset_factors, block_type.table
    )


def to_floats(data: Array, tensor_type: GGMLQuantizationType, widened: torch.dtype) -> Tensor:
    """`data` is uint8 [rows, bytes]. A float type stays as it is, and others become `widened`."""
    if tensor_type in FLOAT_DTYPES:
        return torch.from_numpy(np.ascontiguousarray(data)).view(FLOAT_DTYPES[tensor_type])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    blocks = data.reshape(-1, block_bytes)
    values = torch.empty(len(blocks), block_size, dtype=widened)
    for chunk in _chunks(len(blocks), block_size):
        with np.errstate(all="ignore"):  # The caller reports values that are not finite.
            values[chunk] = torch.from_numpy(gguf.dequantize(blocks[chunk], tensor_type))
    return values.view(len(data), -1)


def _chunks(num_blocks: int, block_size: int) -> list[slice]:
    step = _WEIGHTS_PER_CHUNK // block_size
    return [slice(start, start + step) for start in range(0, num_blocks, step)]


def _run_on_threads(work: Callable[[slice], None], chunks: Sequence[slice]) -> None:
    """Each thread takes neighbouring chunks, so that no two wait for the same new page."""
    num_threads = min(torch.get_num_threads(), _MAX_THREADS, len(chunks))

    def run_share(index: int) -> None:
        for chunk_index in split(len(chunks), num_threads, index):
            work(chunks[chunk_index])

    with ThreadPoolExecutor(num_threads) as threads:
        others = threads.map(run_share, range(1, num_threads))
        run_share(0)
        list(others)  # This raises their errors.
