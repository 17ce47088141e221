"""The way to the experts and back: choosing them, sorting pairs by expert, and the weighted sum."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.layer_types import Routing, RoutingParams, SharedExpertOutput

_NO_ID = tl.constexpr(2**31 - 1)
_SORTED_PAIRS_PER_PASS = 2048
_SUMMED_COLUMNS_PER_PROGRAM = 1024


class SortedPairs(NamedTuple):
    """A step's pairs, grouped by expert. All tensors are int32."""

    expert_ids: Tensor  # [tokens, experts per token], as in `Routing`
    # [pairs]: the pairs' numbers, by expert and then by token. Those whose expert is out of range
    # are left out, so the end may be undefined.
    order: Tensor
    starts: Tensor  # [experts + 1]: where each expert's pairs begin in `order`.


@triton.jit
def _highest(values: tl.tensor, ids: tl.tensor, is_free: tl.tensor) -> tl.tensor:
    """Returns the lowest free id that has the highest value. As in torch, NaN is the highest."""
    values = tl.where(values == values, values, float("inf"))
    best = tl.max(tl.where(is_free, values, float("-inf")))
    return tl.min(tl.where(is_free & (values == best), ids, _NO_ID))


@triton.jit
def _keep_best_groups(
    merits: tl.tensor,  # [BLOCK_GROUPS, BLOCK_MEMBERS]. Padding is -inf.
    num_groups: int,
    groups_per_token: int,
) -> tl.tensor:
    """Sets the merits of all other groups to -inf."""
    groups = tl.arange(0, merits.shape[0])
    members = tl.arange(0, merits.shape[1])[None, :]
    merits = tl.where(merits == merits, merits, float("inf"))
    group_merits = tl.max(merits, axis=1)
    if merits.shape[1] > 1:
        best_members = tl.min(tl.where(merits == group_merits[:, None], members, _NO_ID), axis=1)
        others = tl.where(members == best_members[:, None], float("-inf"), merits)
        group_merits += tl.max(others, axis=1)

    is_left_out = groups < num_groups
    for _ in range(groups_per_token):
        is_left_out &= groups != _highest(group_merits, groups, is_left_out)
    return tl.where(is_left_out[:, None], float("-inf"), merits)


@triton.jit(do_not_specialize=["num_groups", "group_size", "groups_per_token", "per_token"])
def _route(
    logits: tl.tensor,  # [tokens, num_groups * group_size]
    selection_bias: tl.tensor | None,  # [num_groups * group_size]
    expert_scales: tl.tensor | None,  # [num_groups * group_size]
    weights: tl.tensor,  # [tokens, per_token]
    expert_ids: tl.tensor,  # [tokens, per_token]
    num_groups: int,
    group_size: int,
    groups_per_token: int,
    per_token: int,
    scale: float,
    IS_SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,  # Each of these three is its size, padded to a power of two.
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
) -> None:
    """Chooses one token's experts, the best one first. The grid is (tokens,)."""
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_MEMBERS)[None, :]
    ids = groups * group_size + members
    is_expert = (groups < num_groups) & (members < group_size)
    row = logits + token * num_groups * group_size
    scores = tl.load(row + ids, is_expert, other=float("-inf")).to(tl.float32)
    if IS_SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)

    merits = scores
    if selection_bias is not None:
        merits += tl.load(selection_bias + ids, is_expert, other=0.0)
    if BLOCK_GROUPS > 1:
        merits = tl.where(is_expert, merits, float("-inf"))
        merits = _keep_best_groups(merits, num_groups, groups_per_token)

    choices = tl.arange(0, BLOCK_CHOICES)
    chosen_ids = tl.zeros([BLOCK_CHOICES], tl.int32)
    chosen_scores = tl.zeros([BLOCK_CHOICES], tl.float32)
    is_free = is_expert
    for choice in range(per_token):
        expert = _highest(merits, ids, is_free)
        score = tl.sum(tl.where(is_expert & (ids == expert), scores, 0.0))
        chosen_ids = tl.where(choices == choice, expert, chosen_ids)
        chosen_scores = tl.where(choices == choice, score, chosen_scores)
        is_free &= ids != expert
    if NORMALIZES:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20  # Every sigmoid can underflow to 0.
    if expert_scales is not None:
        chosen_scores *= tl.load(expert_scales + chosen_ids)
    tl.store(weights + token * per_token + choices, chosen_scores * scale, choices < per_token)
    tl.store(expert_ids + token * per_token + choices, chosen_ids, choices < per_token)


def route(logits: Tensor, params: RoutingParams) -> Routing:
    """Implements `Kernels.route`. `logits` must be contiguous."""
    num_tokens, num_experts = logits.shape
    num_groups = params.num_groups if params.groups_per_token < params.num_groups else 1
    group_size = num_experts // num_groups
    weights = logits.new_empty(num_tokens, params.per_token, dtype=torch.float32)
    expert_ids = torch.empty_like(weights, dtype=torch.int32)
    _route[(num_tokens,)](
        logits,
        params.selection_bias,
        params.expert_scales,
        weights,
        expert_ids,
        num_groups,
        group_size,
        params.groups_per_token,
        params.per_token,
        float(params.scale),
        IS_SOFTMAX=params.scoring == "softmax",
        NORMALIZES=params.normalizes_weights,
        BLOCK_GROUPS=triton.next_power_of_2(num_groups),
        BLOCK_MEMBERS=triton.next_power_of_2(group_size),
        BLOCK_CHOICES=triton.next_power_of_2(params.per_token),
        num_warps=1,  # Within one warp, the many reductions need no barrier.
    )
    return Routing(weights, expert_ids)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_pairs(
    expert_ids: tl.tensor,  # [num_pairs]
    order: tl.tensor,  # [num_pairs]
    starts: tl.tensor,  # [experts + 1]
    num_pairs: int,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one expert's part of a counting sort. The grid is (experts,).

    Each program counts the pairs of all the lower experts itself. That reads the ids many times,
    from L2, but needs no atomics and no second launch.
    """
    expert = tl.program_id(0)
    lower_counts = tl.zeros([BLOCK], tl.int32)
    for first_pair in range(0, num_pairs, BLOCK):
        pairs = first_pair + tl.arange(0, BLOCK)
        ids = tl.load(expert_ids + pairs, pairs < num_pairs, other=-1)
        lower_counts += ((ids >= 0) & (ids < expert)).to(tl.int32)
    position = tl.sum(lower_counts)
    tl.store(starts + expert, position)

    for first_pair in range(0, num_pairs, BLOCK):
        pairs = first_pair + tl.arange(0, BLOCK)
        is_own = tl.load(expert_ids + pairs, pairs < num_pairs, other=-1) == expert
        own_counts = is_own.to(tl.int32)
        tl.store(order + position + tl.cumsum(own_counts) - 1, pairs, is_own)
        position += tl.sum(own_counts)
    tl.store(starts + expert + 1, position, expert == tl.num_programs(0) - 1)


def sort_pairs(chip: Chip, expert_ids: Tensor, num_experts: int) -> SortedPairs:
    order = expert_ids.new_empty(expert_ids.numel(), dtype=torch.int32)
    starts = order.new_empty(num_experts + 1)
    _sort_pairs[(num_experts,)](
        expert_ids,
        order,
        starts,
        len(order),
        BLOCK=_SORTED_PAIRS_PER_PASS,
        num_warps=chip.num_warps(256),
    )
    return SortedPairs(expert_ids, order, starts)


@triton.jit(do_not_specialize=["num_experts"])
def _sum_experts(
    terms: tl.tensor,  # [tokens, PER_TOKEN, size]
    weights: tl.tensor,  # [tokens, PER_TOKEN]
    expert_ids: tl.tensor,  # [tokens, PER_TOKEN]
    shared_values: tl.tensor | None,  # [tokens, size]
    shared_gate_logits: tl.tensor | None,  # [tokens]
    out: tl.tensor,  # [tokens, size]
    num_experts: int,
    size: int,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up a token's weighted terms in order. The grid is (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_column = columns < size
    total = tl.zeros([BLOCK], tl.float32)
    # The loop is unrolled, so that all its loads are in flight at once.
    for choice in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + choice
        expert = tl.load(expert_ids + pair)
        term = tl.load(terms + pair * size + columns, is_column).to(tl.float32)
        # The term of an expert that does not exist was never written, and may be NaN.
        exists = (expert >= 0) & (expert < num_experts)
        total += tl.where(exists, term * tl.load(weights + pair), 0.0)
    if shared_values is not None:
        term = tl.load(shared_values + token * size + columns, is_column).to(tl.float32)
        if shared_gate_logits is not None:
            term *= tl.sigmoid(tl.load(shared_gate_logits + token).to(tl.float32))
        total += term
    tl.store(out + token * size + columns, total.to(out.dtype.element_ty), is_column)


def sum_experts(
    terms: Tensor, routing: Routing, num_experts: int, shared: SharedExpertOutput | None
) -> Tensor:
    """Returns [tokens, hidden size], from each pair's result in `terms`."""
    num_tokens, per_token = routing.expert_ids.shape
    size = terms.shape[1]
    out = terms.new_empty(num_tokens, size)
    shared_tensors = [
        each if each is None else each.contiguous() for each in shared or (None, None)
    ]
    _sum_experts[num_tokens, triton.cdiv(size, _SUMMED_COLUMNS_PER_PROGRAM)](
        terms,
        routing.weights,
        routing.expert_ids,
        *shared_tensors,
        out,
        num_experts,
        size,
        PER_TOKEN=per_token,
        BLOCK=_SUMMED_COLUMNS_PER_PROGRAM,
    )
    return out
