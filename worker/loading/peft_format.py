"""A LoRA adapter as PEFT saves it."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from nanoserve.common.config.adapter_files import CONFIG, WEIGHTS
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.worker.loading.config_fields import read, supported

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_VISION = re.compile(r"\b(vision_tower|multi_modal_projector)\.")
# These change what an adapter computes.
_REFUSED_OPTIONS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "alora_invocation_tokens", "arrow_config"),
)
# Most other ways of starting also change the base model's weights.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


class Factors(NamedTuple):
    """A module's weight grows by up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], in float32, scaled


def layer_key(module: str) -> str:
    """From the list of layers on. Checkpoints and adapters disagree on what stands before it."""
    found = re.search(r"\b\w+\.\d+\..+", module)
    return found[0] if found else module


def read_adapter(config: bytes, weights: bytes, layer_keys: Iterable[str]) -> dict[str, Factors]:
    """By `layer_key`. Those of the model tell whether the adapter is whole."""
    options, tensors = _read_options(config), _read_tensors(weights)
    factors = {}
    for module, pair in tensors.items():
        if _VISION.search(module):
            continue  # no text passes through it
        if len(pair) < 2:
            raise weights_fault(f"{quote(module)} has only lora_{next(iter(pair))}")
        try:
            rank, scale = _rank_and_scale(options, module)
        except (NanoserveError, re.error, OverflowError, RecursionError) as error:
            raise _config_fault(first_line(error)) from error
        down, up = pair["A"], pair["B"]
        if not down.shape[0] == up.shape[1] == rank:
            raise weights_fault(f"{quote(module)} has rank {len(down)}; {CONFIG} says {rank}")
        factors[layer_key(module)] = Factors(down, up.float() * scale)
    for key in layer_keys:
        if key not in factors and _is_targeted(options, key):
            raise weights_fault(f"{quote(key)} is missing, though {CONFIG} targets it")
    return factors


def weights_fault(problem: str) -> NanoserveError:
    return NanoserveError(Reason.BAD_ADAPTER, f"{WEIGHTS}: {problem}")


def _config_fault(problem: str) -> NanoserveError:
    return NanoserveError(Reason.BAD_ADAPTER, f"{CONFIG}: {problem}")


def _read_options(config: bytes) -> Mapping[str, Any]:
    try:
        options = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise _config_fault(f"it is not valid JSON: {first_line(error)}") from error
    if not isinstance(options, dict):
        raise _config_fault("it must hold a JSON object")
    try:
        supported("peft_type", options.get("peft_type"), "LORA")
        supported("bias", options.get("bias", "none"), "none")
        supported("init_lora_weights", options.get("init_lora_weights", True), *_PLAIN_STARTS)
    except NanoserveError as error:
        raise _config_fault(error.message) from None
    for name in filter(options.get, _REFUSED_OPTIONS):
        raise _config_fault(f"{name} is not supported")
    return options


def _read_tensors(weights: bytes) -> dict[str, dict[str, Tensor]]:
    try:
        stored = safetensors.torch.load(weights)
    except Exception as error:  # the library's own, or torch's on a type that it lacks
        raise weights_fault(f"it cannot be read: {first_line(error)}") from error
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(stored.items()):
        if not (match := _TENSOR_NAME.fullmatch(name)) or tensor.dim() != 2:
            raise weights_fault(f"{quote(name)} is not a layer's lora_A or lora_B")
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise weights_fault(f"{quote(name)} must hold finite floating-point numbers")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    if not pairs:
        raise weights_fault("it holds no tensor")
    return pairs


def _is_targeted(options: Mapping[str, Any], key: str) -> bool:
    """False also where only PEFT's own names for the modules could tell."""
    targets = options.get("target_modules")
    is_narrowed = options.get("layers_to_transform") is not None or options.get("exclude_modules")
    if is_narrowed or not isinstance(targets, list):
        return False
    return any(f".{key}".endswith(f".{layer_key(str(each))}") for each in targets)


def _rank_and_scale(options: Mapping[str, Any], module: str) -> tuple[int, float]:
    def own(patterns: str, usual: str, kind: type) -> Any:
        by_pattern = read(options, patterns, dict, {})
        key = next((k for k in by_pattern if re.fullmatch(rf"(.*\.)?({k})", module)), None)
        return read(options, usual, kind, 8) if key is None else read(by_pattern, key, kind)

    rank, alpha = own("rank_pattern", "r", int), own("alpha_pattern", "lora_alpha", float)
    return rank, alpha / (math.sqrt(rank) if read(options, "use_rslora", bool, False) else rank)
