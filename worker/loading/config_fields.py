"""Reads the fields of a JSON config, with errors that name the field."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from nanoserve.common.errors import NanoserveError, Reason, quote

RawConfig = Mapping[str, Any]

_NUMBER_LIMITS = {int: 2**31, float: math.inf}


class Block(NamedTuple):
    """The size of a rectangle of weights that share a scale."""

    outputs: int
    inputs: int


class CompleteConfig(dict[str, Any]):
    """A config that has every field of its family, under transformers' current names.

    transformers then has nothing to fill in, which saves the seconds that importing it takes.
    """


def read(raw: RawConfig, key: str, kind: type, default: object = None) -> Any:
    """Returns a value of the given type. A number must be positive, and null counts as absent."""
    value: Any = default if raw.get(key) is None else raw[key]
    if value is None:
        raise NanoserveError(Reason.BAD_CHECKPOINT, f"{key} is missing")
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    if kind in _NUMBER_LIMITS:
        is_in_range = isinstance(value, int | float) and 0 < value < _NUMBER_LIMITS[kind]
        if type(value) is not kind or not is_in_range:
            refuse(key, f"a positive {kind.__name__}", value)
    elif type(value) is not kind:
        refuse(key, f"a {kind.__name__}", value)
    return value


def nested_text_config(raw: RawConfig) -> RawConfig:
    """The language model's part of a multimodal model's config. It is empty for other models."""
    nested = raw.get("text_config")
    return nested if isinstance(nested, dict) else {}


def read_values(entries: RawConfig) -> list[RawConfig]:
    """Returns the objects in a mapping whose keys the file's author chose."""
    for key, value in entries.items():
        if type(value) is not dict:
            refuse(quote(key), "a dict", value)
    return list(entries.values())


def read_block(raw: RawConfig, key: str) -> Block:
    sizes = read(raw, key, list)
    if len(sizes) != 2:
        refuse(key, "two sizes", sizes)
    return Block(*(read({key: size}, key, int) for size in sizes))


def refuse(key: str, expected: str, value: object) -> NoReturn:
    raise NanoserveError(Reason.BAD_CHECKPOINT, f"{key} must be {expected}, not {quote(value)}")


def refuse_if_set(raw: RawConfig, *keys: str) -> None:
    """Refuses the model as unsupported if it uses one of these options."""
    for key in keys:
        if raw.get(key):
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{key} is not supported")


def supported(what: str, value: Any, *choices: object) -> Any:
    """Returns `value` if it is one of `choices`, and otherwise refuses the model as unsupported."""
    if value not in choices:
        message = f"{what} {quote(value)} is not supported; supported: "
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message + ", ".join(map(str, choices)))
    return value
