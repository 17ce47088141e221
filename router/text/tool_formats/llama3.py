"""The format of Llama 3.1 to 3.3. It has no marker, so a call must start the answer.

{"name": "weather", "parameters": {"city": "Paris"}}
"""

from collections.abc import Mapping

from nanoserve.router.text.tool_formats.json_calls import JsonObjectFormat
from nanoserve.router.text.tool_formats.reader import WHITE_SPACE, AnswerReader, Parsing
from nanoserve.router.text.tool_formats.rules import Rules
from nanoserve.router.text.tool_formats.schemas import Schema


class Llama3Format(JsonObjectFormat):
    """An answer is either calls or text."""

    def parse(self, reader: AnswerReader) -> Parsing[None]:
        while (yield from self.parse_call(reader)):
            yield from reader.skip_characters(WHITE_SPACE + ";")

    def calls_expression(self, rules: Rules, tools: Mapping[str, Schema], is_single: bool) -> str:
        # The models were trained on one call in a turn.
        return super().calls_expression(rules, tools, is_single=True)

    def free_text_expression(self, rules: Rules, calls: str) -> str:
        return r"/\s*[^{\s](?s:.*)/"


CALLS = Llama3Format(opening="", arguments_key="parameters")
