"""Validates the fields of a request.

Each check takes the field's name and its value. It returns the value as a plain Python type, or
raises an error that names the field and its limit. Where a field is optional, None means "unset"
and passes. NumPy's scalars and arrays are accepted.

A name that is a path, such as "messages[0].role", becomes the error's `field`. A name that is a
phrase, such as "the request", gives it none.
"""

import json
import math
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NoReturn

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote, suggestion

MAX_JSON_DEPTH = 100
# Three bytes of JSON can become 70 in memory, and the parser holds the GIL while it makes them.
_MAX_JSON_BRACKETS = 1 << 18
_MAX_JSON_STRINGS = 1 << 19
_MAX_JSON_OBJECT_VALUES = 1 << 18  # A chat is copied several times, in Python.
_MAX_QUICK_JSON_LENGTH = 1 << 17

# A path may end in a key that the caller made up, so its characters and length are bounded.
_FIELD_PATH = re.compile(r"[A-Za-z_][\w.\[\]-]{0,199}", re.ASCII)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def invalid(
    name: str,
    message: str,
    *,
    reason: Reason = Reason.INVALID_FIELD,
    limit: float | None = None,
    value: float | None = None,
) -> NanoserveError:
    """Returns an error that blames the field `name`."""
    field = name if _FIELD_PATH.fullmatch(name) else None
    return NanoserveError(reason, message, field=field, limit=limit, value=value)


def refuse(name: str, expected: str, value: object) -> NoReturn:
    """Raises the error "NAME must be EXPECTED, not VALUE"."""
    raise invalid(name, _must_be(name, expected, value))


def at_most(name: str, measure: str, value: int, limit: int) -> None:
    """Bounds a size that the field `name` leads to. `measure` says what was counted."""
    if value > limit:
        message = _must_be(measure, f"{limit:,} at most", value)
        raise invalid(name, message, limit=limit, value=value)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Blames the field `name` for any error in the block, which need not know its own place."""
    try:
        yield
    except NanoserveError as error:
        raise error.renamed(name) from None


def top_level_name(path: str) -> str:
    """Returns "messages" for "messages[0].role"."""
    return re.split(r"[.\[]", path)[0]


def _must_be(name: str, expected: str, value: object) -> str:
    return f"{name} must be {expected}, not {quote(value)}"


def _out_of_range(name: str, expected: str, value: float, low: float, high: float) -> NoReturn:
    limit = low if value < low else high
    raise invalid(name, _must_be(name, expected, value), limit=limit, value=value)


def integer(name: str, value: Any, low: int, high: int) -> int | None:
    if value is None:
        return None
    expected = f"an integer from {low:,} to {high:,}"
    if not isinstance(value, Integral) or isinstance(value, bool):
        refuse(name, expected, value)
    if not low <= int(value) <= high:
        _out_of_range(name, expected, int(value), low, high)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float | None:
    if value is None:
        return None
    expected = f"a number from {low} to {high}"
    if not isinstance(value, Real) or isinstance(value, bool):
        refuse(name, expected, value)
    # An integer stays one for now, because it may be too large for a float.
    plain = int(value) if isinstance(value, Integral) else float(value)
    if not low <= plain <= high:
        _out_of_range(name, expected, plain, low, high)
    return float(plain)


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
        raise invalid(name, message, limit=max_length, value=len(value))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        message = f"{name} is not valid Unicode at character {error.start}"
        raise invalid(name, message) from None
    return value


def tool_output(name: str, value: object) -> str:
    """Is like `text`, but null is an empty output, and a lone surrogate becomes U+FFFD.

    An agent in JavaScript that shortens an output may cut a character in half. It sends the output
    with every later turn, so a refusal would end the conversation.
    """
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    return "" if value is None else text(name, value)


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
        raise invalid(name, message, limit=max_count, value=len(sized))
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
        raise invalid(
            f"{name}[{index}]",
            message,
            reason=Reason.TOKEN_OUT_OF_RANGE,
            limit=0 if ids[index] < 0 else vocab_size - 1,
            value=ids[index],
        )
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
            raise invalid(_path_of_key(name, key), f"{name} cannot have {quote(key)}{hint}")
    return given


def _path_of_key(name: str, key: object) -> str:
    """A mapping whose name is a phrase is a whole request, so its keys are paths by themselves."""
    path = f"{name}.{key}" if _FIELD_PATH.fullmatch(name) else str(key)
    return path if _FIELD_PATH.fullmatch(path) else name


def parse_json(name: str, source: str | bytes) -> Any:
    try:
        if len(source) <= _MAX_QUICK_JSON_LENGTH:
            return json.loads(source)
        json_size(name, source.encode(errors="replace") if isinstance(source, str) else source)
        # The parser lets other threads run only while it is in a Python function.
        return json.loads(
            source,
            object_hook=lambda value: value,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
        )
    except (ValueError, RecursionError) as error:
        message = f"{name} is not valid JSON: {first_line(error)}"
        raise invalid(name, message) from None


def json_size(name: str, source: bytes) -> None:
    """Bounds what JSON can grow into, before it is parsed.

    Brackets within strings count too, because a tool call's arguments are JSON in a string.
    """
    num_brackets = source.count(b"[") + source.count(b"{")
    at_most(name, f"the number of '[' and '{{' in {name}", num_brackets, _MAX_JSON_BRACKETS)
    num_quotes = source.count(b'"')
    if num_quotes > 2 * _MAX_JSON_STRINGS:
        num_quotes -= source.replace(b"\\\\", b"").count(b'\\"')
        at_most(name, f"the number of strings in {name}", num_quotes // 2, _MAX_JSON_STRINGS)


def json_object(name: str, value: object) -> dict[str, Any]:
    """Accepts a mapping, or the JSON text of one."""
    parsed = parse_json(name, value) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping):
        refuse(name, "a JSON object", value)
    if has_more_values(parsed, _MAX_JSON_OBJECT_VALUES):
        message = f"{name} has over {_MAX_JSON_OBJECT_VALUES:,} values"
        raise invalid(name, message, limit=_MAX_JSON_OBJECT_VALUES)
    return dict(_copy_json(name, parsed, MAX_JSON_DEPTH))


def has_more_values(value: object, limit: int) -> bool:
    """Counts the entries of all the lists and objects in a JSON value, but stops at the limit."""
    unvisited = [value]
    num_values = 0
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, dict | list):
            num_values += len(value)
            if num_values > limit:
                return True
            unvisited += value.values() if isinstance(value, dict) else value
    return False


def _copy_json(name: str, value: object, depth_left: int) -> Any:
    """Copies a value into plain dicts and lists, and rejects anything that JSON cannot hold."""
    if isinstance(value, str):
        return text(name, value)
    if isinstance(value, int | None):
        return value
    if isinstance(value, Mapping | list | tuple) and depth_left == 0:
        raise invalid(name, f"{name} is nested over {MAX_JSON_DEPTH} deep", limit=MAX_JSON_DEPTH)
    if isinstance(value, Mapping):
        return {
            text(name, key): _copy_json(name, item, depth_left - 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_copy_json(name, item, depth_left - 1) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise invalid(name, _must_be(f"each value in {name}", "one that JSON has", value))
