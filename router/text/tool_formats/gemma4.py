"""The format of Gemma 4. Arguments look like JSON with bare keys, and a marker for quotes.

<|channel>thought
REASONING<channel|><|tool_call>call:weather{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>

The parser also reads JSON's own strings, so the grammar can fall back on JSON for a value whose
schema it cannot otherwise enforce.
"""

import re

from nanoserve.router.text.tool_formats.reader import AnswerReader, Parsing, to_json
from nanoserve.router.text.tool_formats.reasoning import ReasoningFormat
from nanoserve.router.text.tool_formats.rules import Member, Rules, quoted
from nanoserve.router.text.tool_formats.schemas import Schema
from nanoserve.router.text.tool_formats.tag_calls import as_json
from nanoserve.router.text.tool_formats.tool_format import ToolFormat

_OPENING = "<|tool_call>"
_CLOSING = "<tool_call|>"
_QUOTE = '<|"|>'
_MAX_COUNTED_ITEMS = 2**31 - 1  # llguidance's limit on a repetition
_BARE_KEY = re.compile(r'[^\s:,{}\[\]"<]([^:}<]*[^\s:}<])?')


class Gemma4Format(ToolFormat):
    """Translates the arguments into JSON as they come."""

    def parse_call(self, reader: AnswerReader) -> Parsing[bool]:
        if not (yield from reader.hold("call:")):
            return False
        name = yield from reader.hold_name()
        if name not in reader.tools or not (yield from reader.hold("{")):
            return False
        reader.start_call(name)
        yield from _translate_object(reader)
        yield from reader.end_call()
        yield from reader.skip_closing(_CLOSING)
        return True

    def call_expression(self, rules: Rules, name: str, arguments: Schema) -> str:
        return f"{quoted(f'call:{name}')} {_value_rule(rules, arguments)} {rules.literal(_CLOSING)}"


def _translate_object(reader: AnswerReader) -> Parsing[None]:
    """Starts after the opening brace. It does not recurse, because a model may nest without end."""
    reader.write_arguments("{")
    closers = ["}"]  # for the objects and arrays that are open
    is_at_key = True
    while closers:
        marker = yield from reader.peek(_QUOTE, _CLOSING, *'{[]},:"')
        if marker == _CLOSING:  # the model forgot to close them
            reader.write_arguments("".join(reversed(closers)))
            return
        yield from reader.skip(marker)
        if marker == _QUOTE:
            reader.write_arguments('"')
            yield from reader.copy_until(reader.write_string_part, _QUOTE)
            yield from reader.skip(_QUOTE)
            reader.write_arguments('"')
        elif marker == '"':
            yield from _copy_json_string(reader)
        elif marker in ("{", "["):
            reader.write_arguments(marker)
            closers.append("}" if marker == "{" else "]")
            is_at_key = marker == "{"
        elif marker in ("}", "]"):
            reader.write_arguments(closers.pop())
        elif marker:
            reader.write_arguments(f"{marker} ")
            is_at_key = marker == "," and closers[-1] == "}"
        elif is_at_key:
            key = yield from reader.hold_until(":", "}", _CLOSING)
            reader.write_arguments(to_json(key.strip()))
        else:
            word = yield from reader.hold_until(",", "}", "]", _CLOSING)
            reader.write_arguments(as_json(word) or to_json(word.strip()))


def _copy_json_string(reader: AnswerReader) -> Parsing[None]:
    """Starts after the opening quote."""
    reader.write_arguments('"')
    character = ""
    while character != '"':
        character = yield from reader.next_character()
        reader.write_arguments(character)
        if character == "\\":
            reader.write_arguments((yield from reader.next_character()))


def _value_rule(rules: Rules, schema: Schema) -> str:
    def write_body() -> str:
        return " | ".join(_typed_expression(rules, each) for each in schema.alternatives())

    return rules.recursive_rule(schema.identity, write_body)


def _typed_expression(rules: Rules, schema: Schema) -> str:
    string = schema.bare_string()
    if string:
        return f"{rules.literal(_QUOTE)} {rules.text_through(_QUOTE, string)}"
    if schema.type == "array" and schema.restrictions <= {"items", "minItems", "maxItems"}:
        return _array_expression(rules, schema)
    is_plain = schema.restrictions <= {"properties", "required", "additionalProperties"}
    if schema.type == "object" and is_plain:
        return _object_expression(rules, schema)
    if schema.type == "null":
        return '"null" | "None"'  # the first templates wrote Python's spelling
    return schema.json_rule(rules)


def _array_expression(rules: Rules, schema: Schema) -> str:
    min_items = schema.get("minItems", 0)
    max_items = schema.get("maxItems", -1)
    items = schema.keywords.get("items", {})
    is_counted = 0 <= min_items <= _MAX_COUNTED_ITEMS and max_items <= _MAX_COUNTED_ITEMS
    if max_items == 0 or not is_counted or not isinstance(items, dict):
        return schema.json_rule(rules)
    item = _value_rule(rules, schema.part(items))
    max_further = max_items - 1 if max_items > 0 else ""
    further = f'("," {item}){{{max(min_items - 1, 0)},{max_further}}}' if max_items != 1 else ""
    return f'"[" ({item} {further}){"" if min_items else "?"} "]"'


def _object_expression(rules: Rules, schema: Schema) -> str:
    keys = schema.keys
    listed = []
    for key in sorted(keys, key=str.lower):  # the template sorts them, so the model does
        spelling = key if _BARE_KEY.fullmatch(key) else to_json(key)
        value = _value_rule(rules, schema.value_of(key))
        listed.append(Member(f'{quoted(spelling)} ":" {value}', keys[key]))
    unlisted = ""
    if schema.has_other_keys:
        unlisted = f'{rules.other_key(keys)} ":" {_value_rule(rules, schema.value_of(None))}'
    members = rules.members(listed, unlisted, separator='","')
    return f'"{{" {members} "}}"'


CALLS = Gemma4Format(opening=_OPENING, separator="", markers=(_OPENING, _CLOSING, _QUOTE))
REASONING = ReasoningFormat(
    opening="<|channel>thought", closing="<channel|>", markers=("<|channel>", "<channel|>")
)
