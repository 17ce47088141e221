"""Finds the code that runs an architecture: a plug-in, one of families/, or transformers."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.config_fields import CompleteConfig, RawConfig, read, supported
from nanoserve.worker.loading.pooling_config import PoolingConfig
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families import FAMILIES
from nanoserve.worker.models.families.pooling import describe_pooling_model, find_pooling_family

_ENTRY_POINTS = "nanoserve.models"
_VARIABLE = "_NANOSERVE_MODELS"  # carries registrations to the processes that this one starts
# transformers saves these model types under a family's architecture, with other tensor names.
_TYPES_WITH_OWN_NAMES = "exaone", "param2moe", "sarvam_moe"

_registered: dict[str, Callable[[RawConfig], ModelConfig]] = {}


def register_model(architecture: str, read_config: Callable[[RawConfig], ModelConfig]) -> None:
    """Serves checkpoints whose config.json names `architecture`, in place of any built-in family.

    `read_config` gets that file's content. Workers import it by name.
    """
    if not callable(read_config):
        message = f"read_config must be a function, not {quote(read_config)}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    _registered[architecture] = read_config


def registrations_for_children() -> dict[str, str]:
    """The environment variables that pass `register_model`'s plug-ins on to worker processes."""
    table = {name: _import_location(function) for name, function in _registered.items()}
    return {_VARIABLE: json.dumps(table)} if table else {}


def check_supported(checkpoint: Checkpoint, model_impl: str = "auto") -> None:
    """Refuses a config or a quantization that we lack, before any weights are downloaded.

    Parsing a config imports transformers, which takes seconds and much memory. So that is done
    here only if it may save a download.
    """
    raw = checkpoint.read_config()
    pooling = checkpoint.read_pooling()
    with _naming_the_file(checkpoint):
        if not checkpoint.files.has_local_weights():
            parse_config(raw, model_impl, pooling)
        elif pooling:
            _check_can_pool(raw, model_impl)
        else:
            _needs_transformers(raw, model_impl)
    checkpoint.read_quantization()


def load_config(checkpoint: Checkpoint, model_impl: str = "auto") -> ModelConfig:
    raw = checkpoint.read_config()
    pooling = checkpoint.read_pooling()
    with _naming_the_file(checkpoint):
        config = parse_config(raw, model_impl, pooling)
    checkpoint.read_quantization()
    return config


def parse_config(
    raw: RawConfig, model_impl: str = "auto", pooling: PoolingConfig | None = None
) -> ModelConfig:
    """A plug-in for the architecture comes before a built-in family, and transformers last."""
    if pooling:
        _check_can_pool(raw, model_impl)
        return describe_pooling_model(raw, _architecture(raw), pooling)
    if _needs_transformers(raw, model_impl):
        from nanoserve.worker.models.transformers_model.config import describe

        return describe(raw)
    architecture = _architecture(raw)
    inherited = _inherited()
    installed = _installed()
    if architecture in _registered:
        return _call_plug_in(_registered[architecture], raw)
    if architecture in inherited:
        name, folder = inherited[architecture]
        sys.path.append(folder)
        return _call_plug_in(import_named(name), raw)
    if architecture in installed:
        return _call_plug_in(import_named(installed[architecture]), raw)
    return FAMILIES[architecture](raw)


def import_named(name: str) -> Any:
    """Imports MODULE:NAME."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        advice = "a plug-in must be at the top level of a module that is not the main script"
        message = f"cannot import {quote(name)} ({first_line(error)}); {advice}"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message) from error


@contextmanager
def _naming_the_file(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except NanoserveError as error:
        problem = f"{checkpoint.config_name}: {error}"
        raise checkpoint.files.fault(problem, error.reason) from error.__cause__


def _architecture(raw: RawConfig) -> str:
    first = next(iter(read(raw, "architectures", list)), None)
    name = str(read({"architectures[0]": first}, "architectures[0]", str))
    if name in {**_installed(), **_inherited(), **_registered}:
        return name
    # Early conversions spell a family in another case, as in LLaMAForCausalLM.
    return next((family for family in FAMILIES if family.lower() == name.lower()), name)


def _needs_transformers(raw: RawConfig, model_impl: str) -> bool:
    """Raises if no implementation that `model_impl` allows could run the model."""
    architecture = _architecture(raw)
    families = {} if raw.get("model_type") in _TYPES_WITH_OWN_NAMES else FAMILIES
    known = {**families, **_installed(), **_inherited(), **_registered}
    if model_impl == "native":
        supported("with model_impl native, architecture", architecture, *known)
    if model_impl != "transformers" and architecture in known:
        return False
    # Such a config has only the fields that our own decoder reads.
    if isinstance(raw, CompleteConfig):
        message = "the transformers back end does not read GGUF files"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    return True


def _check_can_pool(raw: RawConfig, model_impl: str) -> None:
    """Only the built-in families embed and rerank."""
    architecture = _architecture(raw)
    supported("for a model that embeds or reranks, model_impl", model_impl, "auto", "native")
    if architecture in {**_installed(), **_inherited(), **_registered}:
        message = f"a plug-in serves {quote(architecture)}, and plug-ins cannot embed or rerank"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    find_pooling_family(raw, architecture)


def _inherited() -> dict[str, tuple[str, str]]:
    """The plug-ins that the parent process registered, each with its name and its folder."""
    return dict(json.loads(os.environ.get(_VARIABLE, "{}")))


@cache
def _installed() -> dict[str, str]:
    """The plug-ins of installed packages, each as MODULE:NAME."""
    return {each.name: each.value for each in entry_points(group=_ENTRY_POINTS)}


def _call_plug_in(read_config: Callable[[RawConfig], ModelConfig], raw: RawConfig) -> ModelConfig:
    try:
        config = read_config(raw)
    except (KeyError, TypeError, ValueError) as error:
        message = f"its plug-in failed with {type(error).__name__}: {first_line(error)}"
        raise NanoserveError(Reason.BAD_CHECKPOINT, message) from error
    if not isinstance(config, ModelConfig):
        message = f"its plug-in returned {quote(config)}, and not a ModelConfig"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    return config


def _import_location(function: Callable[[RawConfig], ModelConfig]) -> tuple[str, str]:
    """Returns the function's MODULE:NAME, and the folder that must be on `sys.path` for it."""
    module = function.__module__
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "module").absolute()
    depth = module.count(".")
    if path.stem == "__init__":
        depth += 1
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{module}:{name}", str(path.parents[min(depth, len(path.parents) - 1)])
