"""The modules that take the place of RMSNorms and gated MLPs, which take torch several passes."""

import torch
from torch import Tensor, nn

from nanoserve.kernels.layer_types import Activation, NormParams
from nanoserve.worker.models.layers import GatedLinear, RowParallelLinear
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.linear import as_rows
from nanoserve.worker.models.transformers_model.step import running_step


class KernelRmsNorm(nn.Module):
    """An RMSNorm over the last dimension."""

    def __init__(self, parts: Parts, weight: Tensor, offset: float, epsilon: float) -> None:
        super().__init__()
        self.weight = weight.to(parts.kernels.device, parts.kernels.activation_dtype, copy=True)
        self._kernels = parts.kernels
        self._norm = NormParams(weight.to(parts.kernels.device, torch.float32) + offset, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(x.shape[:-1].numel(), len(self.weight)).contiguous()
        return self._kernels.add_rms_norm(None, rows, self._norm).view(x.shape).to(x.dtype)


class KernelMlp(nn.Module):
    """down(activation(gate(x)) * up(x)), with the inner features split over the ranks."""

    def __init__(
        self, parts: Parts, original: nn.Module, stored_names: list[str], activation: Activation
    ) -> None:
        super().__init__()
        inner_size, hidden_size = original.get_parameter("gate_proj.weight").shape
        has_bias = original.get_submodule("gate_proj").bias is not None
        inner = parts.shard(inner_size)
        gate, up, down = stored_names
        projections = [(gate, inner), (up, inner)]
        self._gate_up = GatedLinear(parts, hidden_size, projections, has_bias, activation)
        self._down = RowParallelLinear(parts, down, inner, hidden_size, has_bias)
        self._dtype = parts.kernels.activation_dtype

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:  # An expert may get no tokens, on all the ranks alike.
            return x.clone()
        batch = running_step.get().batch
        inner = self._gate_up(as_rows(x, self._dtype, batch), batch)
        return self._down(inner, batch).view(x.shape).to(x.dtype)
