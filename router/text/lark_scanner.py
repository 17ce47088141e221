"""Splits a grammar in llguidance's Lark syntax into pieces, without checking that it is valid."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# Each kind consumes all that it has looked at, so that the scan is linear whatever the text.
_PIECE = re.compile(
    r"""
      (?P<comment> (?:\#|//) [^\n]* )
    | (?P<string> " (?:[^"\\\n]+|\\.)*+ "? i? )
    | (?P<regex> / (?:[^/\\]+|\\.)*+ (?:/[imslux]*)? )
    | (?P<token> < [^<>\s]++ > )
    | % (?P<directive> json|regex|llguidance ) \s*+
    | ^ [ \t]*+ [?!]? (?P<definition> [\w.-]++ ) (?= [ \t]*+ [:\[] )
    | (?P<operator> [?*+(\[{~] )
    """,
    re.VERBOSE | re.MULTILINE,
)
_DECODER = json.JSONDecoder()


class LarkPiece(NamedTuple):
    """A "string", a "regex", a special "token", an "operator", or a directive such as "%json"."""

    kind: str
    value: Any  # its text, or a directive's parsed JSON
    is_in_terminal: bool


def scan_lark(grammar: str) -> Iterator[LarkPiece]:
    """Stops at a directive whose JSON is malformed, as llguidance does."""
    is_in_terminal = False
    position = 0
    while match := _PIECE.search(grammar, position):
        position = match.end()
        kind = str(match.lastgroup)
        if kind == "definition":
            is_in_terminal = match[kind].isupper()
        elif kind == "directive":
            try:
                value, position = _DECODER.raw_decode(grammar, position)
            except (ValueError, RecursionError):
                return
            yield LarkPiece(f"%{match[kind]}", value, is_in_terminal)
        elif kind != "comment":
            yield LarkPiece(kind, match[kind], is_in_terminal)
