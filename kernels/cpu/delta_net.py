"""Prepares and checks the arguments of the kernel in delta_net.cpp, which trusts every size."""

from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.cpu.arguments import Arguments, check_shape, span_of_blocks
from nanoserve.kernels.delta_net_sizes import delta_net_state_rows
from nanoserve.kernels.layer_types import DeltaNetParams, LayerStates

_MAX_SIZE = 256  # It equals kMaxDeltaHeadSize in delta_scan.h.


def delta_net_fields(
    x: Tensor, params: DeltaNetParams, states: LayerStates, batch: Batch
) -> Arguments:
    """Returns the fields of DeltaNetArguments, all but `out`."""
    assert batch.states is not None
    sources, targets, tables = batch.states
    _check_params(params)
    _check_states(params, states, tables)
    width = params.channels + params.value_heads * (params.value_size + 2)
    check_shape("the delta net's input", x.shape, len(targets), width)
    check_shape("the source states", sources.shape, len(batch.query_starts) - 1)
    return {
        "pool": span_of_blocks(states.pool),
        "block_stride": states.pool.stride(0),
        "rows_per_block": states.pool.shape[1],
        "row_size": params.value_size,
        "first_row": states.first_row,
        "tables": tables,
        "table_width": tables.shape[1],
        "key_heads": params.key_heads,
        "value_heads": params.value_heads,
        "key_size": params.key_size,
        "value_size": params.value_size,
        "conv_weight": params.conv_weight,
        "conv_width": len(params.conv_weight),
        "decay_rates": params.decay_rates,
        "decay_bias": params.decay_bias,
        "norm_weight": params.norm.weight,
        "epsilon": params.norm.epsilon,
        "x": x,
        "num_sequences": len(sources),
        "query_starts": batch.query_starts,
        "sources": sources,
        "targets": targets,
    }


def _check_params(params: DeltaNetParams) -> None:
    if max(params.key_size, params.value_size) > _MAX_SIZE:
        sizes = f"keys of {params.key_size} and values of {params.value_size}"
        raise ValueError(f"a delta net has {sizes}, but the C++ kernels take at most {_MAX_SIZE}")
    if params.value_heads % params.key_heads:
        raise ValueError(f"{params.value_heads} value heads cannot share {params.key_heads} keys")
    check_shape("a tap of the convolution", params.conv_weight.shape[1:], params.channels)
    check_shape("the decay rates", params.decay_rates.shape, params.value_heads)
    check_shape("the decay bias", params.decay_bias.shape, params.value_heads)
    check_shape("the norm's weight", params.norm.weight.shape, params.value_size)


def _check_states(params: DeltaNetParams, states: LayerStates, tables: Tensor) -> None:
    check_shape("a row of a state", states.pool.shape[2:], params.value_size)
    heads = params.key_heads, params.value_heads, params.key_size, params.value_size
    end_row = states.first_row + delta_net_state_rows(*heads, len(params.conv_weight))
    num_rows = tables.shape[1] * states.pool.shape[1]
    if end_row > num_rows:
        raise ValueError(f"a layer's state ends at row {end_row}, but its blocks hold {num_rows}")
