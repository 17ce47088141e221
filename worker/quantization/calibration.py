"""Quantizes a model's matrices to 4 bits, one sublayer at a time, on a calibration text.

Only the text's hidden states and one sublayer's Hessians are in memory at once. The hidden states
are those of the original model, so no matrix's codes depend on what becomes of another matrix.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.quantized import QuantizedWeight, concat_outputs
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.models.attention import Attention, TokenMixer
from nanoserve.worker.models.decoder import Sublayer
from nanoserve.worker.models.mlp import FeedForward
from nanoserve.worker.models.moe import MixtureOfExperts
from nanoserve.worker.models.naming import TensorNames
from nanoserve.worker.quantization.gptq import Hessian, quantize_with_feedback
from nanoserve.worker.quantization.matrices import Shapes, is_down_projection
from nanoserve.worker.quantization.sensitivity import Evaluator

# A sublayer's matrices multiply its input, or its inner activations, or those of one expert.
# The inner activations of a mixture of experts are those of its shared expert.
_INPUT = "input"
_INNER = "inner"
# The kernels and torch's own threads take turns on the cores, and each turn has a cost.
_WINDOWS_PER_TURN = 8
_SMALLEST_RESIDUAL = 1e-6
# Most queries attend to a window's first token (the attention sink), so an error in its key or its
# value reaches them all. In attention's Hessian it counts as much as this share of the window.
_SINK_WEIGHT = 0.5


@torch.inference_mode()
def calibrate(
    original: Evaluator,
    windows: Sequence[Sequence[int]],
    layers: Mapping[str, Shapes],
) -> Iterator[tuple[str, QuantizedWeight]]:
    """Yields each matrix of `layers` in 4 bits. A stack is one matrix of all its experts' rows."""
    loaded = original.loaded
    device = loaded.kernels.device
    embed = original.decoder.vocabulary.embed
    residuals = [embed(original.batch(window).token_ids) for window in windows]
    for sublayer in original.decoder.sublayers:
        shapes = layers[sublayer.name]
        parts_by_source = defaultdict(list)
        for name, shape in shapes.items():
            for source, part in _sources_of(name, shape, loaded.config.tensor_names).items():
                parts_by_source[source].append((name, part))
        hessians = {
            source: Hessian(shapes[parts[0][0]][-1], device)
            for source, parts in parts_by_source.items()
        }
        _run_sublayer(original, sublayer, windows, residuals, hessians)

        quantized = defaultdict(list)
        for source, parts in parts_by_source.items():
            if not hessians[source].is_finite:
                problem = f"the activations of {sublayer.name} are not finite"
                raise loaded.checkpoint.files.fault(f"{problem}, so its weights may be damaged")
            feedback = hessians.pop(source).factor()
            for name, part in parts:
                weight = loaded.parts.weights.read(name, shapes[name], part).flatten(0, -2)
                weight = weight.to(device, loaded.dtype)
                quantized[name].append(quantize_with_feedback(weight, feedback))
        for name, pieces in quantized.items():
            [whole] = concat_outputs(pieces)
            yield name, cast(QuantizedWeight, whole)


def _sources_of(name: str, shape: tuple[int, ...], names: TensorNames) -> dict[str, range]:
    """Names the activations that a tensor multiplies, each with its part of the first dimension.

    All experts share the Hessian of the sublayer's input. A Hessian for each would take gigabytes,
    and would rest on few tokens.
    """
    whole = range(shape[0])
    is_after_heads = name.endswith((".o_proj.weight", ".out_proj.weight"))
    if not is_after_heads and not is_down_projection(name, names):
        return {_INPUT: whole}
    if len(shape) == 3:
        return {str(expert): range(expert, expert + 1) for expert in whole}
    expert = re.search(r"\.experts\.(\d+)\.", name)
    return {expert[1] if expert else _INNER: whole}


def _run_sublayer(
    original: Evaluator,
    sublayer: Sublayer,
    windows: Sequence[Sequence[int]],
    residuals: list[Tensor],
    hessians: Mapping[str, Hessian],
) -> None:
    """Adds the sublayer's output to each residual, and its activations to their Hessians."""
    recorder = _ActivationRecorder(original, sublayer.module)
    recorded_sublayer = sublayer._replace(module=cast(FeedForward, recorder))
    for start in range(0, len(windows), _WINDOWS_PER_TURN):
        turn = slice(start, start + _WINDOWS_PER_TURN)
        activations = defaultdict(list)
        with one_torch_thread():
            for window, residual in zip(windows[turn], residuals[turn], strict=True):
                batch = original.batch(window)
                update = original.decoder.run([recorded_sublayer], residual, None, batch)
                assert update is not None
                residual.add_(update, alpha=original.decoder.update_scale)
                activations[_INPUT].append(recorder.input)
                # Later norms divide an error by the size of its token's residual. Without this, a
                # window's first token, whose activations are huge, would outweigh all the others.
                sizes = residual.norm(dim=1, keepdim=True).clamp_(min=_SMALLEST_RESIDUAL)
                for source, (rows, inner) in recorder.inner.items():
                    activations[source].append(inner / sizes[rows])
        for source in hessians.keys() & activations.keys():
            hessians[source].add(torch.cat(activations[source]))


class _ActivationRecorder:
    """Stands in for a sublayer's module, and keeps the activations that its matrices multiply."""

    def __init__(
        self, original: Evaluator, module: TokenMixer | FeedForward | MixtureOfExperts
    ) -> None:
        self._kernels = original.loaded.kernels
        self._activation = original.loaded.config.activation
        self._module = module
        # These describe the last call. Inner activations are by source, with their tokens' rows.
        self.input = torch.empty(0)
        self.inner: dict[str, tuple[Tensor | slice, Tensor]] = {}

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        module = self._module
        self.input = x
        self.inner = {}
        if isinstance(module, MixtureOfExperts):
            self._record_experts(module, x)
            if module.shared:
                self.inner[_INNER] = slice(None), module.shared.gate_up(x, batch)
            return module(x, batch)
        if isinstance(module, Attention):
            self.input = x.to(torch.float32, copy=True)
            self.input[0] *= math.sqrt(1 + _SINK_WEIGHT * len(x))
        if isinstance(module, TokenMixer):
            inner = module.run_heads(x, batch)
            project = module.output
        else:
            inner = module.gate_up(x, batch)
            project = module.down
        self.inner[_INNER] = slice(None), inner
        return project(inner, batch)

    def _record_experts(self, module: MixtureOfExperts, x: Tensor) -> None:
        weights, expert_ids = module.route(x)
        for expert in expert_ids.unique().tolist():
            rows, choices = (expert_ids == expert).nonzero(as_tuple=True)
            inner = self._kernels.linear(x[rows], module.weights.gate_ups[expert], self._activation)
            # An expert's error reaches the output times the token's weight for that expert.
            self.inner[str(expert)] = rows, inner * weights[rows, choices, None]
