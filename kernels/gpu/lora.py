"""LoRA: adds to each row the product of its own adapter's two factors, on the matrix units.

A program takes a tile of neighbouring tokens, and multiplies once for each adapter among them. A
prompt's tile has one or two. A decoding batch has few tiles with many adapters each, so there
several programs share a tile: each takes some of the inputs (split-K), and one group of the
adapters, which is those whose slot modulo the number of groups is its own number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.interface import LORA_RANK_PADDING, LoraWeights

_ROWS = tl.constexpr(32)
_COLUMNS = tl.constexpr(128)
_RANKS = tl.constexpr(LORA_RANK_PADDING)
_NO_SLOT = tl.constexpr(2**31 - 1)
_MAX_ADAPTER_GROUPS = 8
_MAX_SPLITS = 8
_SHORTEST_SPLIT = 512  # inputs


@triton.jit
def _load_tile(slots: tl.tensor, num_tokens: int) -> tuple[tl.tensor, tl.tensor]:
    """This program's tokens and their slots, both [rows, 1]. Other groups' tokens have -1."""
    tokens = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS))[:, None]
    own = tl.load(slots + tokens, tokens < num_tokens, other=-1)
    return tokens.to(tl.int64), tl.where(own % tl.num_programs(1) == tl.program_id(1), own, -1)


@triton.jit
def _next_slot(slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(slots > after, slots, _NO_SLOT))


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    inner: tl.tensor,
    num_tokens: int,
    num_splits: int,
    num_inputs: int,
    stride: int,
    max_rank: int,
) -> None:
    """Grid: (tiles, adapter groups, blocks of ranks * splits of the inputs)."""
    split = tl.program_id(2) % num_splits
    first_rank = tl.program_id(2) // num_splits * _RANKS
    r = (first_rank + tl.arange(0, _RANKS))[None, :]
    split_inputs = tl.cdiv(num_inputs, num_splits * _COLUMNS) * _COLUMNS
    begin = split * split_inputs
    end = tl.minimum(begin + split_inputs, num_inputs)

    tokens, own_slots = _load_tile(slots, num_tokens)
    slot = _next_slot(own_slots, -1)
    while slot != _NO_SLOT:
        if first_rank < tl.load(ranks + slot):
            is_own = own_slots == slot
            factor = down + (slot.to(tl.int64) * max_rank + r) * stride
            sums = tl.zeros([_ROWS, _RANKS], tl.float32)
            for first in range(begin, end, _COLUMNS):
                i = first + tl.arange(0, _COLUMNS)
                is_input = i < num_inputs
                at_x = tokens * num_inputs + i[None, :]
                terms = tl.load(x + at_x, is_own & is_input[None, :], other=0.0)
                weights = tl.load(factor + i[:, None], is_input[:, None], other=0.0)
                sums = tl.dot(terms, weights, sums, input_precision="ieee")
            tl.store(inner + (tokens * num_splits + split) * max_rank + r, sums, is_own)
        slot = _next_slot(own_slots, slot)


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _expand(
    inner: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    num_splits: int,
    first_column: int,
    out_width: int,
    num_outputs: int,
    stride: int,
    max_rank: int,
) -> None:
    """Grid: (tiles, adapter groups, blocks of outputs)."""
    i = (tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    is_output = i < num_outputs
    tokens, own_slots = _load_tile(slots, num_tokens)
    slot = _next_slot(own_slots, -1)
    while slot != _NO_SLOT:
        rank = tl.load(ranks + slot)
        if rank > 0:
            is_own = own_slots == slot
            sums = tl.zeros([_ROWS, _COLUMNS], tl.float32)
            for first_rank in range(0, rank, _RANKS):
                r = first_rank + tl.arange(0, _RANKS)
                terms = tl.zeros([_ROWS, _RANKS], tl.float32)
                for split in range(num_splits):
                    at_inner = (tokens * num_splits + split) * max_rank + r[None, :]
                    terms += tl.load(inner + at_inner, is_own, other=0.0)
                at_factor = (slot.to(tl.int64) * max_rank + r[:, None]) * stride + i
                weights = tl.load(up + at_factor, is_output, other=0.0)
                rounded = terms.to(weights.dtype)
                sums = tl.dot(rounded, weights, sums, input_precision="ieee")
                if weights.dtype != tl.float32:
                    # A second product, of what the rounding lost, is free: memory is the limit.
                    sums = tl.dot((terms - rounded).to(weights.dtype), weights, sums)
            target = out + tokens * out_width + first_column + i
            sums += tl.load(target, is_own & is_output, other=0.0)
            tl.store(target, sums.to(out.dtype.element_ty), is_own & is_output)
        slot = _next_slot(own_slots, slot)


def add_lora(
    chip: Chip, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first: int
) -> None:
    num_tokens, num_inputs = x.shape
    num_slots, max_rank, _ = weight.down.shape
    tiles = triton.cdiv(num_tokens, _ROWS.value)
    programs_per_tile = triton.cdiv(chip.multiprocessors, tiles)
    adapter_groups = min(programs_per_tile, num_slots, _MAX_ADAPTER_GROUPS)
    splits = min(programs_per_tile, triton.cdiv(num_inputs, _SHORTEST_SPLIT), _MAX_SPLITS)
    inner = x.new_empty(num_tokens, splits, max_rank, dtype=torch.float32)
    _shrink[tiles, adapter_groups, max_rank // LORA_RANK_PADDING * splits](
        x,
        weight.down,
        weight.lora_ranks,
        slots,
        inner,
        num_tokens,
        splits,
        num_inputs,
        weight.down.shape[2],
        max_rank,
        num_warps=chip.warps(128),
    )
    _expand[tiles, adapter_groups, triton.cdiv(weight.outputs, _COLUMNS.value)](
        inner,
        weight.up,
        weight.lora_ranks,
        slots,
        out,
        num_tokens,
        splits,
        first,
        out.shape[1],
        weight.outputs,
        weight.up.shape[2],
        max_rank,
        num_warps=chip.warps(128),
    )
