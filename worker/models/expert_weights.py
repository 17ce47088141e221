"""Loads a layer's routed experts, whether the checkpoint stores them separate or stacked."""

from nanoserve.kernels.interface import ExpertWeights
from nanoserve.kernels.quantized import Weight
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.naming import gate_and_up
from nanoserve.worker.models.parts import Parts


def load_experts(parts: Parts, config: ModelConfig, experts: Experts, module: str) -> ExpertWeights:
    """Reads this rank's shard of every expert. `module` is the full name of the mixture."""
    names = config.tensor_names.find_experts(module, parts.has)
    hidden = Shard.whole(config.hidden_size)
    inner = parts.shard(experts.intermediate_size)

    def read(name: str, index: int, outputs: Shard, inputs: Shard) -> Weight:
        if names.is_stacked:
            return parts.stacked_projection(name, index, experts.count, outputs, inputs)
        return parts.projection(name.format(index), outputs, inputs)

    projections = gate_and_up(module, names, inner)
    gate_ups = []
    downs = []
    for index in range(experts.count):
        gate, up = (read(name, index, rows, hidden) for name, rows in projections)
        gate_ups.append(parts.fuse(gate, up))
        downs.append(parts.pack(read(f"{module}.{names.down}", index, hidden, inner)))
    total_bytes = sum(matrix.nbytes for matrix in gate_ups + downs)
    parts.unread_bytes += total_bytes // experts.count * (experts.count - experts.per_token)
    return parts.kernels.stack_experts(gate_ups, downs)
