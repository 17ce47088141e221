"""LoRA: adds to each row the product of its own adapter's two factors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.interface import LOW_RANK_PADDING, LowRank

_COLUMNS = 256


@triton.jit
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    inner: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of ranks)."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * RANKS
    slot = tl.load(slots + token).to(tl.int64)
    if first >= tl.load(ranks + slot, slot >= 0, other=0):
        return
    r = first + tl.arange(0, RANKS)
    sums = tl.zeros([RANKS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        i = start + tl.arange(0, COLUMNS)[None, :]
        weights = tl.load(down + (slot * MAX_RANK + r[:, None]) * STRIDE + i, i < INPUTS, other=0.0)
        terms = tl.load(x + token * INPUTS + i, i < INPUTS, other=0.0)
        sums += weights.to(tl.float32) * terms.to(tl.float32)
    tl.store(inner + token * MAX_RANK + r, tl.sum(sums, axis=1))


@triton.jit
def _expand(
    inner: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of outputs)."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    rank = tl.load(ranks + slot, slot >= 0, other=0)
    if rank == 0:
        return
    i = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target = out + token * OUT_WIDTH + FIRST + i
    total = tl.load(target, i < OUTPUTS, other=0.0).to(tl.float32)
    for first in range(0, rank, RANKS):
        r = first + tl.arange(0, RANKS)[:, None]
        at = (slot * MAX_RANK + r) * STRIDE + i[None, :]
        weights = tl.load(up + at, (i < OUTPUTS)[None, :], other=0.0).to(tl.float32)
        total += tl.sum(weights * tl.load(inner + token * MAX_RANK + r), axis=0)
    tl.store(target, total.to(out.dtype.element_ty), i < OUTPUTS)


def add_low_rank(x: Tensor, weight: LowRank, slots: Tensor, out: Tensor, first: int) -> None:
    max_rank = weight.down.shape[1]
    inner = x.new_empty(len(x), max_rank, dtype=torch.float32)
    blocks = max_rank, LOW_RANK_PADDING, _COLUMNS
    _shrink[len(x), max_rank // LOW_RANK_PADDING](
        x, weight.down, weight.ranks, slots, inner, x.shape[1], weight.down.shape[2], *blocks
    )
    widths = first, out.shape[1], weight.outputs, weight.up.shape[2]
    _expand[len(x), triton.cdiv(weight.outputs, _COLUMNS)](
        inner, weight.up, weight.ranks, slots, out, *widths, *blocks
    )
