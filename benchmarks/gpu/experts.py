"""Checks and times whole mixture-of-experts layers, from the router's logits to the sum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.gpu.linear import random_weights
from benchmarks.gpu.timing import FailureCollector, seconds_per_call
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.layer_types import Routing, RoutingParams
from nanoserve.kernels.matrices import ExpertWeights
from nanoserve.kernels.reference.experts import mix_experts


@dataclass(frozen=True)
class ExpertLayer:
    """The sizes of a mixture-of-experts layer."""

    experts: int
    per_token: int
    hidden_size: int
    inner_size: int


LAYERS = {
    "Qwen3-30B-A3B": ExpertLayer(experts=128, per_token=8, hidden_size=2048, inner_size=768),
    "Mixtral-8x7B": ExpertLayer(experts=8, per_token=2, hidden_size=4096, inner_size=14336),
}
TOKEN_COUNTS = 1, 16, 256, 4096
# A step of up to this many tokens is bound by reading the weights, and a larger one by arithmetic.
_MAX_MEMORY_BOUND_TOKENS = 256
_ROUTINGS_IN_ROTATION = 8  # Calls take turns on this many routings, to keep the experts out of L2.
# The largest relative error. int8 and FP8 may have 8-bit activations on one side of the comparison.
_MAX_ERRORS = {"int8": 0.05, "FP8": 0.15}
_MAX_ERROR_OF_OTHER_FORMS = 0.02


def random_experts(
    kernels: TritonKernels, layer: ExpertLayer
) -> Iterator[tuple[str, ExpertWeights]]:
    """Yields the layer in each form of `random_weights`."""
    gate_up_shape = 2 * layer.inner_size, layer.hidden_size
    down_shape = layer.hidden_size, layer.inner_size
    shapes = [gate_up_shape, down_shape] * layer.experts
    for forms in zip(*(random_weights(kernels, *shape) for shape in shapes), strict=True):
        name, _ = forms[0]
        matrices = [kernels.pack(weight) for _, weight in forms]
        yield name, kernels.stack_experts(matrices[::2], matrices[1::2])


class ExpertSteps:
    """Steps of one size through one layer, whose tokens choose their experts at random."""

    def __init__(
        self, kernels: TritonKernels, layer: ExpertLayer, weights: ExpertWeights, tokens: int
    ) -> None:
        self._kernels = kernels
        self._layer = layer
        self._weights = weights
        dtype = kernels.activation_dtype
        self._x = torch.randn(tokens, layer.hidden_size, dtype=dtype, device=kernels.device)
        self._x /= layer.hidden_size**0.5
        self._logits = [
            torch.randn(tokens, layer.experts, dtype=dtype, device=kernels.device)
            for _ in range(_ROUTINGS_IN_ROTATION)
        ]

    def run_all(self) -> None:
        for logits in self._logits:
            self._kernels.experts(self._x, self._weights, self._route(logits), "silu")

    def relative_error(self) -> float:
        """Compares one step with the same experts run one at a time, as linear layers."""
        routing = self._route(self._logits[0])
        fused = self._kernels.experts(self._x, self._weights, routing, "silu").float()
        expected = mix_experts(self._kernels, self._x, self._weights, routing, "silu").float()
        return float((fused - expected).norm() / expected.norm())

    def describe_speed(self) -> str:
        """The bandwidth counts only the weights, and each expert that a step uses once."""
        seconds = seconds_per_call(self._kernels, self.run_all, repeats=1) / len(self._logits)
        layer = self._layer
        if len(self._x) > _MAX_MEMORY_BOUND_TOKENS:
            values_per_expert = 3 * layer.hidden_size * layer.inner_size
            operations = 2 * len(self._x) * layer.per_token * values_per_expert
            return f"{seconds * 1e6:6.0f} us {operations / seconds / 1e12:4.0f} TFLOP/s"
        num_used = [len(self._route(logits).expert_ids.unique()) for logits in self._logits]
        expert_bytes = self._weights.gate_ups[0].nbytes + self._weights.downs[0].nbytes
        num_bytes = expert_bytes * sum(num_used) / len(num_used)
        return f"{seconds * 1e6:6.0f} us {num_bytes / seconds / 1e9:7.0f} GB/s"

    def _route(self, logits: Tensor) -> Routing:
        return self._kernels.route(logits, RoutingParams(self._layer.per_token))


def report_layer(kernels: TritonKernels, layer: ExpertLayer, token_counts: Sequence[int]) -> None:
    """Prints a line for each form, with its speeds and its largest error."""
    wrong_forms = []
    for name, weights in random_experts(kernels, layer):
        all_steps = [ExpertSteps(kernels, layer, weights, tokens) for tokens in token_counts]
        # Unlike Python's max, torch's keeps a NaN.
        error = float(torch.tensor([steps.relative_error() for steps in all_steps]).max())
        cells = [steps.describe_speed() for steps in all_steps]
        print(f"  {name:12}", *cells, f"  error {error:.4f}")
        if not error <= _MAX_ERRORS.get(name, _MAX_ERROR_OF_OTHER_FORMS):
            wrong_forms.append(name)
    if wrong_forms:
        raise ValueError(f"the fused experts differ from linear layers in {', '.join(wrong_forms)}")


def main() -> None:
    kernels = TritonKernels(torch.device("cuda"), torch.bfloat16)
    with FailureCollector() as failures:
        for name, layer in LAYERS.items():
            print(f"{name:14}", *(f"{tokens:15} tokens" for tokens in TOKEN_COUNTS))
            with failures.attempt(name):
                report_layer(kernels, layer, TOKEN_COUNTS)


if __name__ == "__main__":
    main()
