"""What every tool-call format has: a parser and a grammar for calls that follow a marker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nanoserve.common.api.chat import Json
from nanoserve.router.text.tool_formats.reader import WHITE_SPACE, AnswerReader, Parsing
from nanoserve.router.text.tool_formats.rules import ANY_TEXT, Rules
from nanoserve.router.text.tool_formats.schemas import Schema


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """How a model writes tool calls. A subclass defines a single call.

    Either each call follows an `opening` of its own, or one `opening` starts a list of calls:

        opening CALL separator opening CALL
        opening list_opening CALL separator CALL list_closing closing
    """

    opening: str
    other_openings: tuple[str, ...] = ()  # what some models write in its place
    separator: str = "\n"
    list_opening: str = ""
    list_closing: str = ""  # empty if the calls are no list
    closing: str = ""
    # The parts of the format's text that a tokenizer may have as single tokens.
    markers: tuple[str, ...] = ()
    # The marker without which a call's arguments are incomplete, if there is one.
    arguments_closing: str = ""
    has_short_ids: bool = False  # a call's id must be nine letters and digits
    # Some templates cannot render a call. This regex matches a prompt that asks for this format.
    instruction: str = ""

    @abstractmethod
    def parse_call(self, reader: AnswerReader) -> Parsing[bool]:
        """Reads one call, and returns whether it was one. If not, what it read is still held."""

    @abstractmethod
    def call_expression(self, rules: Rules, name: str, arguments: Schema) -> str:
        """Matches one call of one tool."""

    def write_calls(self, functions: Sequence[Json]) -> str:
        """Writes calls as the model would, for the history in a template that cannot render them.

        Only a format with an `instruction` needs this.
        """
        return ""

    def parse(self, reader: AnswerReader) -> Parsing[None]:
        """Reads the rest of the answer, in which text and calls may alternate."""
        while True:
            openings = self.opening, *self.other_openings
            opening = yield from reader.copy_until(reader.write_text, *openings, is_trimmed=True)
            yield from reader.hold(opening)
            num_earlier_calls = reader.num_tool_calls
            if self.list_closing:
                yield from self._parse_list(reader)
            else:
                yield from self.parse_call(reader)
            if reader.num_tool_calls > num_earlier_calls and not reader.held:
                yield from reader.skip_characters(WHITE_SPACE)
            reader.release()

    def calls_expression(self, rules: Rules, tools: Mapping[str, Schema], is_single: bool) -> str:
        """Matches what follows the first `opening`."""
        call = rules.one_of(self.call_expression(rules, *tool) for tool in tools.items())
        separator = self.separator if self.list_closing else self.separator + self.opening
        further_calls = "" if is_single else f"({rules.markup(separator)} {call})*"
        list_opening = rules.markup(self.list_opening)
        closing = rules.markup(self.list_closing + self.closing)
        return rules.rule(f"{list_opening} {call} {further_calls} {closing}")

    def free_text_expression(self, rules: Rules, calls: str) -> str:
        """Matches any text, in which an `opening` must be followed by `calls`."""
        openings = self.opening, *self.other_openings
        text = ANY_TEXT
        for opening in openings:
            text = rules.text_without(opening, text)
        with_calls = [f"{rules.text_through(opening, text)} {calls}" for opening in openings]
        return rules.one_of([text, *with_calls])

    def _parse_list(self, reader: AnswerReader) -> Parsing[None]:
        if not (yield from reader.hold(self.list_opening.strip())):
            return
        while (yield from self.parse_call(reader)):
            yield from reader.skip(self.separator.strip())
            if (yield from reader.skip_closing(self.list_closing)):
                yield from reader.skip_closing(self.closing)
                return
