"""Sorts an answer's text, as it comes, into reasoning, plain text and tool calls.

The parser is a generator that yields whenever it needs more text. What it makes of an answer does
not depend on how that is cut into pieces, and what only looked like a call comes out as text.
"""

import json
import re
from collections.abc import Generator
from typing import TypeVar

from nanoserve.common.api import checks
from nanoserve.common.api.completion import ToolCall
from nanoserve.common.errors import NanoserveError
from nanoserve.router.text.answer_format import END_THINK, THINK, AnswerFormat
from nanoserve.router.text.detokenizer import possible_start

Result = TypeVar("Result")
Steps = Generator[None, None, Result]

# A call up to the start of its arguments. One that is written otherwise is not streamed.
_HEAD = re.compile(
    r"""\{ \s* ("type" \s*:\s* "function" \s*,\s*)? "name" \s*:\s* "(?P<name>[^"]*)" \s*,\s*
        "(arguments|parameters)" \s*:\s* \{""",
    re.VERBOSE,
)


class AnswerParser:
    def __init__(self, form: AnswerFormat, id_prefix: str) -> None:
        # What is new; the caller empties these.
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        self.num_calls = 0
        self.is_in_arguments = False
        self.is_complete = False  # it has the one call that was wanted
        self._form, self._id_prefix = form, id_prefix
        self._names = [tool["name"] for tool in form.tools]
        self._unread = ""
        self._held = ""  # read, and perhaps the start of a call
        self._target = self.text
        self._steps = self._parse()

    def push(self, text: str, final: bool) -> None:
        self._unread += text
        next(self._steps, None)
        if final and not self.is_complete:
            self._target.append(self._held + self._unread)

    def _parse(self) -> Steps[None]:
        form = self._form
        if form.reasoning == "begun" or (
            form.reasoning != "none" and (yield from self._skip(THINK))
        ):
            self._target = self.reasoning
            yield from self._skip_all("\n")
            yield from self._copy_until(END_THINK)
            self._target, self._held = self.text, ""
            yield from self._skip_all("\n")
        while form.tools:
            if form.calls.opening:
                yield from self._copy_until(form.calls.opening)
            if (yield from self._call()):
                if form.is_single_call:
                    self.is_complete = True
                    return
                yield from self._skip_rest_of_call()
                if form.calls.closing:
                    yield from self._skip(form.calls.closing)
                yield from self._skip_all(" \n;")
            elif not form.calls.opening:
                break
        while True:
            self.text.append(self._take(len(self._unread)))
            yield

    def _call(self) -> Steps[bool]:
        """Reads a call up to the end of its arguments, or gives what it has read to the text."""
        while not self._unread.lstrip():
            yield
        self._held += self._take(len(self._unread) - len(self._unread.lstrip()))
        start, nesting = len(self._held), _Nesting()
        while nesting.depth or (len(self._held) == start and self._unread[0] == "{"):
            self._held += (character := (yield from self._next_character()))
            nesting.feed(character)
            head = character == "{" and _HEAD.fullmatch(self._held, start)
            if head and head["name"] in self._names:
                self._begin_call(head["name"], "{")
                self.is_in_arguments = True
                while nesting.depth > 1:
                    nesting.feed(character := (yield from self._next_character()))
                    self.calls.append(ToolCall(self.num_calls - 1, "", "", character))
                self.is_in_arguments = False
                return True
        if self._call_as_a_whole(self._held[start:]):
            return True
        self.text.append(self._held)
        self._held = ""
        return False

    def _skip_rest_of_call(self) -> Steps[None]:
        """Keys after the arguments, and the closing brace, which a model may forget."""
        if not (yield from self._skip(",")):
            yield from self._skip("}")
            return
        nesting = _Nesting(depth=1)
        while nesting.depth:
            nesting.feed((yield from self._next_character()))

    def _call_as_a_whole(self, source: str) -> bool:
        try:
            call = checks.json_object("call", source)
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = checks.json_object("arguments", arguments)
        except NanoserveError:
            return False
        if is_known := call.get("name") in self._names:
            self._begin_call(call["name"], json.dumps(arguments, ensure_ascii=False))
        return is_known

    def _begin_call(self, name: str, arguments: str) -> None:
        index, self._held = self.num_calls, ""
        self.calls.append(ToolCall(index, f"{self._id_prefix}{index}", name, arguments))
        self.num_calls += 1

    def _copy_until(self, marker: str) -> Steps[None]:
        """Holds the marker, and the white space before it."""
        while (index := self._unread.find(marker)) < 0:
            self._copy_before(possible_start(self._unread, marker))
            yield
        self._copy_before(index)
        self._held = self._take(self._unread.find(marker) + len(marker))

    def _copy_before(self, index: int) -> None:
        self._target.append(self._take(len(self._unread[:index].rstrip())))

    def _skip(self, marker: str) -> Steps[bool]:
        """Passes over the marker, if only white space comes before it."""
        while marker.startswith(rest := self._unread.lstrip()) and rest != marker:
            yield
        if is_there := rest.startswith(marker):
            self._unread = rest[len(marker) :]
        return is_there

    def _skip_all(self, characters: str) -> Steps[None]:
        while not (rest := self._unread.lstrip(characters)):
            self._unread = ""
            yield
        self._unread = rest

    def _next_character(self) -> Steps[str]:
        while not self._unread:
            yield
        return self._take(1)

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken


class _Nesting:
    """How many JSON objects are open."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._is_in_string = self._is_escaped = False

    def feed(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif self._is_in_string:
            self._is_escaped = character == "\\"
        else:
            self.depth += (character == "{") - (character == "}")
