"""Feeds damaged answers to each tool-call and reasoning parser, and damaged tools to grammars."""

import json
import re
from functools import cache, partial

import pytest

from nanoserve import Chat
from nanoserve.common.api.completion import join_calls
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.tool_formats.registry import REASONING_FORMATS, TOOL_FORMATS
from tests.fuzz.mutations import JsonMutator, damage_text
from tests.fuzz.properties import Refused, check_cases, counts
from tests.fuzz.requests import SCHEMA
from tests.router.test_tool_formats import LAMP_TOOL, ONE_CALL, PARSES, PLAIN_TEMPLATE, VARIED
from tests.support.formats import MARKER_KINDS, TemplateOnlyModel
from tests.support.tools import QUESTION

VALUES = ["1e999", "-", "NaN", "9" * 5000, "[" * 1200, '{"a":' * 1200, "(" * 300, "-" * 3000 + "1"]
VALUES += ['"\\ud800"', "'\\ud800'", '"\\u12', "{1: 2}", "{[]: 1}", "b'a'", "1j", "...", "'\\N{x}'"]
VALUES += ["(1, 2)", "{1, 2}", "0x" + "f" * 5000, '"\0"', '"a\nb"', "01", "[1,]", "é🦙", "None"]
PUNCTUATION = [*"{}[]<>\"',:=\\\n \0", "lamp", '"name"', '"arguments"', " " * 300]
MUTATE_SCHEMA = JsonMutator([SCHEMA, VARIED])


def damaged_answer(rng, name, reasoning_format):
    """Some reasoning and a few of the format's known answers, with values and markers misplaced."""
    parts = [rng.choice([ONE_CALL[name], rng.choice(PARSES[name])[0]]) for _ in range(3)]
    text = "".join(parts[: rng.randint(1, 3)])
    if rng.random() < 0.5:
        text = re.sub("[tT]rue", lambda _: rng.choice(VALUES), text)
    if rng.random() < 0.4:
        separator = getattr(reasoning_format, "separator", "")
        reasoning = f"{reasoning_format.opening}Hm{reasoning_format.closing}{separator}"
        text = reasoning + rng.choice(["", reasoning_format.text_opening]) + text
    markers = [*TOOL_FORMATS[name].markers, *reasoning_format.markers]
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        text = damage_text(rng, text, rng.choice([markers, markers, PUNCTUATION, VALUES]))
    return text


def parse(answer_format, text, cuts):
    parser = AnswerParser(answer_format, "seed")
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        parser.push(text[start:end], is_last=end is None)
        # A stream stops at the piece that completes its only call.
        if parser.is_complete:
            break
    calls = [(call.name, call.arguments) for call in join_calls(parser.tool_calls)]
    plain_text = "".join(parser.text)
    assert "".join(text[span.start : span.stop] for span in parser.text_spans) == plain_text
    return "".join(parser.reasoning), plain_text, calls


def parse_damaged(name, rng, notes):
    reasoning_format = rng.choice([*REASONING_FORMATS.values()])
    reasoning_format = rng.choice([reasoning_format, REASONING_FORMATS.get(name, reasoning_format)])
    function = LAMP_TOOL["function"]
    if rng.random() < 0.3:
        schema = MUTATE_SCHEMA(rng, rng.choice([*VARIED["properties"].values()]), notes)
        function = function | {"parameters": VARIED | {"properties": {"on": schema}}}
    answer_format = AnswerFormat(
        reasoning=rng.choice(["possible", "possible", "possible", "begun", "none"]),
        reasoning_format=reasoning_format,
        tools=[function],
        tool_format=TOOL_FORMATS[name],
        is_single_call=rng.random() < 0.2,
    )
    text = damaged_answer(rng, name, reasoning_format)
    cuts = sorted(rng.sample(range(len(text)), min(rng.choice([1, 5, 400]), len(text))))
    notes += [answer_format.reasoning, reasoning_format.opening, text, cuts]

    whole = parse(answer_format, text, [])
    assert parse(answer_format, text, cuts) == whole, "the pieces matter"
    json.dumps(whole, ensure_ascii=False).encode()  # Protobuf takes only valid Unicode.
    _, _, calls = whole
    assert all(called == "lamp" for called, _ in calls)
    if not calls:
        raise Refused  # What is no call is text.


@counts(30, 3000)
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_an_answer_parses_the_same_whole_and_in_pieces(name, num_cases):
    check_cases(name, num_cases, partial(parse_damaged, name))


@cache
def model_with(name, marker_kind):
    return TemplateOnlyModel(PLAIN_TEMPLATE, marker_kind, tool_format=name)


def call_damaged_tool(marker_kinds, rng, notes):
    """If the router accepts a tool, the workers can compile its grammar, and a call parses."""
    name = rng.choice(list(TOOL_FORMATS))
    notes.append(name)
    model = model_with(name, rng.choice(marker_kinds))
    parameters = MUTATE_SCHEMA(rng, rng.choice([SCHEMA, VARIED]), notes)
    function = {"name": "lamp", "parameters": parameters, "strict": rng.random() < 0.5}
    chat = Chat(QUESTION, tools=[{"function": function}], tool_choice="required")
    model.matcher(chat)
    model.parse(chat, ONE_CALL[name].replace("on", rng.choice(list(VARIED["properties"])), 1))


@counts(40, 6000)
def test_a_damaged_tool_is_enforced_or_refused(num_cases):
    marker_kinds = MARKER_KINDS if num_cases > 1000 else MARKER_KINDS[:1]
    check_cases("tools", num_cases, partial(call_damaged_tool, marker_kinds))
