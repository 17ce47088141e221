"""Finds out how a checkpoint's safetensors are quantized, and chooses their reader.

To add a `quant_method`, write its reader in readers/ and add a function to `_METHODS`. A reader is
imported only when it is opened, because the config is also checked where torch is not loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.compressed_config import read_schemes
from nanoserve.worker.loading.config_fields import (
    Block,
    RawConfig,
    nested_text_config,
    read,
    read_block,
    read_values,
    refuse_if_set,
    supported,
)
from nanoserve.worker.loading.gptq_config import read_awq_blocks, read_gptq_options
from nanoserve.worker.loading.model_files import ModelFiles

if TYPE_CHECKING:
    from nanoserve.worker.loading.weights import Weights

_ADVICE = "use the unquantized model, with the setting quantization if it is too large"
_MODELOPT_TYPES = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


@dataclass(frozen=True)
class StoredQuantization:
    """What a checkpoint's config says about its quantized weights."""

    types: Sequence[str]  # Those of the codes, such as "int4" or "fp8".
    reader: str  # MODULE:CLASS in readers/
    options: object  # The reader's last argument.

    @property
    def name(self) -> str:
        return "+".join(sorted(set(self.types)))

    def open_weights(self, files: ModelFiles, paths: Sequence[Path]) -> "Weights":
        reader = resolve_name(f"nanoserve.worker.loading.readers.{self.reader}")
        weights: Weights = reader(files, paths, self.options)
        return weights


def quantization_in_config(files: ModelFiles, model_config: RawConfig) -> StoredQuantization | None:
    """Returns None if config.json names no quantization, and raises for one that we cannot read."""
    with _naming(files, "config.json: quantization_config"):
        # Checkpoints from 2024 have `compression_config`.
        older = model_config.get("compression_config") or {}
        nested = nested_text_config(model_config).get("quantization_config")
        config = read(model_config, "quantization_config", dict, nested or older)
        return _read_method(config, "modelopt" if "quant_algo" in config else None)


def quantization_in_own_file(files: ModelFiles, paths: Sequence[Path]) -> StoredQuantization | None:
    """Reads the file in which AutoGPTQ or ModelOpt put what others put in config.json.

    It is looked for only if the tensors in `paths` need it. Otherwise a float model in the hub's
    cache would need the network to learn that it has no such file.
    """
    last_parts = {name.rpartition(".")[2] for name in _tensor_names(paths)}
    if "qweight" in last_parts:
        filename, default_method = "quantize_config.json", "gptq"
    elif "weight_scale" in last_parts:
        filename, default_method = "hf_quant_config.json", "modelopt"
    else:
        return None
    config = files.read_json(filename)
    if not config:
        problem = f"config.json does not say how, and {filename} is missing"
        raise files.fault(f"the weights are quantized, but {problem}")
    with _naming(files, filename):
        return _read_method(config, default_method)


def _read_method(config: RawConfig, default: str | None) -> StoredQuantization | None:
    if not config:
        return None
    method = supported("quant_method", config.get("quant_method", default), *_METHODS)
    return _METHODS[method](config)


def _compressed_tensors(config: RawConfig) -> StoredQuantization | None:
    schemes = read_schemes(config)
    if not schemes:  # The config describes only activations or the KV cache.
        return None
    types = [scheme.name for scheme in schemes]
    return StoredQuantization(types, "compressed_tensors:CompressedWeights", schemes)


def _gptq(config: RawConfig) -> StoredQuantization:
    options = read_gptq_options(config)
    types = [f"int{bits}" for bits in options.widths]
    return StoredQuantization(types, "gptq:GptqWeights", options)


def _awq(config: RawConfig) -> StoredQuantization:
    return StoredQuantization(["int4"], "awq:AwqWeights", read_awq_blocks(config))


def _fp8(config: RawConfig) -> StoredQuantization:
    # GPTQModel writes these keys, and a `weight_scale_inv` that divides the codes.
    refuse_if_set(config, "weight_scale_semantics", "weight_scale_method")
    supported("fmt", config.get("fmt") or "e4m3", "e4m3")
    supported("expert_dtype", config.get("expert_dtype") or "fp8", "fp8")
    block = Block(128, 128)
    if config.get("weight_block_size") is not None:
        block = read_block(config, "weight_block_size")
    return StoredQuantization(["fp8"], "fp8:Fp8Weights", [block])


def _modelopt(config: RawConfig) -> StoredQuantization:
    config = read(config, "quantization", dict, config)
    variants = [config]
    if config.get("quant_algo") == "MIXED_PRECISION":
        variants = read_values(read(config, "quantized_layers", dict)) or variants
    types = []
    for variant in variants:
        algorithm = supported("quant_algo", variant.get("quant_algo"), *_MODELOPT_TYPES)
        refuse_if_set(variant, "pre_quant_scale")
        types.append(_MODELOPT_TYPES[algorithm])
    blocks = {Block(1, read(variant, "group_size", int, 16)) for variant in variants}
    return StoredQuantization(types, "modelopt:ModelOptWeights", blocks)


def _mxfp4(config: RawConfig) -> StoredQuantization:
    return StoredQuantization(["mxfp4"], "mxfp4:Mxfp4Weights", Block(1, 32))


_METHODS: dict[str, Callable[[RawConfig], StoredQuantization | None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _tensor_names(paths: Sequence[Path]) -> Iterator[str]:
    from safetensors import SafetensorError, safe_open

    for path in paths:
        # The reader reports a damaged file.
        with suppress(SafetensorError, OSError), safe_open(path, framework="numpy") as file:
            yield from file.keys()


@contextmanager
def _naming(files: ModelFiles, source: str) -> Iterator[None]:
    try:
        yield
    except NanoserveError as error:
        advice = f"; {_ADVICE}" if error.reason == Reason.UNSUPPORTED_MODEL else ""
        raise files.fault(f"{source}: {error}{advice}", error.reason) from None
