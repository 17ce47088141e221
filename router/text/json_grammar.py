"""Writes a JSON schema as an expression of a grammar, in llguidance's Lark syntax.

llguidance does not say where a schema is at fault, and even its lenient mode refuses some patterns
and bounds. So if it refuses a schema, it is asked about one keyword at a time.
"""

import json
import re
from functools import partial
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Json
from nanoserve.common.api.sampling_params import MAX_GRAMMAR_LENGTH
from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.text.grammar_check import uncached_validation_error, validation_error

# The JSON is on one line. llguidance would allow any other white space before colons and commas
# too, where a small model writes it whenever the token that it wants is forbidden.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles
_LONG_NUMBER = re.compile(r"\d{16}")  # an integer with fewer digits is exact
# A check takes a millisecond, and one in context may take as long as the whole schema's. Keywords
# past these limits stay, so a schema that is at fault there is refused without a property's name.
_MAX_CHECKS = 256
_MAX_CONTEXT_CHECKS = 8

_DEFINITION_KEYWORDS = "$defs", "definitions"
# The value of these is a mapping of schemas.
_MAPPING_KEYWORDS = "properties", "patternProperties", *_DEFINITION_KEYWORDS
# The value of these is a schema, or a list of them.
_NESTING_KEYWORDS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_ANNOTATIONS = "title", "description", "default", "examples"
_LITERAL_KEYWORDS = "enum", "const", "required"


def json_expression(name: str, schema: Json, is_strict: bool, checks_keywords: bool) -> str:
    """Returns the body of a rule that matches the schema's values. Errors call the schema `name`.

    With `checks_keywords`, what cannot be enforced is refused in a strict schema, and passed over
    in any other.
    """
    expression = checks.text(name, _expression(schema, is_strict), MAX_GRAMMAR_LENGTH)
    if not checks_keywords:
        return expression
    if may_have_inexact_integer(expression) or validation_error(f"start: {expression}"):
        keywords = _KeywordFilter(name, schema, is_strict)
        expression = _expression(on_deep_stack(partial(keywords.filter, schema)), is_strict)
    return expression


def may_have_inexact_integer(grammar: str) -> bool:
    """llguidance does not refuse such an integer in a schema, but rounds it."""
    return bool(_LONG_NUMBER.search(grammar))


class _KeywordFilter:
    """Finds the keywords of one schema that cannot be enforced. It must run on a deep stack."""

    def __init__(self, name: str, root: Json, is_strict: bool) -> None:
        self._name = name
        self._definitions = {key: root[key] for key in _DEFINITION_KEYWORDS if key in root}
        self._referring_properties: dict[str, str | None] = {}  # by the reference
        self._num_context_checks = 0
        self._is_strict = is_strict
        self._errors: dict[str, str] = {}  # of the checks so far, by their expressions

    def filter(self, schema: Any, property_name: str | None = None) -> Any:
        """Returns the schema without those keywords, or raises at the first if it is strict."""
        if isinstance(schema, list):
            return [self.filter(each, property_name) for each in schema]
        if not isinstance(schema, dict):
            return schema

        kept = {}
        # Definitions come last, so that an error in one can name a property that refers to it.
        for keyword in sorted(schema, key=lambda keyword: keyword in _DEFINITION_KEYWORDS):
            value = schema[keyword]
            if keyword == "$ref":
                self._referring_properties.setdefault(str(value), property_name)
            elif keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
                value = {
                    key: self.filter(each, self._property_at(keyword, key) or property_name)
                    for key, each in value.items()
                }
            elif keyword in _NESTING_KEYWORDS:
                value = self.filter(value, property_name)

            problem = self._problem(keyword, schema)
            # An unknown type is a mistake in the schema, and no limit of ours.
            if problem and (self._is_strict or keyword == "type"):
                owner = "" if property_name is None else f" of the property {quote(property_name)}"
                message = f"cannot enforce {quote(keyword)}{owner} in {self._name}: {problem}"
                # Only `build_grammar` knows which field holds this schema, so it names that.
                raise NanoserveError(Reason.INVALID_GRAMMAR, message, field=None)
            if not problem:
                kept[keyword] = value

        if "patternProperties" in schema and "patternProperties" not in kept:
            kept.pop("additionalProperties", None)  # it would now apply to the patterns' keys
        return kept

    def _property_at(self, keyword: str, key: str) -> str | None:
        if keyword == "properties":
            return key
        return self._referring_properties.get(f"#/{keyword}/{key}")

    def _problem(self, keyword: str, schema: Json) -> str:
        """Returns why a keyword cannot be enforced, apart from any schemas inside it."""
        value = schema[keyword]
        if keyword in ("oneOf", "minProperties", "maxProperties"):
            return self._problem_in_context(keyword, schema)
        if keyword == "patternProperties" and isinstance(value, dict):
            value = dict.fromkeys(value, True)
        elif keyword in (*_MAPPING_KEYWORDS, *_NESTING_KEYWORDS, *_ANNOTATIONS):
            return ""
        elif keyword in _LITERAL_KEYWORDS:
            return _inexact_integer(value)
        elif keyword == "$ref" and str(value).startswith("#"):
            return ""  # only the whole schema tells whether it is valid

        problem = self._error({keyword: value})
        # A schema that nothing fits is valid, for a property that must be absent.
        if problem.startswith("Unsatisfiable"):
            return ""
        return problem or _inexact_integer(value)

    def _problem_in_context(self, keyword: str, schema: Json) -> str:
        """llguidance enforces these in only some schemas, and passes over them if it is lenient."""
        if not self._is_strict or self._num_context_checks == _MAX_CONTEXT_CHECKS:
            return ""
        self._num_context_checks += 1
        problem = self._error({**self._definitions, **schema})
        return problem if keyword.removeprefix("min").removeprefix("max") in problem else ""

    def _error(self, schema: Json) -> str:
        expression = _expression(schema, self._is_strict)
        if expression not in self._errors and len(self._errors) < _MAX_CHECKS:
            self._errors[expression] = uncached_validation_error(f"start: {expression}")
        return self._errors.get(expression, "").removeprefix("failed to compile JSON schema: ")


def _expression(schema: Json, is_strict: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": {**_LAYOUT, "lenient": not is_strict}})


def _inexact_integer(value: object) -> str:
    """Describes the first integer in a JSON value that a double cannot hold, if there is one."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(_inexact_integer, value)), "")
    if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
        return f"integers must lie within 2^53 of zero, and {quote(value)} does not"
    return ""
