"""Splits an answer's text, as it comes, into reasoning, plain text and tool calls.

The parser is written as a generator that yields whenever it needs more text, so it reads like a
parser of the whole answer. Its result does not depend on how the text is cut into pieces, and
text that only looked like a tool call comes out as plain text.
"""

import json
import re
from collections.abc import Generator
from typing import TypeVar

from nanoserve.common.api import checks
from nanoserve.common.api.completion import ToolCall
from nanoserve.common.errors import NanoserveError
from nanoserve.router.text.answer_format import END_THINK, THINK, AnswerFormat
from nanoserve.router.text.stop_strings import partial_match_start

Result = TypeVar("Result")
# A part of the parser. It yields to wait for more text, and returns its result.
Parsing = Generator[None, None, Result]

# This matches a call up to the brace that opens its arguments. A call that starts in another way
# is not streamed, but parsed once it is whole.
_CALL_HEAD = re.compile(
    r"""\{ \s* ("type" \s*:\s* "function" \s*,\s*)? "name" \s*:\s* "(?P<name>[^"]*)" \s*,\s*
        "(arguments|parameters)" \s*:\s* \{""",
    re.VERBOSE,
)


class AnswerParser:
    """Parses one choice. It appends to `text`, `reasoning` and `tool_calls`.

    The caller empties those lists whenever it has read them.
    """

    def __init__(self, answer_format: AnswerFormat, call_id_prefix: str) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.tool_calls: list[ToolCall] = []  # pieces of calls
        self.num_tool_calls = 0
        self.is_in_arguments = False
        self.is_complete = False  # only one call was wanted, and it has been read
        self._format = answer_format
        self._call_id_prefix = call_id_prefix
        self._tool_names = [tool["name"] for tool in answer_format.tools]
        self._unread = ""
        self._held = ""  # text that has been read, and may be the start of a call
        self._output = self.text  # the list that ordinary text goes to at this point
        self._parsing = self._parse_answer()

    def push(self, text: str, is_last: bool) -> None:
        self._unread += text
        next(self._parsing, None)
        if is_last and not self.is_complete:
            self._output.append(self._held + self._unread)

    def _parse_answer(self) -> Parsing[None]:
        yield from self._parse_reasoning()
        if self._format.tools:
            yield from self._parse_text_and_calls()
        # The rest is plain text.
        while not self.is_complete:
            self.text.append(self._consume(len(self._unread)))
            yield

    def _parse_reasoning(self) -> Parsing[None]:
        if self._format.reasoning == "none":
            return
        if self._format.reasoning == "possible":
            has_reasoning = yield from self._skip_marker(THINK)
            if not has_reasoning:
                return
        self._output = self.reasoning
        yield from self._skip_characters("\n")
        yield from self._copy_until(END_THINK)
        self._output = self.text
        self._held = ""
        yield from self._skip_characters("\n")

    def _parse_text_and_calls(self) -> Parsing[None]:
        """Returns once no further call can come."""
        call_format = self._format.call_format
        while True:
            if call_format.opening:
                yield from self._copy_until(call_format.opening)
            is_call = yield from self._parse_call()
            if not is_call:
                if call_format.opening:
                    continue
                return  # without a marker, a call cannot follow plain text
            if self._format.is_single_call:
                self.is_complete = True
                return
            yield from self._skip_rest_of_call()
            if call_format.closing:
                yield from self._skip_marker(call_format.closing)
            yield from self._skip_characters(" \n;")

    def _parse_call(self) -> Parsing[bool]:
        """Reads a call up to the end of its arguments, and returns whether it was one.

        If it was not, all that was held becomes plain text.
        """
        while not self._unread.lstrip():
            yield
        num_spaces = len(self._unread) - len(self._unread.lstrip())
        self._held += self._consume(num_spaces)
        start = len(self._held)

        braces = _BraceCounter()
        is_in_object = self._unread[0] == "{"
        while is_in_object:
            character = yield from self._next_character()
            self._held += character
            braces.feed(character)
            if character == "{":
                head = _CALL_HEAD.fullmatch(self._held, start)
                if head and head["name"] in self._tool_names:
                    self._start_call(head["name"], "{")
                    yield from self._stream_arguments(braces)
                    return True
            is_in_object = braces.depth > 0

        if self._parse_whole_call(self._held[start:]):
            return True
        self.text.append(self._held)
        self._held = ""
        return False

    def _stream_arguments(self, braces: "_BraceCounter") -> Parsing[None]:
        """Passes the arguments on as they come, until only the call's own brace is open."""
        self.is_in_arguments = True
        while braces.depth > 1:
            character = yield from self._next_character()
            braces.feed(character)
            self.tool_calls.append(ToolCall(self.num_tool_calls - 1, "", "", character))
        self.is_in_arguments = False

    def _parse_whole_call(self, source: str) -> bool:
        """Returns whether `source` is the JSON of a call to a known tool, and emits it if so."""
        try:
            call = checks.json_object("call", source)
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = checks.json_object("arguments", arguments)
        except NanoserveError:
            return False
        if call.get("name") not in self._tool_names:
            return False
        self._start_call(call["name"], json.dumps(arguments, ensure_ascii=False))
        return True

    def _start_call(self, name: str, arguments: str) -> None:
        index = self.num_tool_calls
        self.tool_calls.append(ToolCall(index, f"{self._call_id_prefix}{index}", name, arguments))
        self.num_tool_calls += 1
        self._held = ""

    def _skip_rest_of_call(self) -> Parsing[None]:
        """Skips any keys after the arguments, and the closing brace, which a model may forget."""
        has_more_keys = yield from self._skip_marker(",")
        if not has_more_keys:
            yield from self._skip_marker("}")
            return
        braces = _BraceCounter(depth=1)
        while braces.depth:
            character = yield from self._next_character()
            braces.feed(character)

    def _copy_until(self, marker: str) -> Parsing[None]:
        """Outputs the text before the marker. The marker and the white space before it are held."""
        while marker not in self._unread:
            self._copy_before(partial_match_start(self._unread, marker))
            yield
        self._copy_before(self._unread.find(marker))
        self._held = self._consume(self._unread.find(marker) + len(marker))

    def _copy_before(self, index: int) -> None:
        """Outputs the unread text before `index`, but leaves its trailing white space unread."""
        length = len(self._unread[:index].rstrip())
        self._output.append(self._consume(length))

    def _skip_marker(self, marker: str) -> Parsing[bool]:
        """Skips the marker if only white space comes before it, and returns whether it did."""
        rest = self._unread.lstrip()
        while rest != marker and marker.startswith(rest):  # it is too early to tell
            yield
            rest = self._unread.lstrip()
        if not rest.startswith(marker):
            return False
        self._unread = rest[len(marker) :]
        return True

    def _skip_characters(self, characters: str) -> Parsing[None]:
        """Skips any run of these characters."""
        self._unread = self._unread.lstrip(characters)
        while not self._unread:
            yield
            self._unread = self._unread.lstrip(characters)

    def _next_character(self) -> Parsing[str]:
        while not self._unread:
            yield
        return self._consume(1)

    def _consume(self, length: int) -> str:
        consumed = self._unread[:length]
        self._unread = self._unread[length:]
        return consumed


class _BraceCounter:
    """Counts the JSON objects that are open. Braces inside strings do not count."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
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
