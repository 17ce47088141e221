"""Routing and mixtures of experts in plain torch, one expert at a time."""

import torch
from torch import Tensor

from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.layer_types import (
    ClampedSwiGLU,
    ExpertActivation,
    Routing,
    RoutingParams,
    SharedExpertOutput,
)
from nanoserve.kernels.matrices import ExpertWeights


def route(logits: Tensor, params: RoutingParams) -> Routing:
    logits = logits.float()
    scores = logits.softmax(dim=1) if params.scoring == "softmax" else logits.sigmoid()
    merits = scores if params.selection_bias is None else scores + params.selection_bias
    if params.groups_per_token < params.num_groups:
        grouped = merits.unflatten(1, (params.num_groups, -1))
        group_merits = grouped.topk(min(2, grouped.shape[2])).values.sum(dim=2)
        is_left_out = torch.ones_like(group_merits, dtype=torch.bool)
        is_left_out.scatter_(1, _highest(group_merits, params.groups_per_token), False)
        merits = grouped.masked_fill(is_left_out[:, :, None], -torch.inf).flatten(1)
    expert_ids = _highest(merits, params.per_token)
    weights = scores.gather(1, expert_ids)
    if params.normalizes_weights:
        # Every sigmoid of a token can underflow to 0.
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    weights *= params.scale
    if params.expert_scales is not None:
        weights *= params.expert_scales[expert_ids]
    return Routing(weights, expert_ids.int())


def mix_experts(
    kernels: Kernels,
    x: Tensor,
    weights: ExpertWeights,
    routing: Routing,
    activation: ExpertActivation,
    shared: SharedExpertOutput | None = None,
) -> Tensor:
    """Implements `Kernels.experts` with two calls of `linear` for each expert.

    An id that is out of range adds nothing.
    """
    is_in_range = (routing.expert_ids >= 0) & (routing.expert_ids < len(weights.downs))
    terms = x.new_zeros(*routing.expert_ids.shape, x.shape[1], dtype=torch.float32)
    for expert in routing.expert_ids[is_in_range].unique().tolist():
        rows, choices = (routing.expert_ids == expert).nonzero(as_tuple=True)
        if isinstance(activation, ClampedSwiGLU):
            inner = clamped_swiglu(kernels.linear(x[rows], weights.gate_ups[expert]), activation)
        else:
            inner = kernels.linear(x[rows], weights.gate_ups[expert], activation)
        terms[rows, choices] = kernels.linear(inner, weights.downs[expert]).float()
    out = torch.zeros_like(terms[:, 0])
    term_weights = routing.weights.where(is_in_range, 0)
    for term, weight in zip(terms.unbind(1), term_weights.unbind(1), strict=True):
        out += term * weight[:, None]
    if shared:
        gate = 1 if shared.gate_logits is None else shared.gate_logits.float().sigmoid()
        out += shared.values * gate
    return out.to(kernels.activation_dtype)


def clamped_swiglu(gate_up: Tensor, activation: ClampedSwiGLU) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def _highest(values: Tensor, count: int) -> Tensor:
    """The indices of each row's highest values. Unlike topk, it puts equal values in order."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
