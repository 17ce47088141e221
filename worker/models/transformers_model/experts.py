"""The modules that take the place of transformers' experts. The model's own router stays."""

from typing import Any

import torch
from torch import Tensor, nn

from nanoserve.kernels.layer_types import Activation, Routing
from nanoserve.kernels.matrices import LinearWeight
from nanoserve.kernels.quantized import Weight
from nanoserve.worker.distributed.shards import Shard, fused
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.matching import match_activation
from nanoserve.worker.models.transformers_model.tensors import StoredTensors, select


def is_experts(module: nn.Module) -> bool:
    """Whether the module follows transformers' experts interface, whose decorator sets these."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def build_experts(parts: Parts, tensors: StoredTensors, name: str, original: Any) -> nn.Module:
    matrices = _ExpertMatrices(tensors, name, original)
    if activation := _fusable_activation(original):
        return FusedExperts(parts, matrices, activation)
    return LoopedExperts(parts, matrices, original)


class _ExpertMatrices:
    """Reads the matrices of one experts module, each as [outputs, inputs]."""

    def __init__(self, tensors: StoredTensors, name: str, original: Any) -> None:
        self._tensors = tensors
        self._name = name
        self._is_transposed = original.is_transposed
        self._has_bias = original.has_bias
        self._num_projections = 2 if original.has_gate else 1
        self._up_name = "gate_up_proj" if original.has_gate else "up_proj"
        down = original.down_proj.mT if original.is_transposed else original.down_proj
        self.count, self.hidden_size, self.inner_size = down.shape
        self._whole_stack: dict[str, Tensor] = {}

    def load_ups(self, parts: Parts, experts: range, inner: Shard) -> list[LinearWeight]:
        """Each expert's gate and up projections, or its up projection if it has no gate."""
        hidden = Shard.whole(self.hidden_size)
        projections = fused(self._up_name, *[inner] * self._num_projections)
        packed = []
        for index, bias in zip(experts, self._biases(self._up_name, experts), strict=True):
            weights = [self._read(name, index, rows, hidden) for name, rows in projections]
            packed.append(parts.fuse(*weights, bias=bias))
        return packed

    def load_downs(self, parts: Parts, experts: range, inner: Shard) -> list[Any]:
        hidden = Shard.whole(self.hidden_size)
        return [
            parts.pack(self._read("down_proj", index, hidden, inner), bias)
            for index, bias in zip(experts, self._biases("down_proj", experts), strict=True)
        ]

    def allow_unread(self) -> None:
        for projection in self._up_name, "down_proj":
            self._tensors.allow_unread(f"{self._name}.{projection}")

    def _read(self, projection: str, index: int, outputs: Shard, inputs: Shard) -> Weight:
        name = f"{self._name}.{projection}"
        if not self._is_transposed:
            return self._tensors.read_expert(name, index, outputs, inputs)
        if name not in self._whole_stack:
            self._whole_stack = {name: self._tensors.read(name)}
        return select(self._whole_stack[name][index].T, outputs, inputs)

    def _biases(self, projection: str, experts: range) -> list[Tensor | None]:
        if not self._has_bias:
            return [None] * len(experts)
        biases = self._tensors.read(f"{self._name}.{projection}_bias")
        return [biases[index].to(torch.float32, copy=True) for index in experts]


class FusedExperts(nn.Module):
    """Gated experts, in one call of our kernels. Every rank holds a shard of every expert."""

    def __init__(self, parts: Parts, matrices: _ExpertMatrices, activation: Activation) -> None:
        super().__init__()
        self.num_experts = matrices.count
        self._kernels = parts.kernels
        self._group = parts.group
        self._activation = activation
        experts = range(matrices.count)
        inner = parts.shard(matrices.inner_size)
        gate_ups = matrices.load_ups(parts, experts, inner)
        downs = matrices.load_downs(parts, experts, inner)
        self._weights = parts.kernels.stack_experts(gate_ups, downs)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.to(self._kernels.activation_dtype).contiguous()
        routing = Routing(top_k_weights.float().contiguous(), top_k_index.int().contiguous())
        out = self._kernels.experts(x, self._weights, routing, self._activation)
        return self._group.all_reduce(out).to(hidden_states.dtype)


class LoopedExperts(nn.Module):
    """Experts with biases, a norm or an activation of their own, which run one at a time.

    Such code may need all of an expert's features, so each rank holds some of the experts whole.
    """

    def __init__(self, parts: Parts, matrices: _ExpertMatrices, original: Any) -> None:
        super().__init__()
        self.num_experts = matrices.count
        self._kernels = parts.kernels
        self._group = parts.group
        experts = parts.shard(matrices.count).part
        inner = Shard.whole(matrices.inner_size)
        self._ups = dict(zip(experts, matrices.load_ups(parts, experts, inner), strict=True))
        self._downs = dict(zip(experts, matrices.load_downs(parts, experts, inner), strict=True))
        matrices.allow_unread()
        for name in "gate_up_proj", "up_proj", "down_proj":
            for parameter in name, f"{name}_bias":
                original._parameters.pop(parameter, None)
        # The original keeps its other tensors, under the names that the checkpoint has for them.
        self._parameters = original._parameters
        self._buffers = original._buffers
        self._modules = original._modules
        self._activate = original._apply_gate if original.has_gate else original.act_fn
        self._normalize = original.has_post_expert_norm and original._apply_post_expert_norm

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        kernels = self._kernels
        x = hidden_states.to(kernels.activation_dtype)
        out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        for expert in top_k_index.unique().tolist():
            if expert not in self._ups:
                continue
            rows, choices = (top_k_index == expert).nonzero(as_tuple=True)
            inner = self._activate(kernels.linear(x[rows], self._ups[expert]))
            term = kernels.linear(inner.to(x.dtype).contiguous(), self._downs[expert])
            if self._normalize:
                term = self._normalize(term, torch.full_like(rows, expert))
            out.index_add_(0, rows, term.float() * top_k_weights[rows, choices, None])
        return self._group.all_reduce(out).to(hidden_states.dtype)


def _fusable_activation(original: Any) -> Activation | None:
    has_usual_gate = original.has_gate and original._apply_gate.__name__ == "_default_apply_gate"
    if not has_usual_gate or original.has_bias or original.has_post_expert_norm:
        return None
    return match_activation(original.act_fn)
