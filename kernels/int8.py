"""Symmetric 8-bit quantization of activations and the KV cache: x = scale * value."""

import math

import torch
from torch import Tensor

# Before a product in integers, each row of activations is quantized in groups of this size.
ACTIVATION_GROUP_SIZE = 32
# In a KV cache of one of these types, each key and each value has a float32 scale.
QUANTIZED_CACHE_DTYPES = torch.int8, torch.float8_e4m3fn
_SCALE_BYTES = 4


def quantize_int8(x: Tensor, scale_dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Quantizes each vector of `x` [..., size] to int8 values [..., size] and a scale [..., 1].

    The scales are float32, and exact in `scale_dtype`. A vector that is not finite gets NaN.
    """
    absmax = x.abs().amax(-1, keepdim=True).float()
    scales = (absmax / 127).to(scale_dtype).float()
    values = (x / scales).nan_to_num_(0).round_().clamp_(-127, 127)
    # Infinity times zero is NaN, so this sum changes only the scales that are infinite.
    return values.to(torch.int8), scales + scales * 0


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Does what `quantize_int8` does, with values in float8_e4m3fn."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = x.abs().amax(-1, keepdim=True).float() / largest
    values = (x / scales).nan_to_num_(0).clamp_(-largest, largest)
    return values.to(torch.float8_e4m3fn), scales + scales * 0


def cached_head_bytes(head_size: int, dtype: torch.dtype) -> int:
    """The bytes of one key or one value in the KV cache. In 8 bits they include its scale."""
    scale_bytes = _SCALE_BYTES if dtype in QUANTIZED_CACHE_DTYPES else 0
    return head_size * dtype.itemsize + scale_bytes


def split_cache_blocks(cache: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """Views a KV cache as [blocks, *shape], where `shape` ends in the head size.

    In 8 bits, each block's float32 scales follow its values. They are [blocks, *shape[:-1], 1].
    """
    values_end = math.prod(shape)
    values = cache[:, :values_end].unflatten(1, shape)
    if cache.dtype not in QUANTIZED_CACHE_DTYPES:
        return values, None
    return values, cache[:, values_end:].view(torch.float32).unflatten(1, (*shape[:-1], 1))
