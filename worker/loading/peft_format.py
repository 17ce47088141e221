"""Reads a LoRA adapter as PEFT saves it."""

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
from nanoserve.worker.loading.readers.safetensors_weights import OTHER_MODALITIES

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TABLE_NAME = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)?\.weight")
_ROOT = re.compile(r"^(model\.language_model|language_model\.model|language_model|model)\.")
# These options change what an adapter computes, in ways that our kernels do not follow.
_REFUSED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
)
# Most other values of init_lora_weights, such as PiSSA, also modify the base model's weights.
_SAFE_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"


class LoraFactors(NamedTuple):
    """What an adapter adds to one module's weight: up @ down."""

    down: Tensor  # lora_A: [LoRA rank, inputs]
    up: Tensor  # lora_B: [outputs, LoRA rank], in float32, with the adapter's scale applied

    @property
    def lora_rank(self) -> int:
        return len(self.down)


class PeftAdapter(NamedTuple):
    """An adapter's tensors, by `layer_key`."""

    factors: dict[str, LoraFactors]
    saved_weights: dict[str, Tensor]  # whole matrices, which PEFT loads over the model's own


def layer_key(module: str) -> str:
    """Cuts a module's name down to "layers.3.mlp.up_proj" or the like.

    Checkpoints and adapters disagree on the prefix before that, and so they do for a module
    outside the layers.
    """
    found = re.search(r"\b\w+\.\d+\..+", module)
    return found[0] if found else _ROOT.sub("", module)


def read_adapter(config: bytes, weights: bytes, layer_keys: Iterable[str]) -> PeftAdapter:
    """`layer_keys` are the model's own modules, which show whether the adapter lacks any."""
    options = _read_options(config)
    tensors, saved_weights = _read_tensors(weights)
    factors = {}
    for module, pair in tensors.items():
        if re.search(OTHER_MODALITIES, f"{module}."):
            continue  # text never passes through a vision or audio tower
        if layer_key(module) in factors:
            raise weights_fault(f"several of its modules end in {quote(layer_key(module))}")
        if len(pair) < 2:
            raise weights_fault(f"{quote(module)} has only lora_{next(iter(pair))}")
        try:
            lora_rank, scale = _lora_rank_and_scale(options, module)
        except (NanoserveError, re.error, OverflowError, RecursionError) as error:
            raise _config_fault(first_line(error)) from error
        down = pair["A"]
        up = pair["B"]
        if not down.shape[0] == up.shape[1] == lora_rank:
            raise weights_fault(f"{quote(module)} has rank {len(down)}; {CONFIG} says {lora_rank}")
        factors[layer_key(module)] = LoraFactors(down, up.float() * scale)
    for key in layer_keys:
        if key not in factors and _is_targeted(options, key):
            raise weights_fault(f"{quote(key)} is missing, though {CONFIG} targets it")
    return PeftAdapter(factors, saved_weights)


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
        supported(
            "init_lora_weights", options.get("init_lora_weights", True), *_SAFE_INITIALIZATIONS
        )
    except NanoserveError as error:
        raise _config_fault(error.message) from None
    for name in _REFUSED_OPTIONS:
        if options.get(name):
            raise _config_fault(f"{name} is not supported")
    return options


def _read_tensors(weights: bytes) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Returns each module's factors under "A" and "B", and the whole matrices by `layer_key`."""
    try:
        stored = safetensors.torch.load(weights)
    except Exception as error:  # the library's own, or torch's on a type that it lacks
        raise weights_fault(f"it cannot be read: {first_line(error)}") from error
    pairs: dict[str, dict[str, Tensor]] = {}
    saved_weights = {}
    for name, tensor in sorted(stored.items()):
        match = _TENSOR_NAME.fullmatch(name)
        if not match and tensor.dim() == 2 and (whole := _TABLE_NAME.fullmatch(name)):
            saved_weights[layer_key(whole[1])] = tensor
            continue
        if not match or tensor.dim() != 2:
            raise weights_fault(f"{quote(name)} is not a layer's lora_A or lora_B")
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise weights_fault(f"{quote(name)} must hold finite floating-point numbers")
        pairs.setdefault(match[1], {})[match[2] or match[3]] = tensor
    if not pairs:
        raise weights_fault("it holds no tensor")
    return pairs, saved_weights


def _is_targeted(options: Mapping[str, Any], key: str) -> bool:
    """Whether the config plainly targets the module.

    With a regular expression or a filter, only PEFT's full module names could tell, so it is False.
    """
    targets = options.get("target_modules")
    is_narrowed = options.get("layers_to_transform") is not None or options.get("exclude_modules")
    if is_narrowed or not isinstance(targets, list):
        return False
    return any(f".{key}".endswith(f".{layer_key(str(each))}") for each in targets)


def _lora_rank_and_scale(options: Mapping[str, Any], module: str) -> tuple[int, float]:
    def option(name: str, patterns_name: str, kind: type) -> Any:
        """The first pattern that matches the module overrides the option. PEFT's default is 8."""
        by_pattern = read(options, patterns_name, dict, {})
        for pattern in by_pattern:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return read(by_pattern, pattern, kind)
        return read(options, name, kind, 8)

    lora_rank = option("r", "rank_pattern", int)
    alpha = option("lora_alpha", "alpha_pattern", float)
    is_rank_stabilized = read(options, "use_rslora", bool, False)
    return lora_rank, alpha / (math.sqrt(lora_rank) if is_rank_stabilized else lora_rank)
