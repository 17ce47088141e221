"""Closes the objects of a tool's schema, so that a forced call cannot invent keys.

JSON Schema allows any key beside those that an object lists, unless it says otherwise. Hardly any
tool means that, and a model that is forced to call a tool makes use of it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nanoserve.common.api.chat import Json

_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_COMBINATIONS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
_DEFINITIONS = "$defs", "definitions"


def close_objects(parameters: Json) -> Json:
    """Forbids other keys in each object that lists properties, and says nothing of others."""
    # A definition may be one of several schemas for an object, if any are merged.
    has_merges = any(map(_is_merge, _mappings_in(parameters)))
    closed = _close(parameters, is_merged=False)
    for keyword in _DEFINITIONS:
        if keyword in parameters:
            closed[keyword] = _close_values(parameters[keyword], has_merges)
    # Inside the arguments, an empty list of properties is how many tools ask for any mapping.
    takes_no_arguments = parameters.get("properties") == {} and _lists_all_keys(parameters)
    if takes_no_arguments:
        closed["additionalProperties"] = False
    return dict(closed)


def _close(schema: Any, is_merged: bool) -> Any:
    """`is_merged` says that another schema may list more keys of the same object."""
    if isinstance(schema, list):
        return [_close(each, is_merged) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("items", "prefixItems", "additionalProperties"):
            closed[keyword] = _close(value, is_merged)
        elif keyword in ("allOf", "anyOf", "oneOf"):
            closed[keyword] = _close(value, is_merged or _is_merge(schema))
        elif keyword == "properties":
            closed[keyword] = _close_values(value, is_merged)
    if schema.get("properties") and not is_merged and _lists_all_keys(schema):
        closed["additionalProperties"] = False
    return closed


def _close_values(schemas: object, is_merged: bool) -> object:
    if not isinstance(schemas, Mapping):
        return schemas
    return {name: _close(schema, is_merged) for name, schema in schemas.items()}


def _lists_all_keys(schema: Json) -> bool:
    properties = schema["properties"]
    required = schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        return False
    if schema.keys() & {*_ABOUT_OTHER_KEYS, *_COMBINATIONS, "minProperties"}:
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def _is_merge(schema: Json) -> bool:
    """Returns whether several schemas apply to one object here."""
    all_of = schema.get("allOf")
    if isinstance(all_of, list) and len(all_of) > 1:
        return True
    return len(schema.keys() & {*_COMBINATIONS, "properties"}) > 1


def _mappings_in(value: object) -> Iterator[Json]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _mappings_in(item)
