"""Decides how many bits each matrix of a model gets, and writes the checkpoint.

A part's sensitivity is the KL divergence that results from quantizing that part alone. The parts
with the highest sensitivity for their size keep more bits. A layer here is an attention, a
feed-forward, or the embedding together with the LM head.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from nanoserve.common.errors import Reason
from nanoserve.kernels.rounding import INT4_GROUP_SIZE
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.decoder import Decoder
from nanoserve.worker.models.naming import DELTA_NET_GATES, TensorNames
from nanoserve.worker.models.registry import import_named
from nanoserve.worker.quantization.calibration import calibrate
from nanoserve.worker.quantization.compressed_format import StoredMatrix, store_int4
from nanoserve.worker.quantization.export import write_checkpoint
from nanoserve.worker.quantization.matrices import (
    VOCABULARY,
    Shapes,
    is_down_projection,
    is_expert,
    matrices_by_layer,
    plain_modules,
)
from nanoserve.worker.quantization.sensitivity import Evaluator, layer_divergences

_Windows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class KeptParts:
    """The layers or the matrices that got more bits than the others."""

    num_kept: int
    num_parts: int  # with those that were not kept
    share: float  # of the weights
    sensitivities: dict[str, float]  # by name, for those that were kept because of it


def can_calibrate(config: ModelConfig) -> bool:
    """Calibration runs a native decoder one sublayer at a time, and rewrites its matrices' rows.

    Gemma 4's layers are no such sublayers, and gpt-oss stores its experts by columns.
    """
    has_sublayers = config.is_built_in and issubclass(import_named(config.model_class), Decoder)
    return has_sublayers and not config.tensor_names.has_transposed_experts


def write_int8(
    original: Evaluator, windows: _Windows, share_to_keep: float, folder: Path
) -> KeptParts:
    """Rounds to nearest, and leaves the most sensitive layers unquantized."""
    layers = matrices_by_layer(original.loaded, original.decoder)
    sizes = {layer: _count_weights(shapes) for layer, shapes in layers.items()}
    budget = share_to_keep * sum(sizes.values())
    # Experts are always quantized, because transformers cannot load a mix.
    candidates = [
        layer
        for layer, shapes in layers.items()
        if sizes[layer] <= budget and not _experts_among(shapes)
    ]
    kept = {}
    if candidates:
        quantized = Evaluator(replace(original.settings, quantization="int8"))
        sensitivities = _measure_sensitivities(original, quantized, windows, candidates)
        del quantized  # Writing needs its memory.
        kept = _most_sensitive(sensitivities, sizes, budget)

    names = {name for layer, shapes in layers.items() if layer not in kept for name in shapes}
    write_checkpoint(original.loaded, names, {}, folder)
    share = sum(sizes[layer] for layer in kept) / sum(sizes.values())
    return KeptParts(len(kept), len(layers), share, kept)


def write_without_calibration(original: LoadedModel, folder: Path) -> None:
    """Rounds the linear layers and experts to int8, for a model that cannot be calibrated."""
    shapes = original.parts.weights.stored_shapes()
    matrices = {name: shapes[name] for name in original.parts.matrix_names}
    experts = _experts_among(matrices)
    if original.config.is_built_in:
        modules = plain_modules(original.config, matrices)
        if original.config.tensor_names.has_transposed_experts:
            experts = set()
    else:
        # It imports transformers' models, which the other recipes do without.
        from nanoserve.worker.quantization.transformers_modules import linear_modules

        modules = linear_modules(original)
    if not modules and not experts:
        problem = "compressed-tensors cannot store any of its layers"
        advice = "serve it with --quantization int8"
        raise original.checkpoint.files.fault(f"{problem}; {advice}", Reason.UNSUPPORTED_MODEL)
    write_checkpoint(original, modules.keys() | experts, {}, folder, modules)


def write_int4(
    original: Evaluator, fitting: _Windows, measuring: _Windows, share_to_keep: float, folder: Path
) -> KeptParts:
    """Calibrates on `fitting`, and keeps 8 bits for what is most sensitive on `measuring`.

    The vocabulary always has 8 bits, because its errors go straight into the logits.
    """
    layers = matrices_by_layer(original.loaded, original.decoder)
    all_shapes = {name: shape for shapes in layers.values() for name, shape in shapes.items()}
    sizes = {name: math.prod(shape) for name, shape in all_shapes.items()}
    int4_shapes = _fit_for_int4(all_shapes, layers[VOCABULARY])
    if not int4_shapes:
        problem = f"the widths of its layers are not multiples of {INT4_GROUP_SIZE}"
        advice = "use --bits 8, or serve it with --quantization int4"
        raise original.loaded.checkpoint.files.fault(
            f"{problem}; {advice}", Reason.UNSUPPORTED_MODEL
        )

    int4_matrices = {}
    int4_layers = {
        layer: {name: shape for name, shape in shapes.items() if name in int4_shapes}
        for layer, shapes in layers.items()
    }
    total = _count_weights(int4_shapes)
    with tqdm(desc="Calibrating", total=total, unit_scale=True, disable=None) as progress:
        for name, weight in calibrate(original, fitting, int4_layers):
            int4_matrices[name] = store_int4(weight)
            progress.update(sizes[name])

    budget = share_to_keep * sum(sizes.values())
    tensor_names = original.loaded.config.tensor_names
    candidates = {
        name: matrix
        for name, matrix in int4_matrices.items()
        if _is_sensitive(name, all_shapes[name], tensor_names) and sizes[name] <= budget
    }
    sensitivities = _measure_int4_matrices(original, measuring, layers, candidates, folder)
    kept = _most_sensitive(sensitivities, sizes, budget)
    for name in kept:
        del int4_matrices[name]

    write_checkpoint(original.loaded, sizes, int4_matrices, folder)
    int8_sizes = [size for name, size in sizes.items() if name not in int4_matrices]
    return KeptParts(len(int8_sizes), len(sizes), sum(int8_sizes) / sum(sizes.values()), kept)


def _experts_among(shapes: Shapes) -> set[str]:
    return {name for name, shape in shapes.items() if is_expert(name, shape)}


def _is_sensitive(name: str, shape: tuple[int, ...], names: TensorNames) -> bool:
    """Whether a matrix is of a kind that loses the most in 4 bits. A layer has one at most.

    Only these are measured, and may keep 8 bits. Measuring all would take three times as long.
    """
    has_values = name.endswith((".v_proj.weight", ".qkv_proj.weight"))
    return has_values or (is_down_projection(name, names) and not is_expert(name, shape))


def _fit_for_int4(shapes: Shapes, vocabulary: Collection[str]) -> Shapes:
    """The format has only whole groups, and all experts must be stored alike."""
    unfit = {name for name, shape in shapes.items() if shape[-1] % INT4_GROUP_SIZE}
    experts = _experts_among(shapes)
    if unfit & experts:
        unfit |= experts
    unfit.update(vocabulary)
    unfit.update(name for name in shapes if name.endswith(DELTA_NET_GATES))
    return {name: shape for name, shape in shapes.items() if name not in unfit}


def _measure_int4_matrices(
    original: Evaluator,
    windows: _Windows,
    layers: Mapping[str, Shapes],
    matrices: Mapping[str, StoredMatrix],
    folder: Path,
) -> dict[str, float]:
    """Returns the sensitivity of each of `matrices`, of which a layer may have only one.

    It is that of its layer, in a trial checkpoint whose other matrices have 8 bits.
    """
    if not matrices:
        return {}
    name_by_layer = {layer: name for layer in layers for name in layers[layer] if name in matrices}
    all_names = {name for shapes in layers.values() for name in shapes}
    with TemporaryDirectory(dir=folder) as trial:
        write_checkpoint(original.loaded, all_names, matrices, Path(trial))
        quantized = original.open_copy(Path(trial))
        by_layer = _measure_sensitivities(original, quantized, windows, name_by_layer)
        del quantized  # On NFS, files that are still mapped keep their folder from being removed.
    return {name_by_layer[layer]: sensitivity for layer, sensitivity in by_layer.items()}


def _measure_sensitivities(
    original: Evaluator, quantized: Evaluator, windows: _Windows, layers: Collection[str]
) -> dict[str, float]:
    """Returns each layer's sensitivity, as the mean over the windows."""
    means = dict.fromkeys(layers, 0.0)
    total = len(windows) * len(layers)
    with tqdm(desc="Quantizing each layer alone", total=total, disable=None) as progress:
        for window in windows:
            for layer, divergence in layer_divergences(original, quantized, window, layers):
                means[layer] += divergence / len(windows)
                progress.update()
    return means


def _most_sensitive(
    sensitivities: Mapping[str, float], sizes: Mapping[str, int], budget: float
) -> dict[str, float]:
    """Keeps the parts with the highest sensitivity for their size, while they fit the budget."""
    kept = {}
    for name in sorted(sensitivities, key=lambda name: -sensitivities[name] / sizes[name]):
        if sizes[name] <= budget:
            kept[name] = sensitivities[name]
            budget -= sizes[name]
    return kept


def _count_weights(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
