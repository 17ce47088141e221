"""The formats of Mistral. Older models write a list, and newer ones a marker for each call.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Paris"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[ARGS]{"city": "Paris"}
[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Paris"}

The id that a model writes is dropped, because nothing makes it unique.
"""

from collections.abc import Mapping

from nanoserve.router.text.tool_formats.json_calls import JsonObjectFormat, NameAndJsonFormat
from nanoserve.router.text.tool_formats.reader import AnswerReader, Parsing
from nanoserve.router.text.tool_formats.reasoning import ReasoningFormat
from nanoserve.router.text.tool_formats.rules import Rules
from nanoserve.router.text.tool_formats.schemas import Schema

_TOOL_CALLS = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGS = "[ARGS]"
_ID = "/[a-zA-Z0-9]{9}/"


class MistralListFormat(JsonObjectFormat):
    """The models with a SentencePiece tokenizer write a space before the list."""

    def calls_expression(self, rules: Rules, tools: Mapping[str, Schema], is_single: bool) -> str:
        return f'" "? {super().calls_expression(rules, tools, is_single)}'


class MistralArgsFormat(NameAndJsonFormat):
    """Some of the models write an id after the name."""

    def parse_name_closing(self, reader: AnswerReader) -> Parsing[bool]:
        if (yield from reader.hold(_CALL_ID)):
            yield from reader.hold_name()
        return (yield from reader.hold(_ARGS))

    def name_closing_expression(self, rules: Rules) -> str:
        return f"({rules.literal(_CALL_ID)} {_ID})? {rules.literal(_ARGS)}"


LIST_CALLS = MistralListFormat(
    opening=_TOOL_CALLS,
    list_opening="[",
    separator=", ",
    list_closing="]",
    further_keys=rf'(", \"id\": \"" {_ID} "\"")?',
    markers=(_TOOL_CALLS,),
    has_short_ids=True,
)
ARGS_CALLS = MistralArgsFormat(
    opening=_TOOL_CALLS, separator="", markers=(_TOOL_CALLS, _CALL_ID, _ARGS), has_short_ids=True
)
REASONING = ReasoningFormat(opening="[THINK]", closing="[/THINK]", markers=("[THINK]", "[/THINK]"))
