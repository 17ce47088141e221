"""Validates the fields of a request.

Each check takes the field's name and its value. It returns the value as a plain Python type, or
raises an error that names the field and its limit. Where a field is optional, None means "unset"
and passes. NumPy's scalars and arrays are accepted.
"""

import json
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote, suggestion

MAX_JSON_DEPTH = 100


def refuse(name: str, expected: str, value: object) -> NoReturn:
    """Raises the error "NAME must be EXPECTED, not VALUE"."""
    raise NanoserveError(Reason.INVALID_FIELD, f"{name} must be {expected}, not {quote(value)}")


def integer(name: str, value: Any, low: int, high: int) -> int | None:
    if value is None:
        return None
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not low <= int(value) <= high:
        refuse(name, f"an integer from {low:,} to {high:,}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float | None:
    if value is None:
        return None
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high:
        refuse(name, f"a number from {low} to {high}", value)
    return float(value)


def flag(name: str, value: object) -> bool:
    """An unset flag is false."""
    if value is not None and not isinstance(value, bool):
        refuse(name, "true or false", value)
    return bool(value)


def text(name: str, value: object, max_length: int | None = None) -> str:
    """Also rejects lone surrogates, which JSON can carry and UTF-8 cannot."""
    if not isinstance(value, str):
        refuse(name, "a string", value)
    if max_length is not None and len(value) > max_length:
        message = f"{name} has {len(value):,} characters; the limit is {max_length:,}"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        message = f"{name} is not valid Unicode at character {error.start}"
        raise NanoserveError(Reason.INVALID_FIELD, message) from None
    return value


def items(name: str, value: object, max_count: int | None = None) -> list[Any]:
    """Accepts any iterable except a string or a mapping. An unset list is empty."""
    if value is None:
        return []
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, "a list", value)
    # Check the length first, so that a huge list is never copied.
    sized = value if isinstance(value, Collection) else list(value)
    if max_count is not None and len(sized) > max_count:
        message = f"{name} has {len(sized):,} items; the limit is {max_count:,}"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    return list(sized)


def token_ids(
    name: str, value: object, vocab_size: int = 2**31, max_count: int | None = None
) -> tuple[int, ...]:
    try:
        ids = tuple(map(operator.index, items(name, value, max_count)))
    except TypeError:
        refuse(name, "a list of integers", value)
    # min and max are much faster than a loop, and a prompt may be very long.
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        index = next(i for i, token_id in enumerate(ids) if not 0 <= token_id < vocab_size)
        allowed = f"token ids go from 0 to {vocab_size - 1:,}"
        message = f"{name}[{index}] is {quote(ids[index])}; {allowed}"
        raise NanoserveError(Reason.TOKEN_OUT_OF_RANGE, message)
    return ids


def eos_token_ids(config: Mapping[str, Any]) -> tuple[int, ...]:
    """Reads a config's `eos_token_id`, which is an id, a list of ids, or null or -1 for none."""
    value = config.get("eos_token_id")
    listed = value if isinstance(value, list) else [value]
    return token_ids("eos_token_id", [each for each in listed if each not in (None, -1)])


def mapping(name: str, value: object, known: Collection[str]) -> dict[str, Any]:
    """Rejects keys that are not in `known`. Returns a copy without nulls, which mean "unset"."""
    if not isinstance(value, Mapping):
        refuse(name, "a mapping", value)
    given = {key: item for key, item in value.items() if item is not None}
    for key in given:
        if key not in known:
            hint = suggestion(str(key)[:100], known)
            raise NanoserveError(Reason.INVALID_FIELD, f"{name} cannot have {quote(key)}{hint}")
    return given


def parse_json(name: str, source: str | bytes) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        message = f"{name} is not valid JSON: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_FIELD, message) from None


def json_object(name: str, value: object) -> dict[str, Any]:
    """Accepts a mapping, or the JSON text of one."""
    parsed = parse_json(name, value) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping):
        refuse(name, "a JSON object", value)
    return dict(_copy_json(name, parsed, MAX_JSON_DEPTH))


def _copy_json(name: str, value: object, depth_left: int) -> Any:
    """Copies a value into plain dicts and lists, and rejects anything that JSON cannot hold."""
    if isinstance(value, Mapping | list | tuple) and depth_left == 0:
        raise NanoserveError(Reason.INVALID_FIELD, f"{name} is nested over {MAX_JSON_DEPTH} deep")
    if isinstance(value, Mapping):
        return {
            text(name, key): _copy_json(name, item, depth_left - 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_copy_json(name, item, depth_left - 1) for item in value]
    if isinstance(value, str):
        return text(name, value)
    if isinstance(value, int | None):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    refuse(f"each value in {name}", "one that JSON has", value)
