"""Sampling by the book, with a sort."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.kernels.interface import SamplingMetadata


def sample_row(logits: Tensor, draws: SamplingMetadata, row: int) -> int:
    logits = logits[: int(draws.vocab_size[row])].double()
    if not logits.max().isfinite():  # the maximum of a row with a NaN is NaN
        return -1
    if draws.temperature[row] == 0:
        return int(logits.argmax())

    weights = ((logits - logits.max()) / draws.temperature[row]).exp()
    if 0 < (top_k := int(draws.top_k[row])) < len(logits):
        weights[logits < logits.topk(top_k).values[-1]] = 0
    if draws.top_p[row] < 1:
        ranked = weights.sort(descending=True).values
        last_kept = (ranked.cumsum(0) < draws.top_p[row] * ranked.sum()).sum()
        weights[weights < ranked[last_kept]] = 0
    weights[weights < draws.min_p[row]] = 0
    return int((weights / _exponential_noise(int(draws.rng_keys[row]), len(weights))).argmax())


def _exponential_noise(key: int, size: int) -> Tensor:
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32 & 0xFFFFFFFF)
    bits = _scramble(_scramble(np.arange(size, dtype=np.uint32) + low) ^ high)
    return torch.from_numpy(-np.log(((bits >> 9) + 0.5) * 2.0**-23))


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finalizer."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = (x ^ x >> np.uint32(shift)) * np.uint32(factor)
    return x
