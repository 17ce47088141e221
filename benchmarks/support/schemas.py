"""Varied JSON schemas with short strings and arrays, so that a small model finishes them."""

from typing import Any

Schema = dict[str, Any]


def _object(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _array(items: Schema, most: int = 3) -> Schema:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


_WORD = {"type": "string", "minLength": 1, "maxLength": 16}
_SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
_NODE = {"$ref": "#/$defs/node"}

SCHEMAS: list[Schema] = [
    _object(name=_WORD, age=_SMALL, member={"type": "boolean"}),
    _object(order=_object(id=_SMALL, address=_object(city=_WORD, floor=_SMALL))),
    _object(colour={"enum": ["red", "green", None, 7]}, size={"const": 'X"L\\'}),
    {"$defs": {"point": _object(x=_SMALL, y=_SMALL)}, **_array({"$ref": "#/$defs/point"})},
    {"$defs": {"node": _object(value=_SMALL, next={"anyOf": [{"type": "null"}, _NODE]})}, **_NODE},
    _object(名前={"enum": ["東京", "Zürich", "😀", "Москва"]}, größe=_SMALL),
    _object(word={"type": "string", "pattern": "^[а-я]{3,6}$"}, note=_WORD),  # noqa: RUF001
    _object(day={"type": "string", "format": "date"}, tags=_array(_WORD)),
    {"oneOf": [_object(kind={"const": "cat"}, lives=_SMALL), _object(kind={"const": "dog"})]},
    {
        "type": "array",
        "prefixItems": [_WORD, _SMALL, _array(_SMALL)],
        "items": False,
        "minItems": 3,
    },
]
