"""Varied JSON schemas. Their strings and arrays are short, so that a small model finishes them."""

from typing import Any

Schema = dict[str, Any]


def _object(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _array(items: Schema, max_items: int = 3) -> Schema:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": max_items}


_WORD = {"type": "string", "minLength": 1, "maxLength": 16}
_SMALL_INT = {"type": "integer", "minimum": -5, "maximum": 120}
_NODE = {"$ref": "#/$defs/node"}

SCHEMAS: list[Schema] = [
    _object(name=_WORD, age=_SMALL_INT, member={"type": "boolean"}),
    _object(order=_object(id=_SMALL_INT, address=_object(city=_WORD, floor=_SMALL_INT))),
    _object(colour={"enum": ["red", "green", None, 7]}, size={"const": 'X"L\\'}),
    {"$defs": {"point": _object(x=_SMALL_INT, y=_SMALL_INT)}, **_array({"$ref": "#/$defs/point"})},
    {
        "$defs": {"node": _object(value=_SMALL_INT, next={"anyOf": [{"type": "null"}, _NODE]})},
        **_NODE,
    },
    _object(名前={"enum": ["東京", "Zürich", "😀", "Москва"]}, größe=_SMALL_INT),
    _object(word={"type": "string", "pattern": "^[а-я]{3,6}$"}, note=_WORD),  # noqa: RUF001
    _object(day={"type": "string", "format": "date"}, tags=_array(_WORD)),
    {"oneOf": [_object(kind={"const": "cat"}, lives=_SMALL_INT), _object(kind={"const": "dog"})]},
    {
        "type": "array",
        "prefixItems": [_WORD, _SMALL_INT, _array(_SMALL_INT)],
        "items": False,
        "minItems": 3,
    },
]
