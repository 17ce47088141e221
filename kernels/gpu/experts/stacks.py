"""How a layer's experts lie in a GPU's memory.

Matrices of one type are copied into a stack, in which a kernel finds an expert by its index. A
projection usually has one stack. It has more if its experts, or its gate and up, differ in type.

The copy is made one layer at a time, so loading needs room for one extra layer of experts.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nanoserve.kernels.gpu.quantized.matrix import BlockedMatrix
from nanoserve.kernels.matrices import ExpertWeights, FusedMatrix, LinearWeight, Matrix
from nanoserve.kernels.quantized import UNUSED_COLUMN


@dataclass(frozen=True)
class MatrixStack:
    """Matrices of one type that compute the same outputs, each for another expert.

    The tensors are those of a `Matrix` or a `BlockedMatrix`, with a first dimension for the slot.
    """

    # The member with the most columns. Others have fewer only if they are shards of reordered
    # inputs, and are then padded with unused columns.
    widest: Matrix
    first_output: int  # The column of the projection's result at which these outputs begin.
    slots: Tensor  # int32 [experts]: each expert's index in the stack, or -1 if it is not in it.
    data: Tensor
    bias: Tensor  # It is zero for a member without one, so that it needs no kernel variant.
    factors: tuple[Tensor | None, ...] = (None,) * 4
    input_orders: Tensor | None = None

    @property
    def has_every_expert(self) -> bool:
        return len(self.data) == len(self.slots)


@dataclass(frozen=True)
class StackedExperts(ExpertWeights):
    """A layer's experts on a GPU. The matrices of each expert are views of the stacks."""

    gate_up_stacks: tuple[MatrixStack, ...]
    down_stacks: tuple[MatrixStack, ...]


def stack_experts(
    gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix], dtype: torch.dtype
) -> StackedExperts:
    """Implements `Kernels.stack_experts`. `dtype` is that of the activations."""
    gate_up_stacks, gate_up_views = _stack_projection(gate_ups, dtype)
    down_stacks, down_views = _stack_projection(downs, dtype)
    return StackedExperts(
        tuple(FusedMatrix(tuple(each)) if len(each) > 1 else each[0] for each in gate_up_views),
        tuple(view for [view] in down_views),
        gate_up_stacks,
        down_stacks,
    )


def _stack_projection(
    weights: Sequence[LinearWeight], dtype: torch.dtype
) -> tuple[tuple[MatrixStack, ...], list[list[Matrix]]]:
    """Returns the stacks, and each expert's segments as views of them."""
    groups: dict[tuple[int, Hashable], dict[int, Matrix]] = defaultdict(dict)
    for expert, weight in enumerate(weights):
        first_output = 0
        for segment in weight.segments if isinstance(weight, FusedMatrix) else [weight]:
            groups[first_output, _type_of(segment)][expert] = segment
            first_output += segment.outputs

    stacks = []
    views: list[list[Matrix]] = [[] for _ in weights]
    # Sorting by the first output keeps each expert's segments in order.
    for (first_output, _), members in sorted(groups.items(), key=lambda group: group[0][0]):
        stack = _stack_members(members, len(weights), first_output, dtype)
        stacks.append(stack)
        for slot, (expert, member) in enumerate(members.items()):
            views[expert].append(_view_of(stack, slot, member))
    return tuple(stacks), views


def _type_of(matrix: Matrix) -> Hashable:
    """A value that is equal for matrices that one launch can multiply."""
    if not isinstance(matrix, BlockedMatrix):
        return matrix.outputs, matrix.data.dtype
    dtypes = [None if each is None else each.dtype for each in (matrix.data, *matrix.factors)]
    return matrix.outputs, *dtypes, *matrix.constants.values(), matrix.input_order is None


def _stack_members(
    members: dict[int, Matrix], num_experts: int, first_output: int, dtype: torch.dtype
) -> MatrixStack:
    """`members` maps an expert's id to its matrix."""
    matrices = list(members.values())
    device = matrices[0].data.device
    slot_of = {expert: slot for slot, expert in enumerate(members)}
    slots = [slot_of.get(expert, -1) for expert in range(num_experts)]
    no_bias = torch.zeros(matrices[0].outputs, dtype=dtype, device=device)
    stack = MatrixStack(
        widest=matrices[0],
        first_output=first_output,
        slots=torch.tensor(slots, dtype=torch.int32, device=device),
        data=_stack_padded([each.data for each in matrices]),
        bias=torch.stack([no_bias if each.bias is None else each.bias for each in matrices]),
    )

    widest_slot = 0
    if quantized := [each for each in matrices if isinstance(each, BlockedMatrix)]:
        levels = zip(*(each.factors for each in quantized), strict=True)
        orders = [each.input_order for each in quantized]
        stack = replace(
            stack,
            factors=tuple(map(_stack_if_present, levels)),
            input_orders=_stack_if_present(orders, UNUSED_COLUMN),
        )
        widest_slot = max(range(len(quantized)), key=lambda slot: quantized[slot].columns)
    # The member itself would keep its own copy of the weight alive.
    return replace(stack, widest=_view_of(stack, widest_slot, matrices[widest_slot]))


def _stack_if_present(tensors: Sequence[Tensor | None], padding: int = 0) -> Tensor | None:
    present = [each for each in tensors if each is not None]
    return _stack_padded(present, padding) if present else None


def _stack_padded(tensors: Sequence[Tensor], padding: int = 0) -> Tensor:
    """Stacks tensors that may differ in their first dimension."""
    longest = max(tensors, key=len)
    stacked = longest.new_full((len(tensors), *longest.shape), padding)
    for slot, tensor in enumerate(tensors):
        stacked[slot, : len(tensor)] = tensor
    return stacked


def _view_of(stack: MatrixStack, slot: int, member: Matrix) -> Matrix:
    """Returns a matrix that equals `member`, but whose tensors lie in the stack."""

    def view(stacked: Tensor | None, own: Tensor | None) -> Tensor | None:
        return None if stacked is None or own is None else stacked[slot, : len(own)]

    data = stack.data[slot, : len(member.data)]
    bias = view(stack.bias, member.bias)
    if not isinstance(member, BlockedMatrix):
        return replace(member, data=data, bias=bias)
    factors = tuple(map(view, stack.factors, member.factors))
    input_order = view(stack.input_orders, member.input_order)
    return replace(member, data=data, bias=bias, factors=factors, input_order=input_order)
