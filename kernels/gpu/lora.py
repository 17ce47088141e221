"""Multi-adapter LoRA: out += x @ down.T @ up, where each token uses its own adapter.

`_shrink` computes x @ down.T, and `_expand` multiplies that by `up`. A program takes a tile of
consecutive tokens, and does one matrix product for each adapter among them.

A prefill tile has one or two adapters. A decode batch has few tiles with many adapters each, so
there several programs share a tile, in two ways. The adapters are divided into groups by their slot
modulo the number of groups, and `_shrink` also divides the inputs into splits (split-K).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.matrices import LORA_RANK_PADDING, LoraWeights

_BLOCK_TOKENS = tl.constexpr(32)
_BLOCK_FEATURES = tl.constexpr(128)  # These are inputs in `_shrink`, and outputs in `_expand`.
_BLOCK_LORA_RANKS = tl.constexpr(LORA_RANK_PADDING)
_NO_SLOT = tl.constexpr(2**31 - 1)
_MAX_ADAPTER_GROUPS = 8
_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 512


@triton.jit
def _load_tile(slots: tl.tensor, num_tokens: int) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's token indices and their adapter slots, both [_BLOCK_TOKENS, 1].

    A token gets slot -1 if its adapter is in another program's group.
    """
    tokens = (tl.program_id(0) * _BLOCK_TOKENS + tl.arange(0, _BLOCK_TOKENS))[:, None]
    tile_slots = tl.load(slots + tokens, tokens < num_tokens, other=-1)
    wide_tokens = tokens.to(tl.int64)
    is_in_group = tile_slots % tl.num_programs(1) == tl.program_id(1)
    return wide_tokens, tl.where(is_in_group, tile_slots, -1)


@triton.jit
def _next_slot(tile_slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    """Returns the lowest of `tile_slots` above `after`, or _NO_SLOT if there is none."""
    return tl.min(tl.where(tile_slots > after, tile_slots, _NO_SLOT))


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _shrink(
    x: tl.tensor,  # [num_tokens, num_inputs]
    down: tl.tensor,  # [slots, max_lora_rank, down_stride]
    lora_ranks: tl.tensor,  # [slots]
    slots: tl.tensor,  # [num_tokens]
    shrunk: tl.tensor,  # float32 [num_tokens, num_splits, max_lora_rank]
    num_tokens: int,
    num_splits: int,
    num_inputs: int,
    down_stride: int,
    max_lora_rank: int,
) -> None:
    """Writes one split's share of x @ down.T to `shrunk`.

    The grid is (tiles, adapter groups, blocks of LoRA ranks * splits).
    """
    split = tl.program_id(2) % num_splits
    first_lora_rank = tl.program_id(2) // num_splits * _BLOCK_LORA_RANKS
    lora_dims = (first_lora_rank + tl.arange(0, _BLOCK_LORA_RANKS))[None, :]
    inputs_per_split = tl.cdiv(num_inputs, num_splits * _BLOCK_FEATURES) * _BLOCK_FEATURES
    first_input = split * inputs_per_split
    end_input = tl.minimum(first_input + inputs_per_split, num_inputs)

    tokens, tile_slots = _load_tile(slots, num_tokens)
    slot = _next_slot(tile_slots, -1)
    while slot != _NO_SLOT:
        if first_lora_rank < tl.load(lora_ranks + slot):
            uses_slot = tile_slots == slot
            down_rows = down + (slot.to(tl.int64) * max_lora_rank + lora_dims) * down_stride
            sums = tl.zeros([_BLOCK_TOKENS, _BLOCK_LORA_RANKS], tl.float32)
            for start in range(first_input, end_input, _BLOCK_FEATURES):
                inputs = start + tl.arange(0, _BLOCK_FEATURES)
                is_input = inputs < num_inputs
                x_offsets = tokens * num_inputs + inputs[None, :]
                x_tile = tl.load(x + x_offsets, uses_slot & is_input[None, :], other=0.0)
                weights = tl.load(down_rows + inputs[:, None], is_input[:, None], other=0.0)
                sums = tl.dot(x_tile, weights, sums, input_precision="ieee")
            targets = shrunk + (tokens * num_splits + split) * max_lora_rank + lora_dims
            tl.store(targets, sums, uses_slot)
        slot = _next_slot(tile_slots, slot)


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _expand(
    shrunk: tl.tensor,  # float32 [num_tokens, num_splits, max_lora_rank]
    up: tl.tensor,  # [slots, max_lora_rank, up_stride]
    lora_ranks: tl.tensor,  # [slots]
    slots: tl.tensor,  # [num_tokens]
    out: tl.tensor,  # [num_tokens, out_width]
    num_tokens: int,
    num_splits: int,
    first_column: int,
    out_width: int,
    num_outputs: int,
    up_stride: int,
    max_lora_rank: int,
) -> None:
    """Sums `shrunk` over its splits, multiplies it by `up`, and adds the product to `out`.

    The grid is (tiles, adapter groups, blocks of outputs).
    """
    outputs = (tl.program_id(2) * _BLOCK_FEATURES + tl.arange(0, _BLOCK_FEATURES))[None, :]
    is_output = outputs < num_outputs
    tokens, tile_slots = _load_tile(slots, num_tokens)
    slot = _next_slot(tile_slots, -1)
    while slot != _NO_SLOT:
        lora_rank = tl.load(lora_ranks + slot)
        if lora_rank > 0:
            uses_slot = tile_slots == slot
            sums = tl.zeros([_BLOCK_TOKENS, _BLOCK_FEATURES], tl.float32)
            for first_lora_rank in range(0, lora_rank, _BLOCK_LORA_RANKS):
                lora_dims = first_lora_rank + tl.arange(0, _BLOCK_LORA_RANKS)
                shrunk_tile = tl.zeros([_BLOCK_TOKENS, _BLOCK_LORA_RANKS], tl.float32)
                for split in range(num_splits):
                    offsets = (tokens * num_splits + split) * max_lora_rank + lora_dims[None, :]
                    shrunk_tile += tl.load(shrunk + offsets, uses_slot, other=0.0)
                up_rows = slot.to(tl.int64) * max_lora_rank + lora_dims[:, None]
                up_offsets = up_rows * up_stride + outputs
                weights = tl.load(up + up_offsets, is_output, other=0.0)
                downcast = shrunk_tile.to(weights.dtype)
                sums = tl.dot(downcast, weights, sums, input_precision="ieee")
                if weights.dtype != tl.float32:
                    # A second product adds back what the downcast lost. It costs no time, because
                    # the kernel is bound by memory.
                    sums = tl.dot((shrunk_tile - downcast).to(weights.dtype), weights, sums)
            targets = out + tokens * out_width + first_column + outputs
            sums += tl.load(targets, uses_slot & is_output, other=0.0)
            tl.store(targets, sums.to(out.dtype.element_ty), uses_slot & is_output)
        slot = _next_slot(tile_slots, slot)


def add_lora(
    chip: Chip, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first_column: int
) -> None:
    """Implements `Kernels.add_lora`. `x` must be contiguous, and have the weights' dtype."""
    num_tokens, num_inputs = x.shape
    num_slots, max_lora_rank, down_stride = weight.down.shape
    num_tiles = triton.cdiv(num_tokens, _BLOCK_TOKENS.value)
    programs_per_tile = triton.cdiv(chip.multiprocessors, num_tiles)
    num_adapter_groups = min(programs_per_tile, num_slots, _MAX_ADAPTER_GROUPS)
    num_splits = min(programs_per_tile, triton.cdiv(num_inputs, _MIN_SPLIT_INPUTS), _MAX_SPLITS)
    shrunk = x.new_empty(num_tokens, num_splits, max_lora_rank, dtype=torch.float32)
    _shrink[num_tiles, num_adapter_groups, max_lora_rank // LORA_RANK_PADDING * num_splits](
        x,
        weight.down,
        weight.lora_ranks,
        slots,
        shrunk,
        num_tokens,
        num_splits,
        num_inputs,
        down_stride,
        max_lora_rank,
        num_warps=chip.num_warps(128),
    )
    _expand[num_tiles, num_adapter_groups, triton.cdiv(weight.outputs, _BLOCK_FEATURES.value)](
        shrunk,
        weight.up,
        weight.lora_ranks,
        slots,
        out,
        num_tokens,
        num_splits,
        first_column,
        out.shape[1],
        weight.outputs,
        weight.up.shape[2],
        max_lora_rank,
        num_warps=chip.num_warps(128),
    )
