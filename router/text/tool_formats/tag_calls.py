"""The formats that write each argument between tags, and strings without quotes or escapes.

Such text does not tell the number 1 from the string "1", so the tool's schema decides.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.tool_formats.reader import AnswerReader, Output, Parsing, to_json
from nanoserve.router.text.tool_formats.rules import ANY_TEXT, LINE_BREAKS, Member, Rules, quoted
from nanoserve.router.text.tool_formats.schemas import Schema, type_of
from nanoserve.router.text.tool_formats.tool_format import ToolFormat

# Many templates print a value with Python's str(), and models learnt that spelling.
_PYTHON_SPELLINGS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_PYTHON_LITERAL = re.compile(r"True|False|None|[\[{].*", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class TagFormat(ToolFormat):
    """A call is `name_opening NAME name_closing ARGUMENT... arguments_closing call_closing`.

    An argument is `key_opening KEY key_closing padding VALUE padding value_closing`.
    """

    name_opening: str = ""
    name_closing: str = ""
    key_opening: str
    key_closing: str
    padding: str = ""
    value_closing: str
    call_closing: str = ""
    # Where a format says itself whether a value is a string, one of these follows `key_closing`.
    string_flag: str = ""
    json_flag: str = ""

    def parse_call(self, reader: AnswerReader) -> Parsing[bool]:
        if not (yield from reader.hold(self.name_opening)):
            return False
        name = yield from reader.hold_name()
        if name not in reader.tools or not (yield from reader.hold(self.name_closing)):
            return False
        if not (yield from reader.peek(*self._followers)):
            return False

        arguments = Schema.of_arguments(reader.tools[name]).alternatives()
        reader.start_call(name)
        reader.write_arguments("{")
        comma = ""
        while (yield from reader.skip(self.key_opening)):
            key = yield from reader.hold_until(self.key_closing.split("\n")[0])
            yield from reader.skip(self.key_closing)
            reader.write_arguments(f"{comma}{to_json(key)}: ")
            schemas = [each for one in arguments for each in one.value_of(key).alternatives()]
            yield from self._parse_value(reader, schemas)
            comma = ", "
        yield from reader.skip(self.arguments_closing)
        reader.write_arguments("}")
        yield from reader.end_call()
        yield from reader.skip_closing(self.call_closing)
        return True

    def call_expression(self, rules: Rules, name: str, arguments: Schema) -> str:
        head = f"{rules.markup(self.name_opening)} {quoted(name)} {rules.markup(self.name_closing)}"
        objects = [self._arguments_expression(rules, each) for each in arguments.alternatives()]
        tail = rules.markup(self.arguments_closing + self.call_closing)
        return f"{head} {LINE_BREAKS} {rules.one_of(objects)} {tail}"

    @property
    def _followers(self) -> list[str]:
        """What may come after a value. A value can hold its closing tag before anything else."""
        markers = self.key_opening, self.arguments_closing, self.call_closing.strip()
        return list(filter(None, markers))

    def _parse_value(self, reader: AnswerReader, schemas: list[Schema]) -> Parsing[None]:
        is_string = all(schema.bare_string() for schema in schemas)
        is_json = False
        if self.string_flag:
            is_string = yield from reader.skip(self.string_flag)
            is_json = not is_string and (yield from reader.skip(self.json_flag))
        if is_string:
            reader.write_arguments('"')
            yield from self._copy_value(reader, reader.write_string_part)
            reader.write_arguments('"')
            return

        parts: list[str] = []
        if is_json:
            schemas = []
        may_be_any_text = any(each.bare_string() and not each.constants for each in schemas)

        def is_whole() -> bool:
            return may_be_any_text or not _ends_in_json_string("".join(parts))

        yield from self._copy_value(reader, parts.append, is_whole)
        reader.write_arguments(_to_json_value("".join(parts), schemas))

    def _copy_value(
        self, reader: AnswerReader, output: Output, is_whole: Callable[[], bool] = lambda: True
    ) -> Parsing[None]:
        yield from reader.skip_characters(self.padding, len(self.padding))
        padded_closing = self.padding + self.value_closing
        while True:
            closing = yield from reader.copy_until(output, padded_closing, self.value_closing)
            yield from reader.skip(self.value_closing)
            if (yield from reader.peek(*self._followers)) and is_whole():
                return
            output(closing)

    def _arguments_expression(self, rules: Rules, schema: Schema) -> str:
        unsupported = schema.restrictions - _OBJECT_KEYWORDS
        if unsupported and schema.is_strict:
            problem = f"{min(unsupported)} at the top of {schema.name}'s parameters"
            message = f"this model's tool format cannot enforce {problem}"
            raise NanoserveError(Reason.INVALID_GRAMMAR, message, field="tools")

        def argument(key: str, value: Schema) -> str:
            head = f"{rules.markup(self.key_opening)} {key} {rules.markup(self.key_closing)}"
            return rules.rule(f"{head} {self._value_expression(rules, value)} {LINE_BREAKS}")

        listed = [
            Member(argument(quoted(key), schema.value_of(key)), is_required)
            for key, is_required in schema.keys.items()
        ]
        unlisted = ""
        if schema.has_other_keys:
            unlisted = argument(rules.other_key(schema.keys), schema.value_of(None))
        return rules.members(listed, unlisted, separator="")

    def _value_expression(self, rules: Rules, schema: Schema) -> str:
        """Matches a value through its closing tag."""
        closing = self.padding + self.value_closing
        followers = " | ".join(map(quoted, self._followers))
        early_end = rf"{ANY_TEXT} {quoted(self.value_closing)} /\s*/ ({followers}) {ANY_TEXT}"
        string_opening = rules.literal(self.string_flag + self.padding)
        json_opening = rules.literal(self.json_flag + self.padding)
        expressions = []
        for each in schema.alternatives():
            string = each.bare_string()
            if string:
                text = rules.terminal(f"{string} & ~({early_end})")
                expressions.append(f"{string_opening} {rules.text_through(closing, text)}")
                continue
            spellings = [each.json_rule(rules)]
            if not each.constants:
                spellings += _PYTHON_SPELLINGS.get(each.type, [])
            expressions.append(f"{json_opening} {rules.one_of(spellings)} {rules.literal(closing)}")
        return rules.one_of(expressions)


def _to_json_value(text: str, schemas: list[Schema]) -> str:
    """Returns the JSON of the value that `text` spells. With no schemas, any type is allowed."""
    if any(text in schema.constants for schema in schemas):
        return to_json(text)
    json_text = as_json(text)
    if json_text is None:
        return to_json(text)
    # Quotes are JSON's only where the grammar could not have the string written bare.
    types = {each.type.replace("integer", "number") for each in schemas if not each.bare_string()}
    is_allowed = not schemas or "" in types or type_of(json.loads(json_text)) in types
    is_string_allowed = any(schema.type == "string" for schema in schemas)
    return json_text if is_allowed or not is_string_allowed else to_json(text)


def as_json(text: str) -> str | None:
    """Returns the JSON of a value in JSON's or Python's spelling, and None for other text."""
    text = text.strip()
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=_refuse_constant)
        return text
    if _PYTHON_LITERAL.fullmatch(text):
        # Python's parser raises MemoryError for deep nesting.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
            with suppress(NanoserveError):
                return to_json(checks.json_object("value", {"value": value})["value"])
    return None


def _ends_in_json_string(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error).startswith("Unterminated string")
    return False


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
