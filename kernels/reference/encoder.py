"""The reference back end's small operations for encoders and for pooling."""

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.interface import MIN_L2_NORM
from nanoserve.kernels.layer_types import LayerNormParams, PoolingMode


def add_embeddings(x: Tensor, table: Tensor, ids: Tensor) -> None:
    is_in_range = (ids >= 0) & (ids < len(table))
    x[is_in_range] += table[ids[is_in_range]]


def add_layer_norm(update: Tensor | None, residual: Tensor, norm: LayerNormParams) -> Tensor:
    total = residual if update is None else residual + update
    normed = functional.layer_norm(total, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
    return residual.copy_(normed)


def pool(hidden: Tensor, starts: Tensor, ends: Tensor, mode: PoolingMode) -> Tensor:
    out = torch.zeros(len(starts), hidden.shape[1])
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if start < end:
            out[row] = _pool_tokens(hidden[start:end].float(), mode)
    return out


def _pool_tokens(tokens: Tensor, mode: PoolingMode) -> Tensor:
    if mode == "mean":
        return tokens.mean(dim=0)
    if mode == "max":
        return tokens.amax(dim=0)
    return tokens[0] if mode == "first" else tokens[-1]


def l2_normalize(x: Tensor) -> Tensor:
    return functional.normalize(x.float(), dim=1, eps=MIN_L2_NORM)
