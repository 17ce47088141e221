"""Loads a layer's routed experts, whether the checkpoint stores them separate or stacked."""

from collections.abc import Iterator

import torch

from nanoserve.kernels.matrices import ExpertWeights, LinearWeight, Matrix
from nanoserve.kernels.quantized import Weight
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.naming import gate_and_up
from nanoserve.worker.models.parts import Parts

_Expert = tuple[LinearWeight, Matrix]  # the gate and up projections, and the down projection


def load_experts(parts: Parts, config: ModelConfig, experts: Experts, module: str) -> ExpertWeights:
    """Reads this rank's shard of every expert. `module` is the full name of the mixture."""
    read = _read_transposed_experts if config.tensor_names.has_transposed_experts else _read_experts
    gate_ups, downs = zip(*read(parts, config, experts, module), strict=True)
    total_bytes = sum(matrix.nbytes for matrix in gate_ups + downs)
    parts.unread_bytes += total_bytes // experts.count * (experts.count - experts.per_token)
    return parts.kernels.stack_experts(gate_ups, downs)


def _read_experts(
    parts: Parts, config: ModelConfig, experts: Experts, module: str
) -> Iterator[_Expert]:
    names = config.tensor_names.find_experts(module, parts.has)
    hidden = Shard.whole(config.hidden_size)
    inner = parts.shard(experts.intermediate_size)

    def read(name: str, index: int, outputs: Shard, inputs: Shard) -> Weight:
        if names.is_stacked:
            return parts.stacked_projection(name, index, experts.count, outputs, inputs)
        return parts.projection(name.format(index), outputs, inputs)

    projections = gate_and_up(module, names, inner)
    for index in range(experts.count):
        gate, up = (read(name, index, rows, hidden) for name, rows in projections)
        down = read(f"{module}.{names.down}", index, hidden, inner)
        yield parts.fuse(gate, up), parts.pack(down)


def _read_transposed_experts(
    parts: Parts, config: ModelConfig, experts: Experts, module: str
) -> Iterator[_Expert]:
    """Reads gpt-oss's stacks, each of which has a stack of biases."""
    gate_up_name = f"{module}.experts.gate_up_proj"
    down_name = f"{module}.experts.down_proj"
    hidden = Shard.whole(config.hidden_size)
    inner = parts.shard(experts.intermediate_size)
    both = inner.times(2)
    gate_rows = Shard(both.part[0::2], both.total)
    up_rows = Shard(both.part[1::2], both.total)

    stored_biases = parts.tensor(f"{gate_up_name}_bias", experts.count, both.total)
    gate_up_biases = stored_biases[:, torch.tensor([*gate_rows.part, *up_rows.part])]
    down_biases = parts.tensor(f"{down_name}_bias", experts.count, hidden.total)

    def read(name: str, index: int, outputs: Shard, inputs: Shard) -> Weight:
        count = experts.count
        return parts.stacked_projection(name, index, count, outputs, inputs, transposed=True)

    for index in range(experts.count):
        gate, up = (read(gate_up_name, index, rows, hidden) for rows in (gate_rows, up_rows))
        down = read(down_name, index, hidden, inner)
        # Only one rank adds this bias, or the all-reduce would count it once for each rank.
        down_bias = down_biases[index] if parts.group.tp_rank == 0 else None
        yield parts.fuse(gate, up, bias=gate_up_biases[index]), parts.pack(down, down_bias)
