"""Harmony, the format of gpt-oss. An answer is several messages, each on a channel.

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>final<|message|>TEXT

A call is a message with a recipient, which stands before or after the channel:

<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Paris"}
"""

import re
from collections.abc import Mapping

from nanoserve.router.text.tool_formats.json_calls import parse_json_arguments
from nanoserve.router.text.tool_formats.reader import AnswerReader, Output, Parsing
from nanoserve.router.text.tool_formats.reasoning import MessageReasoningFormat
from nanoserve.router.text.tool_formats.rules import Rules
from nanoserve.router.text.tool_formats.schemas import Schema
from nanoserve.router.text.tool_formats.tool_format import ToolFormat

_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_START = "<|start|>"
_MARKERS = _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _START


class HarmonyReasoningFormat(MessageReasoningFormat):
    """Reads every message of an answer, calls included."""

    def parse_header(self, reader: AnswerReader) -> Parsing[Output | None]:
        start = yield from reader.peek(_CHANNEL, "to=")
        if not start:
            return None
        reader.is_in_markup = start == _CHANNEL  # text may start with "to="
        header = yield from reader.hold_until(_MESSAGE)
        reader.is_in_markup = False
        recipient = re.search(r"to=(functions\.)?([^\s<]*)", header)
        if recipient:
            yield from reader.hold(_MESSAGE)
            if recipient[2] in reader.tools:
                yield from parse_json_arguments(reader, recipient[2])
            reader.release()
            return reader.write_text
        yield from reader.skip(_MESSAGE)
        # Commentary before a call counts as reasoning, because the template refuses a turn that
        # has reasoning, text and a call.
        is_reasoning = re.search("analysis|commentary", header)
        return reader.reasoning.append if is_reasoning else reader.write_text


class HarmonyFormat(ToolFormat):
    """A call ends the model's turn, so an answer has one at most."""

    def parse(self, reader: AnswerReader) -> Parsing[None]:
        yield from self.parse_call(reader)

    def parse_call(self, reader: AnswerReader) -> Parsing[bool]:
        yield from REASONING.parse(reader, is_begun=False)
        return reader.num_tool_calls > 0

    def call_expression(self, rules: Rules, name: str, arguments: Schema) -> str:
        recipient = rules.literal(f" to=functions.{name}")
        channel = rules.literal(f"{_CHANNEL}commentary")
        content_type = f'(" json" | " "? {rules.literal(_CONSTRAIN)} "json")?'
        header = f"({recipient} {channel} | {channel} {recipient}) {content_type}"
        return f"{header} {rules.literal(_MESSAGE)} {arguments.json_rule(rules)}"

    def calls_expression(self, rules: Rules, tools: Mapping[str, Schema], is_single: bool) -> str:
        return super().calls_expression(rules, tools, is_single=True)

    def free_text_expression(self, rules: Rules, calls: str) -> str:
        return rules.text_without(_END)


REASONING = HarmonyReasoningFormat(
    opening=f"{_CHANNEL}analysis{_MESSAGE}",
    text_opening=f"{_CHANNEL}final{_MESSAGE}",
    closing=_END,
    separator=f"{_START}assistant",
    markers=_MARKERS,
)
CALLS = HarmonyFormat(opening="", markers=_MARKERS)
