"""Checked reads of config.json, as transformers 4 or 5 writes it."""

import math
from collections.abc import Mapping
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.models.config import Rope

_ORIGINAL = "original_max_position_embeddings"
# Each RoPE type, with the numbers that it needs and those that it may have.
_ROPE_TYPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
    "yarn": (
        ("factor", _ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
    "longrope": (("factor", _ORIGINAL), ("attention_factor",)),
}


def read(raw: Mapping[str, Any], key: str, kind: type, default: object = None) -> Any:
    """A value of the given type; numbers must be positive. Null counts as absent."""
    value: Any = default if raw.get(key) is None else raw[key]
    if value is None:
        raise NanoserveError(Reason.BAD_CHECKPOINT, f"{key} is missing")
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    limit: Any = {int: 2**31, float: math.inf}.get(kind)
    out_of_range = limit and isinstance(value, int | float) and not 0 < value < limit
    if type(value) is not kind or out_of_range:
        refuse(key, f"a positive {kind.__name__}" if limit else f"a {kind.__name__}", value)
    return value


def refuse(key: str, expected: str, value: object) -> None:
    raise NanoserveError(Reason.BAD_CHECKPOINT, f"{key} must be {expected}, not {quote(value)}")


def supported(what: str, value: Any, *choices: object) -> Any:
    if value not in choices:
        message = f"{what} {quote(value)} is not supported; supported: "
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message + ", ".join(map(str, choices)))
    return value


def read_rope(raw: Mapping[str, Any], head_size: int, may_be_partial: bool = False) -> Rope:
    """`may_be_partial` is for a family whose attention can rotate only a part of each head."""
    nested = read(raw, "rope_scaling", dict, {}) or read(raw, "rope_parameters", dict, {})
    longest = read(raw, "max_position_embeddings", int)
    # As in transformers, the outer original length comes first.
    original = raw.get(_ORIGINAL) or nested.get(_ORIGINAL) or longest
    given = {**raw, "type": "default", **nested, _ORIGINAL: original}
    kind = supported("RoPE type", given.get("rope_type") or given["type"], *_ROPE_TYPES)
    if kind in ("yarn", "longrope") and given.get("factor") is None:
        given["factor"] = longest / read(given, _ORIGINAL, int)
    needed, optional = _ROPE_TYPES[kind]
    names = *needed, *(name for name in optional if given.get(name))
    scaling = {name: read(given, name, float) for name in names}

    share = read(given, "partial_rotary_factor", float, 1.0)
    if not may_be_partial:  # transformers then ignores the factor, or fails if RoPE is scaled
        share = 1.0 if kind == "default" else supported("partial_rotary_factor", share, 1.0)
    if share > 1 or (size := int(head_size * share)) % 2 or not size:
        refuse("partial_rotary_factor", "a share of the head that is an even size", share)
    if kind == "yarn":
        scaling["truncate"] = read(given, "truncate", bool, True)
    for name in ("short_factor", "long_factor") if kind == "longrope" else ():
        if len(factors := read(given, name, list)) != size // 2:
            refuse(name, f"a list of {size // 2} numbers", factors)
        scaling[name] = tuple(read({name: each}, name, float) for each in factors)
    return Rope(kind, read(given, "rope_theta", float, 10000.0), scaling, share)
