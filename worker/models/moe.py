"""A mixture-of-experts feed-forward layer."""

from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import (
    ClampedSwiGLU,
    ExpertActivation,
    Routing,
    RoutingParams,
    SharedExpertOutput,
)
from nanoserve.kernels.matrices import Matrix
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.expert_weights import load_experts
from nanoserve.worker.models.mlp import FeedForward
from nanoserve.worker.models.parts import Parts


class ExpertRouter:
    """Chooses and weighs each token's experts. Every rank holds the whole router."""

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        experts: Experts,
        name: str,
        expert_scales: Tensor | None = None,
    ) -> None:
        self._kernels = parts.kernels
        self._weight = _load_gate(parts, config, name, experts.count, experts.has_router_bias)
        selection_bias = None
        if experts.has_selection_bias:
            bias_name = f"{name}.{config.tensor_names.selection_bias}"
            selection_bias = parts.tensor(bias_name, experts.count)
        self._params = RoutingParams(
            per_token=experts.per_token,
            scoring=experts.scoring,
            normalizes_weights=experts.normalizes_weights,
            scale=experts.scale,
            selection_bias=selection_bias,
            num_groups=experts.num_groups,
            groups_per_token=experts.groups_per_token,
            expert_scales=expert_scales,
        )

    def __call__(self, x: Tensor) -> Routing:
        return self._kernels.route(self._kernels.linear(x, self._weight), self._params)


class MixtureOfExperts:
    """Routes each token to a few experts, and to the shared expert if there is one.

    Every rank holds a shard of every expert, and one all-reduce adds up the ranks' sums.
    """

    def __init__(
        self, parts: Parts, config: ModelConfig, experts: Experts, layer_name: str
    ) -> None:
        self._kernels = parts.kernels
        self._group = parts.group
        self._activation: ExpertActivation = config.activation
        if experts.clamped_swiglu:
            self._activation = ClampedSwiGLU(*experts.clamped_swiglu)
        names = config.tensor_names
        self.name, router_name = names.find_router(layer_name, parts.has)
        self.route = ExpertRouter(parts, config, experts, router_name)
        self.weights = load_experts(parts, config, experts, self.name)

        self.shared: FeedForward | None = None
        self._shared_gate: Matrix | None = None
        if size := experts.shared_size:
            self.shared = FeedForward(parts, config, layer_name, names.shared_expert, size)
        if experts.has_shared_gate:
            self._shared_gate = _load_gate(parts, config, f"{layer_name}.{names.shared_gate}", 1)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self._run_shared_expert(x, batch)
        out = self._kernels.experts(x, self.weights, self.route(x), self._activation, shared)
        return self._group.all_reduce(out)

    def _run_shared_expert(self, x: Tensor, batch: Batch) -> SharedExpertOutput | None:
        if self.shared is None:
            return None
        # Every rank computes the same gate, so weighing each rank's term weighs their sum.
        gate_logits = self._kernels.linear(x, self._shared_gate) if self._shared_gate else None
        return SharedExpertOutput(self.shared.partial_sum(x, batch), gate_logits)


def _load_gate(
    parts: Parts, config: ModelConfig, name: str, outputs: int, has_bias: bool = False
) -> Matrix:
    """A gate stays unquantized. It is tiny, and a small error would pick other experts."""
    rows = Shard.whole(outputs)
    weight = parts.matrix(f"{name}.weight", rows, Shard.whole(config.hidden_size))
    bias = parts.vector(f"{name}.bias", rows) if has_bias else None
    return parts.pack(weight, bias, may_quantize=False)
