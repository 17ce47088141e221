"""`nanoserve quantize`: writes an 8-bit or 4-bit copy of a model, and reports the accuracy lost."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from nanoserve.cli.calibration_text import Windows, generate_windows, read_windows
from nanoserve.cli.output_files import atomic_folder
from nanoserve.cli.parser import QUANTIZE_DEFAULTS, QUANTIZE_SETTINGS
from nanoserve.cli.setting_flags import given_keywords
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.huggingface import HuggingFaceCheckpoint, weight_files
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config
from nanoserve.worker.quantization.export import keeps_experts_stacked
from nanoserve.worker.quantization.recipes import (
    KeptParts,
    can_calibrate,
    write_int4,
    write_int8,
    write_without_calibration,
)
from nanoserve.worker.quantization.sensitivity import WINDOW, Comparison, Evaluator, compare

_SETTING_NAMES = "model", *QUANTIZE_SETTINGS
# With 4 bits, one in this many calibration tokens is set aside to measure the sensitivities. On the
# tokens that a matrix was fitted to, its errors would look smaller than they are.
_TOKENS_PER_HELD_OUT_TOKEN = 32


def run_quantize(arguments: argparse.Namespace) -> None:
    asks_to_keep = bool(arguments.keep)
    for name, default in QUANTIZE_DEFAULTS[arguments.bits].items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    _check_flags(arguments)
    settings = _resolve_settings(arguments)
    checkpoint = open_checkpoint(settings.model, settings.revision)
    config = _check_model(checkpoint, arguments.bits)
    calibrates = can_calibrate(config)
    if not calibrates:
        _check_needs_no_calibration(checkpoint, config, arguments.bits, asks_to_keep)
        arguments.calibration_tokens = 0
    tokenizer = Tokenizer(checkpoint.read_text_assets(config.vocab_size))
    paths = weight_files(checkpoint.files)

    with _output_folder(arguments.output) as folder:
        fitting, measuring, evaluation = _load_texts(arguments, settings, config, tokenizer)
        highest_id = max(max(window) for window in fitting + measuring + evaluation)
        if highest_id >= config.vocab_size:
            problem = f"tokenizer.json gives the id {highest_id}, which the model lacks"
            raise checkpoint.files.fault(problem)
        original = Evaluator(settings)
        kept = None
        if not calibrates:
            write_without_calibration(original.loaded, folder)
        elif arguments.bits == 4:
            kept = write_int4(original, fitting, measuring, arguments.keep, folder)
        else:
            kept = write_int8(original, measuring, arguments.keep, folder)
        # Evaluate the files that were written, and not a copy in memory.
        comparison = compare(original, original.open_copy(folder), evaluation)
        original_mib = _size_in_mib(paths)
        written_mib = _size_in_mib(folder.glob("*.safetensors"))
    if kept:
        _print_kept(kept, arguments.bits)
    _print_comparison(original_mib, written_mib, comparison)
    if keeps_experts_stacked(original.loaded):
        print("note             transformers cannot load this copy, whose experts are stacked")


def _check_flags(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.keep <= 1:
        message = f"--keep is {arguments.keep}, and must be a share from 0 to 1"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    if arguments.calibration_tokens < 2 or arguments.evaluation_tokens < 2:
        message = "--calibration-tokens and --evaluation-tokens must be 2 or more"
        raise NanoserveError(Reason.INVALID_SETTING, message)


def _resolve_settings(arguments: argparse.Namespace) -> Settings:
    """Uses only this command's settings. The user's other variables are meant for serving."""
    resolved = Settings.resolve("llm", {"model": arguments.model, **given_keywords(arguments)})
    own_settings = {name: getattr(resolved, name) for name in _SETTING_NAMES}
    return Settings.resolve("llm", own_settings, environ={})


def _check_model(checkpoint: Checkpoint, bits: int) -> ModelConfig:
    config = load_config(checkpoint)
    if config.pooling:
        advice = f"serve it with --quantization int{bits}"
        problem = f"a model that embeds or reranks cannot be written out; {advice}"
        raise checkpoint.files.fault(problem, Reason.UNSUPPORTED_MODEL)
    if config.implementation != "plug-in" and checkpoint.read_quantization() is None:
        checkpoint.download()  # Only the weights show a quantization that config.json leaves out.
    if checkpoint.read_quantization() is not None:
        raise checkpoint.files.fault("it is quantized already", Reason.UNSUPPORTED_MODEL)
    if not isinstance(checkpoint, HuggingFaceCheckpoint):
        problem = "only safetensors can be written out; serve a GGUF file with --quantization"
        raise checkpoint.files.fault(problem, Reason.UNSUPPORTED_MODEL)
    if config.implementation == "plug-in":
        problem = f"a plug-in's model cannot be written out; serve it with --quantization int{bits}"
        raise checkpoint.files.fault(problem, Reason.UNSUPPORTED_MODEL)
    return config


def _check_needs_no_calibration(
    checkpoint: Checkpoint, config: ModelConfig, bits: int, asks_to_keep: bool
) -> None:
    if bits == 4:
        flag = "--bits 4"
        advice = "use --bits 8, or serve it with --quantization int4"
    elif asks_to_keep:
        flag = "--keep"
        advice = "leave it out"
    else:
        return
    problem = f"{flag} needs the native decoder, and this model runs on the transformers back end"
    if config.is_built_in:
        problem = f"{flag} needs calibration, which this family's layers do not support"
    raise checkpoint.files.fault(f"{problem}; {advice}", Reason.UNSUPPORTED_MODEL)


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
    """Returns three texts: to fit 4-bit codes, to measure sensitivities, and to evaluate."""
    num_tokens = arguments.calibration_tokens
    num_to_measure = num_tokens
    if arguments.bits == 4:
        num_to_measure = max(num_tokens // _TOKENS_PER_HELD_OUT_TOKEN, 2)
    token_counts = num_tokens - num_to_measure, num_to_measure, arguments.evaluation_tokens
    window_size = min(WINDOW, config.max_positions - 1)
    if arguments.calibration:
        return read_windows(arguments.calibration, tokenizer, token_counts, window_size)
    return generate_windows(settings, tokenizer, token_counts, window_size)


def _size_in_mib(paths: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in paths) / 2**20


def _print_kept(kept: KeptParts, bits: int) -> None:
    count = f"{kept.num_kept} of {kept.num_parts}"
    if bits == 4:
        print(f"kept in 8 bits   {count} matrices, {kept.share:.1%} of the weights")
    else:
        print(f"not quantized    {count} layers, {kept.share:.1%} of the weights")
    for name, divergence in kept.sensitivities.items():
        alone = "has 4 bits" if bits == 4 else "is quantized"
        print(f"  {name}: KL divergence {divergence:.5f} if it alone {alone}")


def _print_comparison(original_mib: float, written_mib: float, comparison: Comparison) -> None:
    size_ratio = written_mib / original_mib
    print(f"size             {original_mib:,.1f} MiB to {written_mib:,.1f} MiB ({size_ratio:.1%})")
    print(f"evaluated on     {comparison.num_tokens:,} tokens, none of them used for calibration")
    before = comparison.original_perplexity
    after = comparison.perplexity
    print(f"perplexity       {before:.3f} to {after:.3f} ({after / before - 1:+.2%})")
    print(f"KL divergence    {comparison.kl_divergence:.5f} nats a token")
    print(f"top-1 agreement  {comparison.top_1_agreement:.1%}")
