"""Reads vLLM's ways to write a value.

Each function returns the value as our setting holds it, or raises ValueError with what it must be.
A child process reads its settings again, so each also accepts its own result.
"""

import json
import os
import re
import shlex
from decimal import Decimal
from typing import Any

from nanoserve.common.errors import quote

_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
# A capital letter takes only a whole number.
_WITH_SUFFIX = re.compile(r"\d{1,10}(\.\d{1,10}[km]|[kmKM])")
# vLLM takes these from a generation config too. Here only a request can give them.
_REQUEST_ONLY_KEYS = "max_new_tokens", "presence_penalty", "frequency_penalty"
# A name is the start of a word NAME=PATH, which must not look like JSON.
_ADAPTER_NAME = re.compile(r"[^={\[][^=]*")


def token_count(value: object) -> object:
    """32k is 32,000, and 32K is 32,768."""
    if isinstance(value, str) and _WITH_SUFFIX.fullmatch(value):
        return int(Decimal(value[:-1]) * _MULTIPLIERS[value[-1]])
    return value


def context_length(value: object) -> object:
    """-1 and auto ask for the longest context that fits, which is our default."""
    return None if str(value).lower() in ("-1", "auto") else token_count(value)


def is_list_of_names(text: str) -> bool:
    """Whether served_model_name is meant as a JSON list."""
    return re.match(r'\[\s*"', text) is not None


def model_names(value: object) -> object:
    """One name stays as it is, and several become a JSON list."""
    names = value
    if isinstance(value, str) and is_list_of_names(value):
        names = _parse_json(value, "a name, or a JSON list of names")
    if not isinstance(names, list | tuple):
        return value
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"one name or a list of names, not {quote(value)}")
    unique = list(dict.fromkeys(names))
    return unique[0] if len(unique) == 1 else json.dumps(unique)


def json_list(value: object) -> object:
    return json.dumps(value, default=str) if isinstance(value, list | tuple) else value


def json_object(value: object) -> str:
    parsed = _read_object(value)
    try:
        return value if isinstance(value, str) else json.dumps(parsed)
    except TypeError:
        raise ValueError(f"a JSON object, not {quote(value)}") from None


def generation_overrides(value: object) -> str:
    overrides = _read_object(value)
    for key in _REQUEST_ONLY_KEYS:
        if overrides.get(key):
            raise ValueError(f"without {key}, for which only a request can ask")
    return json_object(value)


def lora_modules(value: object) -> str | None:
    """Returns the adapters as words NAME=PATH, with a shell's quoting."""
    modules = value
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("{", "["))
        modules = _parse_json(value, "valid JSON") if is_json else _split_words(value)
    paths: dict[str, str] = {}
    for module in modules if isinstance(modules, list | tuple) else [modules]:
        name, path = _read_lora_module(module)
        if paths.setdefault(name, path) != path:
            raise ValueError(f"adapters of different names, and two are named {quote(name)}")
    return shlex.join(f"{name}={path}" for name, path in paths.items()) or None


def speculative_model(value: object) -> object:
    """Reads `speculative_config`. Its other keys tune the drafts, which changes no answer."""
    config = _read_object(value)
    method = config.get("method") or "draft_model"
    if method in ("ngram", "ngram_gpu"):
        return "ngram"
    if method != "draft_model" or not config.get("model"):
        raise ValueError(f"for the method ngram or for a draft model, not {quote(value)}")
    return config["model"]


def _read_lora_module(module: object) -> tuple[str, str]:
    """`module` is NAME=PATH, or an object with a name and a path, maybe as JSON."""
    name: object
    path: object
    if isinstance(module, str) and not module.lstrip().startswith("{"):
        name, _, path = module.partition("=")
    else:
        entry = _read_object(module)
        # base_model_name is only a label.
        for key in entry.keys() - {"name", "path", "base_model_name"}:
            if entry[key]:
                raise ValueError(f"without the key {quote(key)}")
        name = entry.get("name")
        path = entry.get("path")
    if isinstance(path, os.PathLike):
        path = os.fspath(path)
    is_name_valid = isinstance(name, str) and name.isprintable() and _ADAPTER_NAME.fullmatch(name)
    if not (is_name_valid and isinstance(path, str) and path):
        raise ValueError(f'NAME=PATH or {{"name": NAME, "path": PATH}}, not {quote(module)}')
    return str(name), path


def _read_object(value: object) -> dict[str, Any]:
    parsed = _parse_json(value, "a JSON object") if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise ValueError(f"a JSON object, not {quote(value)}")
    return parsed


def _parse_json(text: str, expected: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{expected}, not {quote(text)}") from None


def _split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError(f"words with a shell's quoting, not {quote(text)}") from None
