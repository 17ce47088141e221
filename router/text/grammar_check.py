"""Checks a grammar: first that it will not take long to compile, and then that it is valid.

llguidance cannot be interrupted, and its own limits let a grammar take minutes. So the work is
estimated from the text. The weights below are milliseconds, as measured on one core of a Zen 5.
"""

import hashlib
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from llguidance import LLMatcher

from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.router.text.lark_scanner import scan_lark

_MAX_WORK = 1200
_NUM_CACHED_RESULTS = 1024

_LEXEMES = "different property names and literals"
_FORMATS = "formats and numeric bounds"
_CLASSES = "Unicode classes in regexes"
_FOLDED_CLASSES = "wide classes in regexes that ignore case"
_PATTERN_PAIRS = "patternProperties"
_REMAINDERS = "multipleOf"
_OPERATORS = "groups and repetitions"
_SUBSTRING_CHARACTERS = "characters of substring sources"
_WEIGHTS = {
    _FORMATS: 0.2,
    _CLASSES: 0.04,
    _FOLDED_CLASSES: 6,
    _PATTERN_PAIRS: 0.01,
    _REMAINDERS: 0.01,
    _OPERATORS: 0.015,
    _SUBSTRING_CHARACTERS: 0.007,
}
_MAX_REMAINDERS = 100_000  # llguidance gives up on a divisor that has more
_LEXEME_PAIR_WEIGHT = 1e-5  # each lexeme is compared with all the others

_FORMAT_KEYWORDS = {"format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LEXEME_KEYWORDS = {"const", "enum", "pattern", "maxLength", "minLength", "multipleOf"}
_MAPPING_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_UNREAD_KEYWORDS = {"default", "examples", "required"}
_UNICODE_CLASS = re.compile(r"\\[pPwWdDsS]")
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]{0,8}i|/[mslux]{0,8}i[imslux]{0,8}\Z")
# To ignore case, each character of a class is looked at. These can put a million in it.
_WIDE_CLASS = re.compile(r"\\[pPWDS]|\[:\^|-\s*(?:\\[xuU]|[^\x00-\x7f])")


def validation_error(grammar: str) -> str:
    """Is `uncached_validation_error`, from any thread. The cache keeps no grammar's text."""
    known = _result_of(hashlib.sha256(grammar.encode()).digest())
    if not known:
        known.append(on_deep_stack(partial(uncached_validation_error, grammar)))
    return known[0]


def uncached_validation_error(grammar: str) -> str:
    """Returns llguidance's error message on one line, or an empty string for a valid grammar.

    It raises if the grammar is too costly, and must run on a deep stack.
    """
    with suppress(RecursionError):  # llguidance refuses JSON that is nested far less deeply
        _WorkEstimate(grammar).check()
    report = LLMatcher.validate_grammar(grammar)
    # Its positions and excerpts refer to our grammar's text, which the user never saw.
    report = re.sub(r"^at \d+\(\d+\): |\n +(\d+ \|.*|\^+)", "", report)
    if not report:
        return ""
    return first_line(Exception(" ".join(report.split())))


@lru_cache(_NUM_CACHED_RESULTS)
def _result_of(digest: bytes) -> list[str]:
    """Returns the list that holds a grammar's result, once that is known."""
    return []


class _WorkEstimate:
    """Counts the parts of a grammar that are slow to compile."""

    def __init__(self, grammar: str) -> None:
        self._counts: defaultdict[str, int] = defaultdict(int)
        literals = set()
        for kind, value, is_in_terminal in scan_lark(grammar):
            if kind == "%json":
                self._add_schema(value)
            elif kind == "%regex":
                self._counts[_SUBSTRING_CHARACTERS] += len(str(value))
            elif kind == "regex":
                self._add_regex(value)
            # All of a terminal is one lexeme, so a long list of choices costs little.
            if is_in_terminal:
                continue
            if kind == "operator":
                self._counts[_OPERATORS] += 1
            elif isinstance(value, str):
                literals.add(value)
        self._counts[_LEXEMES] += len(literals)

    def check(self) -> None:
        work = {name: self._counts[name] * weight for name, weight in _WEIGHTS.items()}
        work[_LEXEMES] = self._counts[_LEXEMES] ** 2 * _LEXEME_PAIR_WEIGHT
        total = round(sum(work.values()))
        if total > _MAX_WORK:
            cause = max(work, key=work.__getitem__)
            message = (
                f"the constraint is too complex to compile: its cost is {total:,}, and the limit "
                f"is {_MAX_WORK:,}; most of that is for its {cause}"
            )
            # Only `build_grammar` knows which field holds this grammar, so it names that.
            raise NanoserveError(
                Reason.INVALID_GRAMMAR, message, field=None, limit=_MAX_WORK, value=total
            )

    def _add_regex(self, regex: str) -> None:
        self._counts[_CLASSES] += len(_UNICODE_CLASS.findall(regex))
        if _IGNORES_CASE.search(regex):
            self._counts[_FOLDED_CLASSES] += len(_WIDE_CLASS.findall(regex))

    def _add_schema(self, root: object) -> None:
        """A schema may be malformed in any way. It has lexemes of its own, even for its commas."""
        names: set[str] = set()
        pending = [root]
        while pending:
            schema = pending.pop()
            if isinstance(schema, list):
                pending += schema
            elif isinstance(schema, dict):
                pending += self._add_keywords(schema, names)
        self._counts[_LEXEMES] += len(names) + 1

    def _add_keywords(self, schema: dict[str, Any], names: set[str]) -> list[object]:
        """Counts one schema's own keywords, and returns the schemas inside it."""
        inner: list[object] = []
        for keyword, value in schema.items():
            if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
                inner += value.values()
            elif keyword in _LEXEME_KEYWORDS:
                names.add(f"{keyword} {value}")
                self._counts[_LEXEMES] += _num_nested_values(value, keyword == "enum")
            elif keyword in _FORMAT_KEYWORDS:
                self._counts[_FORMATS] += 1
            elif keyword not in _UNREAD_KEYWORDS:
                inner.append(value)

        properties = _of_type(schema, "properties", dict)
        patterns = _of_type(schema, "patternProperties", dict)
        names.update(properties, map(str, _of_type(schema, "required", list)))
        self._counts[_PATTERN_PAIRS] += len(patterns) * (len(patterns) + len(properties))
        self._counts[_REMAINDERS] += _num_remainders(schema.get("multipleOf"))
        for pattern in filter(None, [_of_type(schema, "pattern", str), *patterns]):
            self._add_regex(pattern)
        return inner


def _of_type(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """A keyword of the wrong type counts as empty."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _num_remainders(divisor: object) -> int:
    """The lexer has a state for each remainder. Only the divisor's significant digits matter."""
    if not isinstance(divisor, int | float):
        return 0
    digits = re.sub(r"e.*|\D", "", str(divisor)).strip("0")
    return min(int(digits or 0), _MAX_REMAINDERS)


def _num_nested_values(value: object, is_enum: bool) -> int:
    """Counts the values inside constant objects and arrays. An enum's scalars are one lexeme."""
    count = 0
    pending = list(value) if is_enum and isinstance(value, list) else [value]
    while pending:
        constant = pending.pop()
        if isinstance(constant, dict | list):
            count += len(constant)
            pending += constant.values() if isinstance(constant, dict) else constant
    return count
