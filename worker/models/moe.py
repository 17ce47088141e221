"""A mixture-of-experts feed-forward layer."""

from torch import Tensor

from nanoserve.kernels.interface import Batch, Routing, RoutingParams
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.parts import Parts


class MixtureOfExperts:
    """Routes each token to a few experts. Every rank holds a shard of every expert."""

    def __init__(self, parts: Parts, config: ModelConfig, experts: Experts, name: str) -> None:
        self._kernels = parts.kernels
        self._group = parts.group
        self._activation = config.activation
        self._routing_params = RoutingParams(
            experts.per_token, normalizes_weights=experts.normalizes_weights
        )
        hidden = Shard.whole(config.hidden_size)
        inner = parts.shard(experts.intermediate_size)
        router = parts.matrix(f"{name}.gate.weight", Shard.whole(experts.count), hidden)
        # The router stays unquantized, because a small error would pick other experts.
        self._router = parts.pack(router, may_quantize=False)
        gate_ups = []
        downs = []
        for index in range(experts.count):
            prefix = f"{name}.experts.{index}"
            gate = parts.projection(f"{prefix}.gate_proj.weight", inner, hidden)
            up = parts.projection(f"{prefix}.up_proj.weight", inner, hidden)
            down = parts.projection(f"{prefix}.down_proj.weight", hidden, inner)
            gate_ups.append(parts.fuse(gate, up))
            downs.append(parts.pack(down))
        self.weights = parts.kernels.stack_experts(gate_ups, downs)
        total_bytes = sum(matrix.nbytes for matrix in gate_ups + downs)
        parts.unread_bytes += total_bytes // experts.count * (experts.count - experts.per_token)

    def route(self, x: Tensor) -> Routing:
        return self._kernels.route(self._kernels.linear(x, self._router), self._routing_params)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._kernels.experts(x, self.weights, self.route(x), self._activation)
        return self._group.all_reduce(out)
