"""Collects the rules of a grammar, in llguidance's Lark syntax.

An "expression" is a piece of a rule's body, which can stand in a sequence without brackets.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import MAX_GRAMMAR_LENGTH
from nanoserve.common.errors import NanoserveError, Reason

ANY_TEXT = "/(?s:.*)/"
LINE_BREAKS = r"/\n{1,2}/?"

# This turns off llguidance's token forcing, which would read a literal "<|im_end|>" in the grammar
# as the control token.
_HEADER = '%llguidance {"no_forcing": true}'
_MATCHES_NOTHING = "(?!)"
_MAX_DEPTH = 64  # each level takes several frames of Python's stack


class Member(NamedTuple):
    """One key and its value, in the grammar of an object."""

    expression: str
    is_required: bool


class Rules:
    """A grammar while it is written. Its methods return expressions."""

    def __init__(self, marker_ids: Mapping[str, int], checks_keywords: bool) -> None:
        """`marker_ids` has the markers that are single tokens, which a grammar must name by id."""
        self.checks_keywords = checks_keywords  # for `json_expression`
        self._marker_ids = marker_ids
        any_marker = "|".join(map(re.escape, marker_ids)) or _MATCHES_NOTHING
        self._marker_regex = re.compile(f"({any_marker})")
        self._lines = [_HEADER]
        self._length = 0
        self._depth = 0  # of the recursive rules that are being written
        self._names: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def rule(self, body: str) -> str:
        return self._define("rule", body, lambda: body)

    def recursive_rule(self, key: str, write_body: Callable[[], str]) -> str:
        """Calls `write_body` once for each key, so the body may ask for this rule again."""
        if self._depth == _MAX_DEPTH:
            problem = f"a tool's schema nests or refers more than {_MAX_DEPTH} levels deep"
            raise NanoserveError(Reason.INVALID_GRAMMAR, problem, field="tools", limit=_MAX_DEPTH)
        self._depth += 1
        name = self._define("recursive", key, write_body)
        self._depth -= 1
        return name

    def terminal(self, body: str) -> str:
        """A terminal is a regular expression. It is faster than a rule, and may use & and ~."""
        return self._define("TERMINAL", body, lambda: body)

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def literal(self, text: str) -> str:
        """Matches exactly this text, with its markers as tokens."""
        pieces = []
        for piece in filter(None, self._marker_regex.split(text)):
            token_id = self._marker_ids.get(piece)
            pieces.append(quoted(piece) if token_id is None else f"<[{token_id}]>")
        return " ".join(pieces)

    def markup(self, text: str) -> str:
        """Is like `literal`, but a line break is optional, and may be doubled."""
        return f" {LINE_BREAKS} ".join(map(self.literal, text.split("\n")))

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches what the terminal `text` does, unless that spells out the marker."""
        return self.terminal(f"{text} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")

    def text_through(self, ending: str, text: str = ANY_TEXT) -> str:
        """Matches the terminal `text`, and then `ending` where that first appears."""
        # The lexer is greedy and never backs up, so the ending's plain start joins the terminal.
        plain_start = self._marker_regex.split(ending)[0]
        before = self.text_without(ending, text)
        if plain_start:
            before = self.terminal(f"{before} {quoted(plain_start)}")
        return f"{before} {self.literal(ending.removeprefix(plain_start))}"

    def members(self, listed: Sequence[Member], unlisted: str, separator: str) -> str:
        """Matches the listed members in their order, and then any number of `unlisted` ones."""
        # The rules are built from the last member back. `following` matches the rest after some
        # member was written, and `first` matches it if none was, so without a leading separator.
        following = f"({separator} {unlisted})*" if unlisted else '""'
        first = f"({unlisted} {following})?" if unlisted else '""'
        for expression, is_required in reversed(listed):
            if is_required:
                first = self.rule(f"{expression} {following}")
                following = self.rule(f"{separator} {expression} {following}")
            else:
                first = self.rule(f"{expression} {following} | {first}")
                following = self.rule(f"({separator} {expression})? {following}")
        return first

    def other_key(self, listed_keys: Iterable[str]) -> str:
        """Matches a key that a schema does not list."""
        exclusions = "".join(f" & ~{quoted(key)}" for key in listed_keys)
        return self.terminal(r"/[\p{L}0-9_.$@-]+( [\p{L}0-9_.$@-]+)*/" + exclusions)

    def _define(self, prefix: str, key: str, write_body: Callable[[], str]) -> str:
        key = f"{prefix} {key}"
        if key not in self._names:
            name = self._names[key] = f"{prefix}_{len(self._names)}"
            line = f"{name}: {write_body()}"
            self._lines.append(line)
            # This is checked as the grammar grows, because rules may repeat parts of a schema.
            self._length += len(line)
            if self._length > MAX_GRAMMAR_LENGTH:
                checks.text("the grammar", self.grammar(start=""), MAX_GRAMMAR_LENGTH)
        return self._names[key]


def quoted(text: str) -> str:
    """Matches exactly this text, spelt with ordinary tokens."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
