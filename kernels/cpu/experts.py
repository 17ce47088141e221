"""Prepares and checks the arguments of the kernels in experts.cpp, which trust every size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor

from nanoserve.kernels.cpu.arguments import Arguments, check_shape
from nanoserve.kernels.cpu.library import KernelLibrary
from nanoserve.kernels.cpu.matrices import segments_of
from nanoserve.kernels.layer_types import Routing, RoutingParams, SharedExpertOutput
from nanoserve.kernels.matrices import ExpertWeights, LinearWeight, Matrix

_SCORING_CODES = {"softmax": 0, "sigmoid": 1}  # These are the values of RouterScoring in routing.h.


@dataclass(frozen=True)
class IndexedExperts(ExpertWeights):
    """A layer's experts, with a table in which the kernel looks up an expert's matrices."""

    fields: Arguments  # Those of ExpertsArguments that describe the weights.


def index_experts(
    library: KernelLibrary, gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix]
) -> IndexedExperts:
    """The matrices are not copied. The table holds their addresses."""
    if not downs or len(gate_ups) != len(downs):
        counts = f"{len(gate_ups)} gate and up projections and {len(downs)} down projections"
        raise ValueError(f"each expert needs one of each, but there are {counts}")
    hidden_size = downs[0].outputs
    inner_size = downs[0].inputs
    for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        gate_up_shape = gate_up.outputs, gate_up.inputs
        check_shape(f"expert {expert}'s gate_up", gate_up_shape, 2 * inner_size, hidden_size)
        check_shape(f"expert {expert}'s down", (down.outputs, down.inputs), hidden_size, inner_size)
    segments = [segments_of(weight) for weight in (*gate_ups, *downs)]
    segment_starts = list(accumulate(map(len, segments), initial=0))
    fields = {
        "segments": library.pack_table("experts", "segments", chain.from_iterable(segments)),
        "segment_starts": torch.tensor(segment_starts, dtype=torch.int32),
        "num_experts": len(downs),
        "hidden_size": hidden_size,
        "inner_size": inner_size,
    }
    return IndexedExperts(tuple(gate_ups), tuple(downs), fields)


def routing_fields(logits: Tensor, params: RoutingParams) -> Arguments:
    """Returns the fields of RoutingParams in routing.h."""
    num_experts = logits.shape[-1]
    check_shape("the router's logits", logits.shape, len(logits), num_experts)
    if not 1 <= params.per_token <= num_experts:
        raise ValueError(f"a token cannot go to {params.per_token} of {num_experts} experts")
    if not 1 <= params.groups_per_token <= params.num_groups:
        groups = f"{params.groups_per_token} of {params.num_groups} groups"
        raise ValueError(f"a token cannot go to {groups}")
    if num_experts % params.num_groups:
        raise ValueError(f"{num_experts} experts cannot form {params.num_groups} equal groups")
    if params.selection_bias is not None:
        check_shape("the selection bias", params.selection_bias.shape, num_experts)
    if params.expert_scales is not None:
        check_shape("the expert scales", params.expert_scales.shape, num_experts)
    return {**vars(params), "scoring": _SCORING_CODES[params.scoring], "num_experts": num_experts}


def check_token_shapes(
    x: Tensor, hidden_size: int, routing: Routing, shared: SharedExpertOutput | None
) -> None:
    """A plug-in or the transformers back end may pass tensors of any shape."""
    num_tokens = len(x)
    per_token = routing.expert_ids.shape[-1]
    check_shape("the experts' input", x.shape, num_tokens, hidden_size)
    check_shape("the expert ids", routing.expert_ids.shape, num_tokens, per_token)
    check_shape("the routing weights", routing.weights.shape, num_tokens, per_token)
    if shared:
        check_shape("the shared expert's values", shared.values.shape, num_tokens, hidden_size)
    if shared and shared.gate_logits is not None:
        check_shape("the shared expert's gate logits", shared.gate_logits.shape, num_tokens, 1)
