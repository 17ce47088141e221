"""The formats whose arguments are JSON, which is passed on as the model writes it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Json
from nanoserve.common.errors import NanoserveError
from nanoserve.router.text.tool_formats.reader import AnswerReader, Parsing, to_json
from nanoserve.router.text.tool_formats.rules import Rules, quoted
from nanoserve.router.text.tool_formats.schemas import Schema
from nanoserve.router.text.tool_formats.tool_format import ToolFormat

# This matches a call up to the brace that opens its arguments. A call that starts in another way
# is not streamed, but parsed once it is whole.
_CALL_HEAD = re.compile(
    r"""\{ \s* ("type" \s*:\s* "function" \s*,\s*)? "name" \s*:\s* "(?P<name>[^"]*)" \s*,\s*
        "(arguments|parameters)" \s*:\s* \{""",
    re.VERBOSE,
)


@dataclass(frozen=True, kw_only=True)
class JsonObjectFormat(ToolFormat):
    """A call is one JSON object, with the tool's name and its arguments."""

    arguments_key: str = "arguments"
    call_opening: str = ""
    call_closing: str = ""
    further_keys: str = ""  # an expression for what the object may hold after the arguments

    def parse_call(self, reader: AnswerReader) -> Parsing[bool]:
        is_call = yield from _parse_call_object(reader)
        if is_call:
            yield from reader.skip_closing(self.call_closing)
        return is_call

    def call_expression(self, rules: Rules, name: str, arguments: Schema) -> str:
        head = quoted(f'{{"name": "{name}", "{self.arguments_key}": ')
        call = f'{head} {arguments.json_rule(rules)} {self.further_keys} "}}"'
        return f"{rules.markup(self.call_opening)} {call} {rules.markup(self.call_closing)}"

    def write_calls(self, functions: Sequence[Json]) -> str:
        calls = []
        for function in functions:
            call = to_json({"name": function["name"], self.arguments_key: function["arguments"]})
            calls.append(self.call_opening + call + self.call_closing)
        if not self.list_closing:
            return self.separator.join(self.opening + call for call in calls)
        in_list = self.list_opening + self.separator.join(calls) + self.list_closing
        return self.opening + in_list + self.closing


@dataclass(frozen=True, kw_only=True)
class NameAndJsonFormat(ToolFormat):
    """A call is `name_opening NAME name_closing ARGUMENTS call_closing`."""

    name_opening: str = ""
    name_closing: str = ""
    call_closing: str = ""

    def parse_call(self, reader: AnswerReader) -> Parsing[bool]:
        if not (yield from reader.hold(self.name_opening)):
            return False
        name = yield from reader.hold_name()
        if name not in reader.tools or not (yield from self.parse_name_closing(reader)):
            return False
        is_call = yield from parse_json_arguments(reader, name)
        if is_call:
            yield from reader.skip_closing(self.call_closing)
        return is_call

    def parse_name_closing(self, reader: AnswerReader) -> Parsing[bool]:
        return (yield from reader.hold(self.name_closing))

    def name_closing_expression(self, rules: Rules) -> str:
        return rules.markup(self.name_closing)

    def call_expression(self, rules: Rules, name: str, arguments: Schema) -> str:
        head = f"{rules.markup(self.name_opening)} {quoted(name)}"
        tail = f"{arguments.json_rule(rules)} {rules.markup(self.call_closing)}"
        return f"{head} {self.name_closing_expression(rules)} {tail}"


def parse_json_arguments(reader: AnswerReader, name: str) -> Parsing[bool]:
    """Reads a call's arguments if a JSON object comes next, and returns whether one did."""
    if not (yield from reader.hold("{")):
        return False
    yield from _stream_arguments(reader, name)
    return True


def _parse_call_object(reader: AnswerReader) -> Parsing[bool]:
    if not (yield from reader.hold("{")):
        return False
    start = len(reader.held) - 1
    braces = _BraceCounter()
    while braces.depth:
        character = yield from reader.hold_character()
        braces.feed(character)
        head = _CALL_HEAD.fullmatch(reader.held, start) if character == "{" else None
        if head and head["name"] in reader.tools:
            yield from _stream_arguments(reader, head["name"])
            yield from _skip_rest_of_object(reader)
            return True
    return (yield from _parse_whole_call(reader, reader.held[start:]))


def _stream_arguments(reader: AnswerReader, name: str) -> Parsing[None]:
    """Starts a call whose opening brace has been read, and passes its arguments on as they come."""
    reader.start_call(name)
    reader.write_arguments("{")
    braces = _BraceCounter()
    while braces.depth:
        character = yield from reader.next_character()
        braces.feed(character)
        reader.write_arguments(character)
    yield from reader.end_call()


def _skip_rest_of_object(reader: AnswerReader) -> Parsing[None]:
    """Skips any keys after the arguments, and the closing brace, which a model may forget."""
    has_more_keys = yield from reader.skip(",")
    if not has_more_keys:
        yield from reader.skip("}")
        return
    braces = _BraceCounter()
    while braces.depth:
        braces.feed((yield from reader.next_character()))


def _parse_whole_call(reader: AnswerReader, source: str) -> Parsing[bool]:
    """Returns whether `source` is the JSON of a call to a known tool, and emits it if so."""
    try:
        call = checks.json_object("call", source)
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = checks.json_object("arguments", arguments)
    except NanoserveError:
        return False
    name = call.get("name")
    if not isinstance(name, str) or name not in reader.tools:
        return False
    reader.start_call(name)
    reader.write_arguments(to_json(arguments))
    yield from reader.end_call()
    return True


class _BraceCounter:
    """Counts the open JSON objects, from inside the first. Braces in strings do not count."""

    def __init__(self) -> None:
        self.depth = 1
        self._is_in_string = False
        self._is_escaped = False

    def feed(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif self._is_in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1
