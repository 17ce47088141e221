"""The gated delta net in plain torch, one sequence and one token at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.batch import NO_STATE, Batch
from nanoserve.kernels.delta_net_sizes import delta_net_state_rows
from nanoserve.kernels.layer_types import DeltaNetParams, LayerStates


def delta_net(x: Tensor, params: DeltaNetParams, states: LayerStates, batch: Batch) -> Tensor:
    """Implements `Kernels.delta_net`."""
    assert batch.states is not None
    sources, targets, tables = batch.states
    x = x.float()
    out = x.new_zeros(len(x), params.value_heads * params.value_size)
    token_ranges = pairwise(batch.query_starts.tolist())
    for (start, end), source in zip(token_ranges, sources.tolist(), strict=True):
        if source == NO_STATE:
            state = x.new_zeros(_num_rows(params), params.value_size)
        else:
            state = states.pool[_row_places(params, states, tables[source])]
        for token in range(start, end):
            out[token] = _advance(state, x[token], params)
            if targets[token] != NO_STATE:
                states.pool[_row_places(params, states, tables[targets[token]])] = state
    return out


def _num_rows(params: DeltaNetParams) -> int:
    heads = params.key_heads, params.value_heads, params.key_size, params.value_size
    return delta_net_state_rows(*heads, conv_width=len(params.conv_weight))


def _row_places(params: DeltaNetParams, states: LayerStates, table: Tensor) -> tuple[Tensor, ...]:
    """Returns the block of each row of the layer's state, and the row's index in that block."""
    rows = states.first_row + torch.arange(_num_rows(params))
    rows_per_block = states.pool.shape[1]
    return table[rows // rows_per_block], rows % rows_per_block


def _advance(state: Tensor, token: Tensor, params: DeltaNetParams) -> Tensor:
    """Adds one row of `x` to `state` [rows, value size] in place, and returns its output."""
    heads = params.value_heads
    key_width = params.key_heads * params.key_size
    value_width = heads * params.value_size
    qkv, z, b, a = token.split([params.channels, value_width, heads, heads])
    matrices = state[: heads * params.key_size].view(heads, params.key_size, params.value_size)
    tail = state[heads * params.key_size :].view(-1)[: params.conv_weight[1:].numel()]

    window = torch.cat([tail, qkv]).view_as(params.conv_weight)
    tail.copy_(window[1:].flatten())
    mixed = functional.silu((window * params.conv_weight).sum(dim=0))
    query, key, value = mixed.split([key_width, key_width, value_width])
    query = _unit_heads(query, params) * params.key_size**-0.5
    key = _unit_heads(key, params)
    value = value.view(heads, 1, params.value_size)

    decay = torch.exp(-params.decay_rates * functional.softplus(a + params.decay_bias))
    matrices *= decay[:, None, None]
    matrices += key.mT @ (b.sigmoid()[:, None, None] * (value - key @ matrices))
    norm = params.norm
    out = functional.rms_norm(query @ matrices, [params.value_size], norm.weight, norm.epsilon)
    return out.flatten() * functional.silu(z)


def _unit_heads(x: Tensor, params: DeltaNetParams) -> Tensor:
    """Normalizes a token's queries or keys, and returns them as [value heads, 1, key size]."""
    x = x.view(params.key_heads, 1, params.key_size)
    x = x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
    return x.repeat_interleave(params.value_heads // params.key_heads, dim=0)
