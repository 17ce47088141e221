"""`nanoserve quantize`: keeps the sensitive layers, writes the rest as int8, reports the cost."""

import argparse
import math
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from tqdm import tqdm

from nanoserve.cli.calibration_text import Windows, read_windows, sample_windows
from nanoserve.cli.parser import QUANTIZE_SETTINGS
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.huggingface import weight_files
from nanoserve.worker.loading.readers.safetensors_weights import SafetensorsWeights
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config
from nanoserve.worker.quantization.int8_export import is_expert, write_int8
from nanoserve.worker.quantization.sensitivity import (
    VOCABULARY,
    WINDOW,
    Reader,
    compare,
    layer_harms,
)

_SETTINGS = "model", *QUANTIZE_SETTINGS


def run_quantize(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.keep <= 1:
        raise _refusal(f"--keep is {arguments.keep}, and must be a share from 0 to 1")
    if min(counts := (arguments.calibration_tokens, arguments.evaluation_tokens)) < 2:
        raise _refusal("--calibration-tokens and --evaluation-tokens must be 2 or more")
    resolved = Settings.resolve("llm", {name: getattr(arguments, name) for name in _SETTINGS})
    given = {name: getattr(resolved, name) for name in _SETTINGS}  # other variables are for serving
    settings = Settings.resolve("llm", given, environ={})
    checkpoint = open_checkpoint(settings.model, settings.revision)
    config = _check_model(checkpoint)
    tokenizer = Tokenizer(checkpoint.read_text_assets(config.vocab_size))
    paths = weight_files(checkpoint.files)
    size = min(WINDOW, config.max_positions - 1)

    with _whole_or_absent(arguments.output) as folder:
        if arguments.calibration:
            calibration, evaluation = read_windows(arguments.calibration, tokenizer, counts, size)
        else:
            calibration, evaluation = sample_windows(settings, tokenizer, counts, size)
        if (highest := max(map(max, calibration + evaluation))) >= config.vocab_size:
            raise checkpoint.files.fault(
                f"tokenizer.json gives the id {highest}, which the model lacks"
            )
        original = Reader(settings)
        layers, shapes = _layers(original), SafetensorsWeights(checkpoint.files, paths).shapes
        sizes = {k: sum(math.prod(shapes[name]) for name in names) for k, names in layers.items()}
        budget = arguments.keep * sum(sizes.values())
        fitting = [k for k in layers if sizes[k] <= budget and not any(map(is_expert, layers[k]))]
        harms = _measure(original, settings, calibration, fitting) if fitting else {}
        kept = choose_layers(harms, sizes, budget)
        rounded = {name for layer, names in layers.items() if layer not in kept for name in names}
        write_int8(original.loaded, rounded, folder)
        written = Reader(replace(settings, model=str(folder), revision=None))
        result = compare(original, written, evaluation)
        files = paths, folder.glob("*.safetensors")
        before, after = (sum(path.stat().st_size for path in each) / 2**20 for each in files)

    share = sum(sizes[layer] for layer in kept) / sum(sizes.values())
    print(f"kept unrounded   {len(kept)} of {len(layers)} layers, {share:.1%} of the weights")
    for layer in kept:
        print(f"  {layer}: KL divergence {harms[layer]:.5f} if it alone is rounded")
    print(f"size             {before:,.1f} MiB to {after:,.1f} MiB ({after / before:.1%})")
    print(f"evaluated on     {result.num_tokens:,} tokens, none of them used for calibration")
    before, after = result.original_perplexity, result.perplexity
    print(f"perplexity       {before:.3f} to {after:.3f} ({after / before - 1:+.2%})")
    print(f"KL divergence    {result.kl_divergence:.5f} nats a token")
    print(f"top-1 agreement  {result.top_1_agreement:.1%}")


def choose_layers(harms: dict[str, float], sizes: dict[str, int], budget: float) -> list[str]:
    """Those that spare the most harm for their size, as far as they fit."""
    kept = []
    for layer in sorted(harms, key=lambda layer: -harms[layer] / sizes[layer]):
        if sizes[layer] <= budget:
            kept.append(layer)
            budget -= sizes[layer]
    return kept


def _check_model(checkpoint: Checkpoint) -> ModelConfig:
    config = load_config(checkpoint)
    if checkpoint.read_quantization() is not None:
        raise checkpoint.files.fault("it is quantized already", Reason.UNSUPPORTED_MODEL)
    if not config.is_built_in:
        problem = "a plug-in's model cannot be written out; serve it with --quantization int8"
        raise checkpoint.files.fault(problem, Reason.UNSUPPORTED_MODEL)
    return config


def _layers(reader: Reader) -> dict[str, list[str]]:
    """Each layer's tensors that may be rounded."""
    layers: dict[str, list[str]] = {VOCABULARY: [], **{b.name: [] for b in reader.model.blocks}}
    for name in reader.loaded.parts.matrix_names:
        if not name.endswith(".gate.weight"):  # which chooses the experts
            layers[next((k for k in layers if name.startswith(f"{k}.")), VOCABULARY)].append(name)
    return layers


def _measure(
    original: Reader, settings: Settings, windows: Windows, layers: list[str]
) -> dict[str, float]:
    rounded, sums = Reader(replace(settings, quantization="int8")), defaultdict[str, float](float)
    total = len(windows) * len(layers)
    trials = (trial for each in windows for trial in layer_harms(original, rounded, each, layers))
    for layer, harm in tqdm(trials, "Rounding each layer alone", total, disable=None):
        sums[layer] += harm / len(windows)
    return sums


@contextmanager
def _whole_or_absent(target: Path) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `target` in one step."""
    shown, target = quote(str(target)), Path(os.path.realpath(target))
    draft = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise _refusal(f"{shown} exists already; name a new or an empty folder")
        if target == Path.cwd() or target.is_mount():
            raise _refusal(f"{shown} cannot be replaced in one step; name a folder inside it")
        draft.mkdir(parents=True)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        for path in *draft.iterdir(), draft:
            if path.is_file():  # safetensors makes its files private, whatever the umask
                path.chmod(draft.stat().st_mode & 0o666)
            os.fsync(descriptor := os.open(path, os.O_RDONLY))
            os.close(descriptor)
        draft.rename(target)  # fails if something has come to be there meanwhile
    except (OSError, SafetensorError) as error:
        raise NanoserveError(
            Reason.BAD_FILE, f"cannot write {shown}: {first_line(error)}"
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _refusal(message: str) -> NanoserveError:
    return NanoserveError(Reason.INVALID_SETTING, message)
