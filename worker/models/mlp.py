"""The dense feed-forward layer, which also serves as a mixture's shared expert."""

from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.layers import GatedLinear, RowParallelLinear
from nanoserve.worker.models.naming import MlpNames, gate_and_up
from nanoserve.worker.models.parts import Parts


class FeedForward:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    def __init__(
        self, parts: Parts, config: ModelConfig, layer_name: str, names: MlpNames, inner_size: int
    ) -> None:
        self.name = f"{layer_name}.{names.module}"
        inner = parts.shard(inner_size)
        width = config.hidden_size
        bias = config.mlp_bias
        projections = gate_and_up(self.name, names, inner)
        self.gate_up = GatedLinear(parts, width, projections, bias, config.activation)
        self.down = RowParallelLinear(parts, f"{self.name}.{names.down}", inner, width, bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.gate_up(x, batch), batch)

    def partial_sum(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the result, before the all-reduce."""
        return self.down.partial_sum(self.gate_up(x, batch), batch)
