"""`nanoserve quantize`: writes an int8 copy of a model, and reports the loss in accuracy.

It measures each layer's sensitivity: the KL divergence that results from quantizing that layer
alone. The most sensitive layers stay unquantized. A layer here is an attention, a feed-forward, or
the embedding together with the output head.
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError
from tqdm import tqdm

from nanoserve.cli.calibration_text import Windows, generate_windows, read_windows
from nanoserve.cli.output_files import atomic_folder
from nanoserve.cli.parser import QUANTIZE_SETTINGS
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.huggingface import HuggingFaceCheckpoint, weight_files
from nanoserve.worker.loading.readers.safetensors_weights import SafetensorsWeights
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config
from nanoserve.worker.quantization.int8_export import is_expert, write_int8
from nanoserve.worker.quantization.sensitivity import (
    VOCABULARY,
    WINDOW,
    Comparison,
    Evaluator,
    compare,
    layer_divergences,
)

_SETTING_NAMES = "model", *QUANTIZE_SETTINGS


@dataclass(frozen=True)
class _LayerChoice:
    """Which layers stay unquantized. The dicts are keyed by the layer's name."""

    tensor_names: dict[str, list[str]]
    sizes: dict[str, int]  # the number of weights
    sensitivities: dict[str, float]  # only of the layers that could be kept
    kept: list[str]

    def tensors_to_quantize(self) -> set[str]:
        names: set[str] = set()
        for layer, tensor_names in self.tensor_names.items():
            if layer not in self.kept:
                names.update(tensor_names)
        return names


def run_quantize(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    settings = _resolve_settings(arguments)
    checkpoint = open_checkpoint(settings.model, settings.revision)
    config = _check_model(checkpoint)
    tokenizer = Tokenizer(checkpoint.read_text_assets(config.vocab_size))
    paths = weight_files(checkpoint.files)

    with _output_folder(arguments.output) as folder:
        calibration, evaluation = _load_texts(arguments, settings, config, tokenizer)
        highest_id = max(max(window) for window in calibration + evaluation)
        if highest_id >= config.vocab_size:
            problem = f"tokenizer.json gives the id {highest_id}, which the model lacks"
            raise checkpoint.files.fault(problem)
        original = Evaluator(settings)
        shapes = SafetensorsWeights(checkpoint.files, paths).shapes
        choice = _choose_layers(original, settings, shapes, calibration, arguments.keep)
        write_int8(original.loaded, choice.tensors_to_quantize(), folder)
        # Evaluate the files that were written, and not a copy in memory.
        written = Evaluator(replace(settings, model=str(folder), revision=None))
        comparison = compare(original, written, evaluation)
        original_mib = _size_in_mib(paths)
        written_mib = _size_in_mib(folder.glob("*.safetensors"))
    _print_report(choice, original_mib, written_mib, comparison)


def _check_flags(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.keep <= 1:
        message = f"--keep is {arguments.keep}, and must be a share from 0 to 1"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    if arguments.calibration_tokens < 2 or arguments.evaluation_tokens < 2:
        message = "--calibration-tokens and --evaluation-tokens must be 2 or more"
        raise NanoserveError(Reason.INVALID_SETTING, message)


def _resolve_settings(arguments: argparse.Namespace) -> Settings:
    """Uses only this command's settings. The user's other variables are meant for serving."""
    resolved = Settings.resolve("llm", {name: getattr(arguments, name) for name in _SETTING_NAMES})
    own_settings = {name: getattr(resolved, name) for name in _SETTING_NAMES}
    return Settings.resolve("llm", own_settings, environ={})


def _check_model(checkpoint: Checkpoint) -> ModelConfig:
    config = load_config(checkpoint)
    if config.is_built_in and checkpoint.read_quantization() is None:
        checkpoint.download()  # Only the weights show a quantization that config.json leaves out.
    if checkpoint.read_quantization() is not None:
        raise checkpoint.files.fault("it is quantized already", Reason.UNSUPPORTED_MODEL)
    if not isinstance(checkpoint, HuggingFaceCheckpoint):
        problem = "only safetensors can be written out; serve a GGUF file with --quantization"
        raise checkpoint.files.fault(problem, Reason.UNSUPPORTED_MODEL)
    if not config.is_built_in:
        problem = "a plug-in's model cannot be written out; serve it with --quantization int8"
        raise checkpoint.files.fault(problem, Reason.UNSUPPORTED_MODEL)
    return config


@contextmanager
def _output_folder(target: Path) -> Iterator[Path]:
    try:
        with atomic_folder(target) as folder:
            yield folder
    except (OSError, SafetensorError) as error:
        message = f"cannot write {quote(str(target))}: {first_line(error)}"
        raise NanoserveError(Reason.BAD_FILE, message) from error


def _load_texts(
    arguments: argparse.Namespace, settings: Settings, config: ModelConfig, tokenizer: Tokenizer
) -> list[Windows]:
    """Returns the calibration text and the evaluation text."""
    token_counts = arguments.calibration_tokens, arguments.evaluation_tokens
    window_size = min(WINDOW, config.max_positions - 1)
    if arguments.calibration:
        return read_windows(arguments.calibration, tokenizer, token_counts, window_size)
    return generate_windows(settings, tokenizer, token_counts, window_size)


def _choose_layers(
    original: Evaluator,
    settings: Settings,
    shapes: dict[str, tuple[int, ...]],
    calibration: Windows,
    share_to_keep: float,
) -> _LayerChoice:
    """Keeps the layers with the highest sensitivity for their size, while they fit the budget."""
    tensor_names = _quantizable_tensors(original)
    sizes = {
        layer: sum(math.prod(shapes[name]) for name in names)
        for layer, names in tensor_names.items()
    }
    budget = share_to_keep * sum(sizes.values())

    candidates = []
    for layer, names in tensor_names.items():
        # Experts are always quantized, because transformers cannot load a mix.
        has_experts = any(is_expert(name) for name in names)
        if sizes[layer] <= budget and not has_experts:
            candidates.append(layer)
    sensitivities = _measure_sensitivities(original, settings, calibration, candidates)

    kept = []
    for layer in sorted(sensitivities, key=lambda layer: -sensitivities[layer] / sizes[layer]):
        if sizes[layer] <= budget:
            kept.append(layer)
            budget -= sizes[layer]
    return _LayerChoice(tensor_names, sizes, sensitivities, kept)


def _quantizable_tensors(original: Evaluator) -> dict[str, list[str]]:
    """The names of the matrices that may be quantized, by layer."""
    layers = [VOCABULARY, *(block.name for block in original.model.sublayers)]
    tensor_names: dict[str, list[str]] = {layer: [] for layer in layers}
    for name in original.loaded.parts.matrix_names:
        if name.endswith(".gate.weight"):  # the gate that routes tokens to experts stays exact
            continue
        owner = next((layer for layer in layers if name.startswith(f"{layer}.")), VOCABULARY)
        tensor_names[owner].append(name)
    return tensor_names


def _measure_sensitivities(
    original: Evaluator, settings: Settings, windows: Windows, layers: list[str]
) -> dict[str, float]:
    """Returns each layer's sensitivity, as the mean over the windows."""
    if not layers:
        return {}
    quantized = Evaluator(replace(settings, quantization="int8"))
    means = dict.fromkeys(layers, 0.0)
    total = len(windows) * len(layers)
    with tqdm(desc="Quantizing each layer alone", total=total, disable=None) as progress:
        for window in windows:
            for layer, divergence in layer_divergences(original, quantized, window, layers):
                means[layer] += divergence / len(windows)
                progress.update()
    return means


def _size_in_mib(paths: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in paths) / 2**20


def _print_report(
    choice: _LayerChoice, original_mib: float, written_mib: float, comparison: Comparison
) -> None:
    kept_share = sum(choice.sizes[layer] for layer in choice.kept) / sum(choice.sizes.values())
    kept_count = f"{len(choice.kept)} of {len(choice.sizes)} layers"
    print(f"not quantized    {kept_count}, {kept_share:.1%} of the weights")
    for layer in choice.kept:
        divergence = choice.sensitivities[layer]
        print(f"  {layer}: KL divergence {divergence:.5f} if it alone is quantized")
    size_ratio = written_mib / original_mib
    print(f"size             {original_mib:,.1f} MiB to {written_mib:,.1f} MiB ({size_ratio:.1%})")
    print(f"evaluated on     {comparison.num_tokens:,} tokens, none of them used for calibration")
    before = comparison.original_perplexity
    after = comparison.perplexity
    print(f"perplexity       {before:.3f} to {after:.3f} ({after / before - 1:+.2%})")
    print(f"KL divergence    {comparison.kl_divergence:.5f} nats a token")
    print(f"top-1 agreement  {comparison.top_1_agreement:.1%}")
