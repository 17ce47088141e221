"""Finds the function that reads an architecture's config.json: ours, or a plug-in's."""

import json
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.worker.loading.compressed_config import read_group_sizes
from nanoserve.worker.loading.config_fields import read, supported
from nanoserve.worker.loading.model_files import Checkpoint
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families import FAMILIES, Raw

_ENTRY_POINTS = "nanoserve.models"
_VARIABLE = "_NANOSERVE_MODELS"  # carries registrations to the processes that this one starts

_registered: dict[str, Callable[[Raw], ModelConfig]] = {}


def register_model(architecture: str, read_config: Callable[[Raw], ModelConfig]) -> None:
    """Serves checkpoints whose config.json names `architecture`, in place of any built-in family.

    `read_config` gets that file's content. Workers import it by name.
    """
    if not callable(read_config):
        message = f"read_config must be a function, not {quote(read_config)}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    _registered[architecture] = read_config


def registrations_for_children() -> dict[str, str]:
    """As variables."""
    table = {architecture: _where(each) for architecture, each in _registered.items()}
    return {_VARIABLE: json.dumps(table)} if table else {}


def load_config(checkpoint: Checkpoint) -> ModelConfig:
    checkpoint.require("config.json")
    raw = checkpoint.read_json("config.json")
    try:
        return parse_config(raw)
    except NanoserveError as error:
        raise checkpoint.fault(f"config.json: {error}", error.reason) from error.__cause__


def parse_config(raw: Raw) -> ModelConfig:
    architecture: Any = next(iter(read(raw, "architectures", list)), None)
    inherited = json.loads(os.environ.get(_VARIABLE, "{}"))
    installed = _installed()
    supported("architecture", architecture, *{**FAMILIES, **installed, **inherited, **_registered})
    read_group_sizes(raw)  # so that a router, too, refuses what no worker could load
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
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        advice = "a plug-in must be at the top level of a module that is not the main script"
        message = f"cannot import {quote(name)} ({first_line(error)}); {advice}"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message) from error


@cache
def _installed() -> dict[str, str]:
    return {each.name: each.value for each in entry_points(group=_ENTRY_POINTS)}


def _call_plug_in(read_config: Callable[[Raw], ModelConfig], raw: Raw) -> ModelConfig:
    try:
        config = read_config(raw)
    except (KeyError, TypeError, ValueError) as error:
        message = f"its plug-in failed with {type(error).__name__}: {first_line(error)}"
        raise NanoserveError(Reason.BAD_CHECKPOINT, message) from error
    if not isinstance(config, ModelConfig):
        message = f"its plug-in returned {quote(config)}, and not a ModelConfig"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    return config


def _where(function: Callable[[Raw], ModelConfig]) -> tuple[str, str]:
    """Its name, and the folder from which its module is imported."""
    module = function.__module__
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "module").absolute()
    depth = module.count(".") + (path.stem == "__init__")
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{module}:{name}", str(path.parents[min(depth, len(path.parents) - 1)])
