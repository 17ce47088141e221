"""Symmetric int8 quantization of weights, activations and the KV cache: x = scale * value."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Before a product with an int8 weight, each row of activations is quantized in groups of this size.
ACTIVATION_GROUP_SIZE = 32
_SCALE_BYTES = 4
# Weights are quantized in chunks, because a float32 copy of a whole embedding table would raise the
# peak memory.
_ROWS_PER_CHUNK = 2048


def quantize_int8(x: Tensor, scale_dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Quantizes each vector of `x` [..., size] to int8 values [..., size] and a scale [..., 1].

    The scales are float32, and exact in `scale_dtype`. A vector that is not finite gets NaN.
    """
    absmax = x.abs().amax(-1, keepdim=True).float()
    scales = (absmax / 127).to(scale_dtype).float()
    values = (x / scales).nan_to_num_(0).round_().clamp_(-127, 127)
    # Infinity times zero is NaN, so this sum changes only the scales that are infinite.
    return values.to(torch.int8), scales + scales * 0


def cached_head_bytes(head_size: int, dtype: torch.dtype) -> int:
    """The bytes of one key or one value in the KV cache. In int8 they include its scale."""
    scale_bytes = _SCALE_BYTES if dtype == torch.int8 else 0
    return head_size * dtype.itemsize + scale_bytes


def split_int8_cache(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views an int8 KV cache as its values [..., head size] and its float32 scales [..., 1].

    The shape of `cache`, [..., cached_head_bytes], only reserves the space. In memory all the
    values come first, and all the scales follow them.
    """
    *shape, head_bytes = cache.shape
    num_heads = cache.numel() // head_bytes
    values_end = num_heads * (head_bytes - _SCALE_BYTES)
    flat = cache.view(-1)
    values = flat[:values_end].view(*shape, -1)
    scales = flat[values_end:].view(torch.float32).view(*shape, 1)
    return values, scales


@dataclass(frozen=True)
class Int8Weight:
    """A quantized weight matrix, with a scale for each output and each group of inputs."""

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # The kernels need a multiple of ACTIVATION_GROUP_SIZE.

    @classmethod
    def per_channel(cls, values: Tensor, scales: Tensor) -> "Int8Weight":
        """Makes a weight with one scale for each output. `scales` is [outputs, 1]."""
        num_activation_groups = -(-values.shape[1] // ACTIVATION_GROUP_SIZE)
        return cls(values, scales, group_size=num_activation_groups * ACTIVATION_GROUP_SIZE)

    @classmethod
    def quantize(cls, weight: Tensor) -> "Int8Weight":
        """Quantizes `weight` by rounding to nearest, with one scale for each output.

        The scales are exact in the weight's dtype, because a checkpoint stores them in that dtype.
        """
        chunks = [quantize_int8(rows, weight.dtype) for rows in weight.split(_ROWS_PER_CHUNK)]
        values, scales = zip(*chunks, strict=True)
        return cls.per_channel(torch.cat(values), torch.cat(scales))


Weight = Tensor | Int8Weight


def dequantize(weight: Weight) -> Tensor:
    """Dequantizes an int8 weight to float32. A float weight is returned as it is."""
    if isinstance(weight, Tensor):
        return weight
    inputs = torch.arange(weight.values.shape[1], device=weight.values.device)
    return weight.values * weight.scales[:, inputs // weight.group_size]


def concat_int8(weights: Sequence[Weight]) -> Int8Weight | None:
    """Concatenates weights along their outputs.

    Returns None unless all of them are int8 and have one group size, which the kernels support.
    """
    quantized = [weight for weight in weights if isinstance(weight, Int8Weight)]
    if len(quantized) < len(weights):
        return None
    group_size = quantized[0].group_size
    if any(weight.group_size != group_size for weight in quantized):
        return None
    if group_size % ACTIVATION_GROUP_SIZE != 0:
        return None
    values = torch.cat([weight.values for weight in quantized])
    scales = torch.cat([weight.scales for weight in quantized])
    return Int8Weight(values, scales, group_size)
