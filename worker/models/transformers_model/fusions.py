"""Replaces RMSNorms and gated MLPs, each of which takes torch several passes, with our kernels.

A class's name promises nothing, because many add a clamp or a multiplier. So a module is replaced
only if it gives what the kernel would, for inputs of very different sizes.
"""

import copy
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from nanoserve.kernels.interface import Activation, NormParams
from nanoserve.worker.models.layers import GatedLinear, RowParallelLinear
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.linear import as_rows
from nanoserve.worker.models.transformers_model.step import running_step

MLP_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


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


def match_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """If the module is a plain RMSNorm, returns what it adds to its weights, and its epsilon."""
    shapes = {name: each.shape for name, each in module.state_dict().items()}
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    has_one_vector = list(shapes) == ["weight"] and len(shapes["weight"]) == 1
    if not (has_one_vector and isinstance(epsilon, float) and _takes_one_argument(module)):
        return None
    x = _sample_inputs(*shapes["weight"])
    weight = torch.linspace(0.5, 2, x.shape[2])
    stand_in = copy.copy(module)
    stand_in._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    for offset in 0.0, 1.0:
        if _gives(stand_in, x, functional.rms_norm(x, weight.shape, weight + offset, epsilon)):
            return offset, epsilon
    return None


def match_gated_mlp(module: nn.Module) -> Activation | None:
    """If the module is a plain gated MLP, returns its activation."""
    weights = {f"{name}.weight" for name in MLP_PROJECTIONS}
    biases = {f"{name}.bias" for name in MLP_PROJECTIONS}
    if not hasattr(module, "gate_proj") or set(module.state_dict()) not in (
        weights,
        weights | biases,
    ):
        return None
    gate, up, down = (module.get_parameter(f"{name}.weight").shape for name in MLP_PROJECTIONS)
    if not (gate == up == down[::-1] and _takes_one_argument(module)):
        return None
    # Each projection becomes a cheap function that cannot be mistaken for another.
    stand_in = copy.copy(module)
    vars(stand_in).update(
        gate_proj=torch.clone,
        up_proj=lambda x: x.roll(1, dims=-1),
        down_proj=lambda x: x.flip(-1),
    )
    x = _sample_inputs(64)
    for name, function in _ACTIVATIONS.items():
        if _gives(stand_in, x, (function(x) * x.roll(1, dims=-1)).flip(-1)):
            return name
    return None


def match_activation(function: Callable[[Tensor], Tensor]) -> Activation | None:
    x = _sample_inputs(64)
    matches = (name for name, known in _ACTIVATIONS.items() if _gives(function, x, known(x)))
    return next(matches, None)


def _sample_inputs(size: int) -> Tensor:
    """Returns [1, tokens, size], with tokens from far below an epsilon to far above a clamp."""
    magnitudes = torch.logspace(-5, 5, 21)[:, None]
    values = torch.randn(len(magnitudes), size, generator=torch.Generator().manual_seed(0))
    return (values * magnitudes)[None]


def _gives(function: Callable[[Tensor], Tensor], x: Tensor, expected: Tensor) -> bool:
    try:
        errors = (function(x.clone()) - expected).abs()
    except Exception:  # It needs something that the stand-in lacks, so it does more.
        return False
    return bool((errors <= 1e-5 * expected.abs().amax(dim=-1, keepdim=True)).all())


def _takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1
