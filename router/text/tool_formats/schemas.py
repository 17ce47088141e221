"""Reads a tool's JSON schema, for the formats that do not write its arguments as JSON."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import unquote

from nanoserve.common.api.chat import Json
from nanoserve.router.text.json_grammar import json_expression
from nanoserve.router.text.tool_formats.rules import Rules, quoted

# The keywords that restrict a value of each type. Any other is an annotation, or for another type.
_GENERAL_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
        *("dependencies", "unevaluatedProperties"),
    },
}
_NUMBER_KEYWORDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_RESTRICTIONS = _GENERAL_KEYWORDS.union(*_KEYWORDS.values(), _NUMBER_KEYWORDS, ["type"])
_TYPES = "string", "number", "boolean", "null", "array", "object"
_ANNOTATIONS = {"title", "description", "default", "examples"}
# Counting the characters of a longer string without quotes exhausts llguidance's lexer.
_MAX_COUNTED_LENGTH = 256
_MAX_STEPS = 256  # references may form a cycle, or multiply the alternatives


@dataclass(frozen=True)
class Schema:
    """The schema of a tool's arguments, or of a value in them.

    A caller's schema may be malformed in any way, so a keyword of the wrong type counts as absent.
    """

    keywords: Json
    root: Json  # what references are relative to
    name: str  # for error messages
    is_strict: bool

    @classmethod
    def of_arguments(cls, tool: Json) -> "Schema":
        root = {**tool.get("parameters", {}), "type": "object"}
        return cls(root, root, f"the tool {tool['name']}", tool.get("strict", False))

    def get(self, keyword: str, default: Any) -> Any:
        value = self.keywords.get(keyword)
        return value if isinstance(value, type(default)) else default

    def part(self, keywords: object) -> "Schema":
        """Returns a schema inside this one. In JSON Schema, `true` allows any value."""
        given = keywords if isinstance(keywords, Mapping) else {}
        # Without their annotations most schemas are equal, and can share a rule.
        kept = {keyword: value for keyword, value in given.items() if keyword not in _ANNOTATIONS}
        return replace(self, keywords=kept)

    @property
    def identity(self) -> str:
        """The same keywords mean the same only within one tool, as they may hold references."""
        return f"{id(self.root)} {json.dumps(self.keywords)}"

    @property
    def type(self) -> str:
        """Is empty unless the schema names exactly one type."""
        return str(self.get("type", ""))

    @property
    def constants(self) -> list[Any]:
        """The only values that the schema allows, if it lists them."""
        return [self.keywords["const"]] if "const" in self.keywords else self.get("enum", [])

    @property
    def restrictions(self) -> set[str]:
        """The keywords that restrict a string, an array or an object, whichever the type is."""
        return self.keywords.keys() & (_GENERAL_KEYWORDS | _KEYWORDS.get(self.type, set()))

    @property
    def keys(self) -> dict[str, bool]:
        """An object's listed keys, and whether each is required."""
        required = [key for key in self.get("required", []) if isinstance(key, str)]
        properties = self.get("properties", {})
        allowed = [key for key, value in properties.items() if value is not False]
        return dict.fromkeys(allowed, False) | dict.fromkeys(required, True)

    @property
    def has_other_keys(self) -> bool:
        return self.keywords.get("additionalProperties") is not False

    def value_of(self, key: str | None) -> "Schema":
        """Returns the schema of a key's value. None stands for any key that is not listed."""
        others = self.keywords.get("additionalProperties")
        value = self.part(self.get("properties", {}).get(key, others))
        return replace(value, name=f"{self.name}, property {key!r}") if key else value

    def alternatives(self) -> list["Schema"]:
        """Splits the schema at references and unions, into schemas of one type each.

        One that cannot be split, such as an intersection, is returned without a type.
        """
        found = []
        pending = [self]
        for _ in range(_MAX_STEPS):
            schema = pending.pop(0)
            parts = list(schema._split())
            pending += parts
            if not parts:
                found.append(schema)
            if not pending:
                return found
        return [self]

    def json_rule(self, rules: Rules) -> str:
        """Matches the schema's values, written as JSON."""
        write_body = partial(self._json_expression, rules.checks_keywords)
        return rules.recursive_rule(f"JSON {self.identity}", write_body)

    def _json_expression(self, checks_keywords: bool) -> str:
        keywords = self.keywords
        if keywords is not self.root and '"$ref"' in json.dumps(keywords):
            # The root comes along as a definition, and each reference is redirected into it.
            source = json.dumps([keywords, self.root])
            keywords, root = json.loads(source.replace('"$ref": "#', '"$ref": "#/$defs/root'))
            root.pop("$id", None)
            keywords = {**keywords, "$defs": {"root": root}}
        return json_expression(self.name, keywords, self.is_strict, checks_keywords)

    def bare_string(self) -> str:
        """Returns a terminal for the schema's strings, without quotes and escapes.

        It is empty for another type, and where only the grammar of JSON can enforce the schema.
        """
        if self.type != "string":
            return ""
        if self.restrictions <= {"minLength", "maxLength"}:
            return self._counted_string()
        strings = [each for each in self.constants if isinstance(each, str)]
        if strings and self.restrictions in ({"enum"}, {"const"}, {"enum", "const"}):
            return f"({' | '.join(map(quoted, strings))})"
        return ""

    def _counted_string(self) -> str:
        bounds = {keyword: self.keywords[keyword] for keyword in self.restrictions}
        counted = {
            keyword: bound
            for keyword, bound in bounds.items()
            if type(bound) is int and 0 <= bound <= _MAX_COUNTED_LENGTH
        }
        if self.is_strict and counted != bounds:
            return ""
        return f"/(?s:.{{{counted.get('minLength', 0)},{counted.get('maxLength', '')}}})/"

    def _split(self) -> Iterator["Schema"]:
        """Yields the schemas of which this one is the union, or nothing if it is no union."""
        restrictions = self.keywords.keys() & _RESTRICTIONS
        if restrictions - {"type"} == {"$ref"}:
            target = self._resolve(self.get("$ref", ""))
            if target is not None:
                yield self.part(target)
        elif restrictions in ({"anyOf"}, {"oneOf"}):
            yield from map(self.part, self.get(restrictions.pop(), []))
        elif restrictions == {"allOf"} and len(self.get("allOf", [])) == 1:
            yield self.part(self.keywords["allOf"][0])
        elif not self.type:
            types = self.get("type", list(_TYPES))
            if self.constants:
                types = list(dict.fromkeys(map(type_of, self.constants)))
            elif restrictions & _GENERAL_KEYWORDS:
                return
            elif "type" not in restrictions and "properties" in restrictions:
                types = ["object"]
            for each in types:
                yield self.part({**self.keywords, "type": str(each)})

    def _resolve(self, reference: str) -> object:
        start, *path = unquote(reference).split("/")
        target: Any = self.root if start == "#" else None
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, Mapping) else None
        return target


def type_of(value: object) -> str:
    """Returns JSON Schema's name for a value's type. An integer counts as a number."""
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")
