"""Reads an answer's text as it comes, and collects the text, reasoning and calls found in it.

A format's parser is a generator that yields whenever it needs more text, so it reads like a parser
of the whole answer. No method here decides anything until more text could not change the decision,
so the result does not depend on how the text is cut into pieces.

"Markup" is a format's fixed text. Its line breaks are optional, and white space may precede it.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from nanoserve.common.api.chat import Json
from nanoserve.common.api.completion import ToolCall
from nanoserve.router.text.stop_strings import partial_match_start

Result = TypeVar("Result")
# A part of a parser. It yields to wait for more text, and returns its result.
Parsing = Generator[None, None, Result]
Output = Callable[[str], None]

WHITE_SPACE = " \t\r\n"
_LONG_RUN = 256  # characters, which is more than any marker or name has
_TOOL_NAME = re.compile(r"[\w.-]{0,129}", re.ASCII)  # one character more than a name may have


class AnswerReader:
    """One choice's unread text, and its results: `text`, `reasoning` and `tool_calls`.

    Text that may be the start of a call is held. It is dropped when the call starts, and is
    released as plain text if it was no call.
    """

    def __init__(
        self, tools: Sequence[Json], is_single_call: bool, call_id: Callable[[int], str]
    ) -> None:
        """`call_id` returns the id for a call's index."""
        self.tools = {tool["name"]: tool for tool in tools}
        self.text: list[str] = []
        self.text_spans: list[range] = []  # where all of `text` so far lies in what was fed
        self.reasoning: list[str] = []
        self.tool_calls: list[ToolCall] = []  # pieces of calls
        self.num_tool_calls = 0
        self.is_in_arguments = False
        self.is_in_markup = False  # what is held or unread is no text, even if the answer ends here
        self.is_complete = False  # only one call was wanted, and it has been read
        self.held = ""
        self._is_single_call = is_single_call
        self._call_id = call_id
        self._unread = ""
        self._num_read = 0  # characters, of which `held` has the last
        self._has_ended = False

    @property
    def num_decided(self) -> int:
        """How many of the characters that were fed are known to be text or not."""
        return self._num_read - len(self.held)

    def feed(self, parsing: Parsing[None], text: str, is_last: bool) -> None:
        """Runs a parser over more text. At the end, what it still waits on is plain text."""
        self._unread += text
        self._has_ended = is_last
        # Only white space piles up unread, and more of it decides nothing. The parser would scan
        # the whole run again for each token.
        if len(self._unread) > _LONG_RUN and not is_last and not text.strip(WHITE_SPACE):
            return
        next(parsing, None)
        if is_last and not (self.is_complete or self.is_in_arguments or self.is_in_markup):
            rest = self.held + self._unread
            self._add_text(rest.rstrip() if self.num_tool_calls else rest, self.num_decided)

    def peek(self, *markers: str) -> Parsing[str]:
        """Returns the marker that comes next, after any white space, or an empty string."""
        while True:
            rest = self._unread.lstrip(WHITE_SPACE)
            for marker in markers:
                if rest.startswith(marker):
                    return marker
            if not any(marker.startswith(rest) for marker in markers):
                return ""
            yield

    def hold(self, markup: str) -> Parsing[bool]:
        """Holds as much of the markup as comes next, and returns whether all of it did."""
        for marker in filter(None, markup.split("\n")):
            if not (yield from self.peek(marker)):
                return False
            self.held += self._consume(self._unread.index(marker) + len(marker))
        return True

    def skip(self, markup: str) -> Parsing[bool]:
        """Drops as much of the markup as comes next, and returns whether all of it did."""
        for line in markup.split("\n"):
            if not (yield from self.hold(line)):
                return False
            self.held = ""
        return True

    def skip_closing(self, markup: str) -> Parsing[bool]:
        """Is like `skip`, and also drops the start of the markup if the answer ends within it."""
        self.is_in_markup = True
        is_whole = yield from self.skip(markup)
        self.is_in_markup = False
        return is_whole

    def skip_characters(self, characters: str, limit: int | None = None) -> Parsing[None]:
        """Drops any run of these characters, or the first `limit` of them."""
        num_skipped = 0
        while num_skipped != limit:
            yield from self._wait_for_text()
            if self._unread[0] not in characters:
                return
            self._consume(1)
            num_skipped += 1

    def next_character(self) -> Parsing[str]:
        yield from self._wait_for_text()
        return self._consume(1)

    def hold_character(self) -> Parsing[str]:
        character = yield from self.next_character()
        self.held += character
        return character

    def hold_name(self) -> Parsing[str]:
        """Holds and returns the run of characters that could be a tool's name."""
        while True:
            rest = self._unread.lstrip(WHITE_SPACE)
            match = _TOOL_NAME.match(rest)
            if match and match.end() < len(rest):
                self.held += self._consume(len(self._unread) - len(rest) + match.end())
                return match[0]
            yield

    def hold_until(self, *markers: str) -> Parsing[str]:
        """Holds and returns the text before the first of the markers, which stays unread."""
        start = len(self.held)
        yield from self.copy_until(self._append_to_held, *markers)
        return self.held[start:]

    def copy_until(self, output: Output, *markers: str, is_trimmed: bool = False) -> Parsing[str]:
        """Outputs the text before the first of the markers. Returns it, and leaves it unread.

        If `is_trimmed`, the white space before the marker stays unread too.
        """
        while True:
            end = len(self._unread)
            found = ""
            if not self._has_ended:
                for marker in markers:
                    end = min(end, partial_match_start(self._unread, marker))
            for marker in markers:
                index = self._unread.find(marker, 0, end + len(marker))
                if index >= 0:
                    end = index
                    found = marker
            if is_trimmed and (found or not self._has_ended):
                end = len(self._unread[:end].rstrip(WHITE_SPACE))
            output(self._consume(end))
            if found:
                return found
            yield

    def copy_rest(self) -> Parsing[None]:
        """The rest of the answer is plain text."""
        self.release()
        yield from self.copy_until(self.write_text)

    def release(self) -> None:
        """What was held is plain text after all."""
        self.write_text(self.held)
        self.held = ""

    def write_text(self, text: str) -> None:
        """Outputs the characters that were read last as plain text."""
        self._add_text(text, self._num_read - len(text))

    def start_call(self, name: str) -> None:
        index = self.num_tool_calls
        self.tool_calls.append(ToolCall(index, self._call_id(index), name, ""))
        self.num_tool_calls += 1
        self.is_in_arguments = True
        self.held = ""

    def write_arguments(self, json_text: str) -> None:
        if json_text:
            self.tool_calls.append(ToolCall(self.num_tool_calls - 1, "", "", json_text))

    def write_string_part(self, text: str) -> None:
        """Writes a part of a JSON string, whose quotes the caller writes."""
        self.write_arguments(to_json(text)[1:-1])

    def end_call(self) -> Parsing[None]:
        """Never returns if only one call was wanted, because the answer is then complete."""
        self.is_in_arguments = False
        self.held = ""
        self.is_complete = self._is_single_call
        while self.is_complete:
            yield

    def _add_text(self, text: str, start: int) -> None:
        if not text:
            return
        self.text.append(text)
        end = start + len(text)
        if self.text_spans and self.text_spans[-1].stop == start:
            start = self.text_spans.pop().start
        self.text_spans.append(range(start, end))

    def _wait_for_text(self) -> Parsing[None]:
        while not self._unread:
            yield

    def _append_to_held(self, text: str) -> None:
        self.held += text

    def _consume(self, length: int) -> str:
        consumed = self._unread[:length]
        self._unread = self._unread[length:]
        self._num_read += len(consumed)
        return consumed


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
