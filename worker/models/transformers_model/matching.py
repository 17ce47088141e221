"""Finds out what a module computes, by calling it with inputs of very different sizes.

A class's name promises nothing, because many add a clamp or a multiplier. The modules here have
no weights yet, so each is tried as a copy with stand-ins for them.
"""

import copy
import inspect
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.nn import functional

from nanoserve.kernels.layer_types import Activation

MLP_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def match_linear(module: nn.Linear) -> bool:
    """Whether a subclass of `Linear` computes what its base class does."""
    if not (set(module.state_dict()) <= {"weight", "bias"} and _takes_one_argument(module)):
        return False
    x = _sample_inputs(module.in_features)
    # Four outputs are enough, and a subclass that depends on their number fails.
    weight = torch.linspace(-1, 2, 4 * module.in_features).view(4, -1)
    bias = None if module.bias is None else torch.arange(4.0)
    stand_in = copy.copy(module)
    vars(stand_in).update(weight=weight, bias=bias)
    return _gives(stand_in, x, functional.linear(x, weight, bias))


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


def keeps_features_apart(module: nn.Module, linears: Collection[str]) -> bool:
    """Whether an MLP treats each inner feature by itself, so that ranks may split the features."""
    stand_in = copy.copy(module)
    vars(stand_in).update(dict.fromkeys(linears, torch.clone))
    other_tensors = {
        name: torch.full(tensor.shape, 0.5)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if name.partition(".")[0] not in linears
    }

    def run(x: Tensor) -> Tensor:
        out: Tensor = torch.func.functional_call(stand_in, other_tensors, x)
        return out

    def halves_less_whole(x: Tensor) -> Tensor:
        return torch.cat([run(half) for half in x.chunk(2, dim=-1)], dim=-1) - run(x)

    # Both halves are whole vectors of the processor, so they are rounded as the whole is.
    x = _sample_inputs(128)
    return _gives(halves_less_whole, x, torch.zeros_like(x))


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
