"""Quantizes a matrix to 4 bits by GPTQ's method (Frantar et al., 2022).

Rounding to nearest keeps each weight close to its original. GPTQ keeps the matrix's outputs close
instead. It rounds the weights of one input at a time, and lets the weights of correlated inputs
make up for the errors so far. The busiest inputs go first (act-order). The groups' scales are fixed
beforehand (static groups), so the checkpoint does not have to store that order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.kernels.quantized import Factor, QuantizedWeight
from nanoserve.kernels.rounding import (
    INT4_GROUP_SIZE,
    extremes,
    nearest_codes,
    row_chunks,
    scales_reaching,
)

_BLOCK_SIZE = 128  # Errors reach the inputs of other blocks through one matrix product.
_HESSIAN_BAND = 512  # rows of a Hessian in one matrix product
# Damping is added to a Hessian's diagonal, as a share of it. It makes the feedback more cautious.
_MIN_DAMPING = 0.01
_DAMPING_AT_ONE_TOKEN_PER_INPUT = 0.5
# The search tries the scales that reach these multiples of a group's extreme weight.
_REACHES = 1.08, 1.04, 1.0, 0.96, 0.92, 0.88, 0.84


@dataclass(frozen=True)
class ErrorFeedback:
    """A factored Hessian, which says how the inputs make up for each other's rounding errors."""

    order: Tensor  # The inputs from the least to the most active. Rounding starts at the end.
    # [inputs, inputs] in that order. For i > j, input j makes up for [i, j] times the error of i.
    shares: Tensor
    # [inputs], in the matrix's own order: the cost of a squared error, after it was made up for.
    costs: Tensor


class Hessian:
    """The sum of x.T @ x over the calibration inputs x of one or more matrices."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._sum = torch.zeros(inputs, inputs, device=device)
        self._num_tokens = 0

    def add(self, x: Tensor) -> None:
        """`x` is [tokens, inputs]."""
        x = x.float()
        self._num_tokens += len(x)
        # The sum is symmetric, so its lower triangle is enough. That halves the work.
        for start in range(0, x.shape[1], _HESSIAN_BAND):
            end = start + _HESSIAN_BAND
            self._sum[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])

    @property
    def is_finite(self) -> bool:
        return bool(self._sum.diagonal().isfinite().all())

    def factor(self) -> ErrorFeedback:
        """With no tokens, or with only zeros, the feedback is that of rounding to nearest."""
        energies = self._sum.diagonal()
        inputs = len(energies)
        # An input that was silent on the calibration text may be active on other text.
        typical = energies[energies > 0].median().nan_to_num(1)
        energies = energies + _MIN_DAMPING * typical
        order = energies.argsort(stable=True)
        sizes = energies[order].sqrt()

        # Inputs differ in size by thousands of times. Their correlations are safe in float32.
        correlations = self._sum.tril()
        correlations += self._sum.tril(-1).T
        correlations = correlations[order][:, order].div_(sizes).div_(sizes[:, None])
        # Few tokens show correlations that other text lacks, so they get more damping.
        tokens_per_input = max(self._num_tokens, 1) / inputs
        damping = _MIN_DAMPING + _DAMPING_AT_ONE_TOKEN_PER_INPUT / tokens_per_input
        while True:
            correlations.diagonal().fill_(1 + damping)
            lower, has_failed = torch.linalg.cholesky_ex(correlations)
            if not has_failed:
                break
            # This ends, because a diagonal above the number of inputs dominates each row.
            damping *= 10

        lower *= sizes[:, None]
        pivots = lower.diagonal().clone()
        costs = (pivots / pivots.max()).square()[order.argsort()]
        return ErrorFeedback(order, lower.div_(pivots), costs)


def quantize_with_feedback(weight: Tensor, feedback: ErrorFeedback) -> QuantizedWeight:
    """The inputs must be whole groups. The scales get the weight's dtype, as a checkpoint's do."""
    scales = _search_scales(weight, feedback.costs)
    scales_by_group = scales.T.contiguous().unbind()
    scales_by_input = [scales_by_group[each // INT4_GROUP_SIZE] for each in feedback.order.tolist()]

    # Both are [inputs, outputs]. A row of `errors` holds the input's weights until it is rounded.
    errors = weight.T[feedback.order].float().contiguous()
    codes = torch.empty_like(errors, dtype=torch.int8)
    for end in range(len(errors), 0, -_BLOCK_SIZE):
        start = max(end - _BLOCK_SIZE, 0)
        targets = torch.addmm(errors[start:end], feedback.shares[end:, start:end].T, errors[end:])
        for index in reversed(range(start, end)):
            rounded = slice(index + 1, end)
            target = targets[index - start]
            target.addmv_(errors[rounded].T, feedback.shares[rounded, index])
            input_codes = nearest_codes(target, scales_by_input[index])
            codes[index] = input_codes
            errors[index].addcmul_(input_codes, scales_by_input[index], value=-1)
    codes = codes[feedback.order.argsort()].T.contiguous()
    return QuantizedWeight(codes, 4, (Factor(scales.to(weight.dtype), INT4_GROUP_SIZE),))


def _search_scales(weight: Tensor, costs: Tensor) -> Tensor:
    """Returns [outputs, groups]. Clipping a group's extremes makes the steps finer for the rest."""
    costs = costs.view(-1, INT4_GROUP_SIZE)
    chosen = []
    for rows in row_chunks(weight):
        groups = weight[rows].float().unflatten(1, costs.shape)
        ends = extremes(groups)
        candidates = [scales_reaching(ends * reach, weight.dtype) for reach in _REACHES]
        losses = []
        for scales in candidates:
            errors = nearest_codes(groups, scales).mul_(scales).sub_(groups)
            losses.append(errors.square_().mul_(costs).sum(2))
        best = torch.stack(losses, dim=2).argmin(2, keepdim=True)
        chosen.append(torch.cat(candidates, dim=2).gather(2, best)[:, :, 0])
    return torch.cat(chosen)
