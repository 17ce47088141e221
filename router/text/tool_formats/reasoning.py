"""How a model sets its reasoning apart: between two markers, or as a message of its own."""

from dataclasses import dataclass
from typing import Literal

from nanoserve.router.text.tool_formats.reader import AnswerReader, Output, Parsing
from nanoserve.router.text.tool_formats.rules import LINE_BREAKS, Rules

# Where a prompt leaves the model: where reasoning may open, inside it, or with no more to come.
ReasoningState = Literal["possible", "begun", "none"]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """An answer may start with `opening REASONING closing`."""

    opening: str
    closing: str
    text_opening: str = ""  # what the text after the reasoning starts with
    # The parts of the format's text that a tokenizer may have as single tokens.
    markers: tuple[str, ...]

    @property
    def empty(self) -> str:
        """How an answer starts that does not reason."""
        return self.text_opening or f"{self.opening}\n\n{self.closing}\n\n"

    def is_turned_off_by(self, prompt: str) -> bool:
        """A prompt turns reasoning off by closing it, or by opening the text."""
        return prompt.rstrip().endswith(self.text_opening or self.closing)

    def parse(self, reader: AnswerReader, is_begun: bool) -> Parsing[None]:
        """Reads the reasoning, if the answer has any."""
        if not is_begun:
            # Some models write the closing marker alone, to say that they will not reason.
            if not (yield from reader.peek(self.opening, self.closing)):
                return
            yield from reader.skip(self.opening)
            yield from reader.skip_characters("\n")
        yield from reader.copy_until(reader.reasoning.append, self.closing, is_trimmed=True)
        yield from reader.skip(self.closing)
        yield from reader.skip_characters("\n")

    def expression(self, rules: Rules, is_begun: bool) -> str:
        """Matches what `parse` reads. The reasoning itself is never constrained."""
        rest = f"{rules.text_through(self.closing)} {self.expression_after_closing(rules)}"
        return rest if is_begun else f"({LINE_BREAKS} {rules.literal(self.opening)} {rest})?"

    def expression_after_closing(self, rules: Rules) -> str:
        return LINE_BREAKS


@dataclass(frozen=True, kw_only=True)
class MessageReasoningFormat(ReasoningFormat):
    """An answer is several messages, each `HEADER BODY closing`, with `separator` between them.

    The header is `opening` for reasoning, and `text_opening` for text.
    """

    separator: str

    def parse(self, reader: AnswerReader, is_begun: bool) -> Parsing[None]:
        output: Output | None = reader.reasoning.append
        if not is_begun:
            output = yield from self.parse_header(reader)
        while output:
            yield from reader.copy_until(output, self.closing)
            yield from reader.skip(self.closing)
            yield from reader.skip_closing(self.separator)
            output = yield from self.parse_header(reader)

    def parse_header(self, reader: AnswerReader) -> Parsing[Output | None]:
        """Returns where the message's body goes, or None if no header comes next."""
        if (yield from reader.skip(self.opening.strip())):
            return reader.reasoning.append
        if (yield from reader.skip(self.text_opening.strip())):
            return reader.write_text
        return None

    def expression_after_closing(self, rules: Rules) -> str:
        return rules.literal(self.separator)


THINK = ReasoningFormat(opening="<think>", closing="</think>", markers=("<think>", "</think>"))

# The tool calls of these two families are not supported.
MUSE = MessageReasoningFormat(
    opening=" to=self<|message|>",
    text_opening=" to=user<|message|>",
    closing="<|eom|>",
    separator="<|start|>assistant",
    markers=("<|message|>", "<|eom|>", "<|start|>"),
)
INKLING = MessageReasoningFormat(
    opening="<|content_thinking|>",
    text_opening="<|content_text|>",
    closing="<|end_message|>",
    separator="<|message_model|>",
    markers=("<|content_thinking|>", "<|content_text|>", "<|end_message|>", "<|message_model|>"),
)
