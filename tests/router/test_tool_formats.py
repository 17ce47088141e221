# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""Tests each format's parser and grammar, on answers and templates that are written here."""

import random
import time
from contextlib import suppress
from functools import cache
from unittest.mock import Mock

import pytest

from nanoserve import Chat, NanoserveError
from nanoserve.common.api.completion import join_calls
from nanoserve.common.api.request import ChoiceSoFar
from nanoserve.common.config.settings import Settings
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.tool_formats import schemas
from nanoserve.router.text.tool_formats.registry import REASONING_FORMATS, TOOL_FORMATS
from tests.support.formats import (
    MARKER_KINDS,
    Parsed,
    TemplateOnlyModel,
    assert_random_calls_are_valid,
    calls_in,
    joined,
)
from tests.support.tools import QUESTION, named, tool

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN_TEMPLATE = "{{ tools | tojson }}" + TURNS + PROMPT

LAMP = '{"name": "lamp", "arguments": {"on": true}}'
ON = "lamp", '{"on": true}'
TRICKY = '{"a": {"b": "}\\"</tool_call>\\\\"}}'
LAMP_TOOL = tool("lamp", on={"type": "boolean"}, note={"type": "string"})


def hermes(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def qwen(name="lamp", **values):
    arguments = "".join(
        f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in values.items()
    )
    return f"<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"


def dsml(tag, flag="false"):
    argument = f'<｜DSML｜parameter name="on" string="{flag}">true</｜DSML｜parameter>'
    call = f'<｜DSML｜invoke name="lamp">\n{argument}\n</｜DSML｜invoke>'
    return f"<｜DSML｜{tag}>\n{call}\n</｜DSML｜{tag}>"


def deepseek(call):
    return (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )


# One call of the lamp in each format.
ONE_CALL = {
    "hermes": hermes(LAMP),
    "llama3": '{"name": "lamp", "parameters": {"on": true}}',
    "qwen_xml": qwen(on="True"),
    "gemma4": "<|tool_call>call:lamp{on:true}<tool_call|>",
    "harmony": '<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{"on": true}',
    "mistral": f"[TOOL_CALLS] [{LAMP}]",
    "mistral_args": '[TOOL_CALLS]lamp[CALL_ID]a1b2c3d4e[ARGS]{"on": true}',
    "glm": "<tool_call>lamp<arg_key>on</arg_key><arg_value>true</arg_value></tool_call>",
    "deepseek_v3": deepseek('function<｜tool▁sep｜>lamp\n```json\n{"on": true}\n```'),
    "deepseek_v3_1": deepseek('lamp<｜tool▁sep｜>{"on": true}'),
    "deepseek_v3_2": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "deepseek_v4_1": dsml("calls").replace("｜DSML｜", "｜DSML｜ "),
    "granite3": f"<|tool_call|>[{LAMP}]",
    "phi4_mini": f"<|tool_call|>[{LAMP}]<|/tool_call|>",
}


def unchanged(text):
    return text, "", text, []


def only(text, *calls):
    return text, "", "", list(calls)


ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
# An answer, and its reasoning, text and calls.
PARSES = {
    "hermes": [
        unchanged("Just <b>text</b> <tool_ \n"),
        unchanged("<tool_call> is a tag, and <tool_call>{broken} too"),
        unchanged('<tool_call>\n{"name": "la'),
        unchanged(hermes('{"name": ["lamp"]}')),
        (f"Sure.\n{hermes(LAMP)}\n{hermes(LAMP)}\n", "", "Sure.", [ON] * 2),
        (hermes(f'{{"name":"lamp","arguments":{TRICKY}}}') + "\nOK", "", "OK", [("lamp", TRICKY)]),
        only(hermes('{"arguments": {"é":1}, "name": "lamp"}'), ("lamp", '{"é": 1}')),
        only(hermes(LAMP[:-1] + ', "id": {"a": "}"}}'), ON),
        only(hermes('{"name": "lamp"}'), ("lamp", "{}")),
        only(hermes(LAMP[:-1]) + hermes(LAMP), ON, ON),
        only(f"<tool_call>\n{LAMP[:-5]}", ("lamp", '{"on": t')),
        ("<think>\nHm <tool_call>\n</think>\n\nYes", "Hm <tool_call>", "Yes", []),
        (f"<think>a</think>{hermes(LAMP)}", "a", "", [ON]),
        ("<think>cut </thi", "cut </thi", "", []),
        ("</think>\nYes", "", "Yes", []),
        unchanged("Late <think>x</think>"),
    ],
    "llama3": [
        unchanged(f"It would be {LAMP}"),
        unchanged(' {"name": "Ada", "parameters": {}} and more'),
        only(
            '\n{"type": "function", "name": "lamp", "parameters": {}}; ' * 2, *[("lamp", "{}")] * 2
        ),
    ],
    "qwen_xml": [
        unchanged("<tool_call>\n<function=lamp> is how a call starts"),
        only(qwen(note="true", on="no"), ("lamp", '{"note": "true", "on": "no"}')),
        only(qwen(note="\na</parameter>\nb\n"), ("lamp", r'{"note": "\na</parameter>\nb\n"}')),
        only(qwen(a="{'b': None}", c='"d"'), ("lamp", r'{"a": {"b": null}, "c": "\"d\""}')),
        only(
            qwen(on='["</parameter></function>"]'), ("lamp", '{"on": ["</parameter></function>"]}')
        ),
        only(qwen(a="NaN", b="[1, {2}]"), ("lamp", '{"a": "NaN", "b": "[1, {2}]"}')),
        only("<tool_call><function=lamp><parameter=on>true</parameter></tool_call>", ON),
        only("<tool_call>\n<function=lamp>\n<parameter=note>\nab", ("lamp", '{"note": "ab')),
    ],
    "glm": [
        unchanged("<tool_call>lamps</tool_call> <tool_call>lamp is off"),
        only("<tool_call>lamp</tool_call>\n" * 2, *[("lamp", "{}")] * 2),
    ],
    "granite3": [only('<tool_call>[{"arguments": {"on": true}, "name": "lamp"}]', ON)],
    "deepseek_v4": [only(dsml("tool_calls", flag="true"), ("lamp", '{"on": "true"}'))],
    "gemma4": [
        only(
            '<|tool_call>call:lamp{a b: [None, -1e3, {<|"|>c<|"|>:"\\""}], d:12:30}<tool_call|>',
            ("lamp", r'{"a b": [null, -1e3, {"c": "\""}], "d": "12:30"}'),
        ),
        only("<|tool_call>call:lamp{on:true<tool_call|>", ON),
        only("<|tool_call>call:lamp{a:" + "[" * 1100, ("lamp", '{"a": ' + "[" * 1100)),
        ("<|channel>thought\nHm\n<channel|>Yes", "Hm", "Yes", []),
    ],
    "mistral": [
        (f'[TOOL_CALLS][{LAMP}, {{"name": "x"}}]', "", ' {"name": "x"}]', [ON]),
        (f"[THINK]Hm[/THINK]So[TOOL_CALLS][{LAMP},{LAMP}] on", "Hm", "Soon", [ON, ON]),
    ],
    "harmony": [
        unchanged("No header"),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>final<|message|> Yes", "HmHm", " Yes", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        (ANALYSIS.replace("analysis", "commentary") + ONE_CALL["harmony"], "Hm", "", [ON]),
    ],
}
for format_name, one_call in ONE_CALL.items():
    cases = PARSES.setdefault(format_name, [])
    cases += [only(one_call, ON), unchanged(one_call.replace("lamp", "unknown"))]


def parse_in_pieces(name, text, num_cuts):
    answer_format = AnswerFormat(
        reasoning="possible",
        reasoning_format=REASONING_FORMATS.get(name, REASONING_FORMATS["think"]),
        tools=[LAMP_TOOL["function"]],
        tool_format=TOOL_FORMATS[name],
    )
    parser = AnswerParser(answer_format, "seed")
    cuts = sorted(random.Random(0).sample(range(len(text)), min(num_cuts, len(text))))
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        parser.push(text[start:end], is_last=end is None)
    calls = [(call.name, call.arguments) for call in join_calls(parser.tool_calls)]
    return ["".join(parser.reasoning), "".join(parser.text), calls]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_parsing_however_the_text_is_cut(name):
    for text, *expected in PARSES[name]:
        for num_cuts in 0, 1, 3, 8, len(text):
            assert parse_in_pieces(name, text, num_cuts) == expected


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_damaged_answer_parses_the_same_however_it_is_cut_and_loses_no_text(name):
    rng = random.Random(0)
    for _ in range(60):
        whole = f"a {ONE_CALL[name]}"[rng.choice([0, 2]) :] + rng.choice(PARSES[name])[0][:200]
        start = rng.randrange(len(whole))
        text = whole[:start] + whole[start + rng.choice([1, 5, 999]) :]
        reasoning, parsed_text, calls = parsed = parse_in_pieces(name, text, 0)
        assert parse_in_pieces(name, text, 5) == parse_in_pieces(name, text, 999) == parsed
        assert calls or reasoning or parsed_text == text or name == "harmony"


@cache
def model_with(name, marker_kind="control"):
    return TemplateOnlyModel(PLAIN_TEMPLATE, marker_kind, tool_format=name)


def required(*tools, **options):
    return Chat(QUESTION, tools=tools, tool_choice="required", **options)


def with_schema(parameters, is_strict=False):
    return {"function": {"name": "lamp", "parameters": parameters, "strict": is_strict}}


EVERY_MARKER_KIND = [
    pytest.param(kind, marks=() if kind == "control" else pytest.mark.slow) for kind in MARKER_KINDS
]
SWITCH = tool("lamp", on={"type": "boolean"})
NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
}
VARIED = {
    "type": "object",
    "$defs": {"node": NODE, "unit": {"enum": ["1", "a\nb", 2]}},
    "properties": {
        "text": {"type": "string", "minLength": 2, "maxLength": 4},
        "Text 2": {"type": ["string", "integer", "null"], "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "node": {"$ref": "#/$defs/node"},
        "level": {"type": "number", "minimum": 1, "maximum": 2},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}], "items": False},
        "counts": {"type": "object", "additionalProperties": {"enum": [1, 2]}},
    },
    "required": ["unit", "code"],
}


def test_the_setting_offers_every_format():
    assert set(ONE_CALL) == set(TOOL_FORMATS)
    for name in TOOL_FORMATS:
        assert Settings.resolve("router", {"model": "a", "tool_format": name}).tool_format == name


@pytest.mark.parametrize("marker_kind", EVERY_MARKER_KIND)
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_forced_call_is_the_formats_own_and_fits_its_schema(name, marker_kind):
    model = model_with(name, marker_kind)
    assert model.accepts(required(SWITCH), ONE_CALL[name])
    assert model.parse(required(SWITCH), ONE_CALL[name]).calls == (("lamp", {"on": True}),)
    assert not model.accepts(required(SWITCH), "")
    assert_random_calls_are_valid(model, required(with_schema(VARIED, True), tool("lamp2")), 2)
    assert_random_calls_are_valid(model, required(with_schema({"type": "object"})), 1)

    one_only = Chat(QUESTION, tools=[SWITCH, tool("other")], tool_choice=named("lamp"))
    for token_ids in model.random_answers(one_only, 2):
        assert [call.name for call in calls_in(model.stream(one_only, token_ids))] == ["lamp"]


@pytest.mark.parametrize("marker_kind", EVERY_MARKER_KIND)
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_strict_tool_constrains_its_calls_and_leaves_the_rest_free(name, marker_kind):
    model = model_with(name, marker_kind)
    call = ONE_CALL[name]
    strict = Chat(QUESTION, tools=[with_schema(SWITCH["function"]["parameters"], True)])
    assert model.accepts(strict, "Any <text> [here]")
    assert model.accepts(strict, call if name in ("llama3", "harmony") else f"So: {call}")
    wrong_call = call.replace("true", "12").replace("True", "12")
    # Without its reasoning format, Harmony's header is text like any other.
    assert not model.accepts(strict, wrong_call) or name == "harmony"
    loose = Chat(QUESTION, tools=[SWITCH, {"function": {"name": "other", "strict": True}}])
    assert model.accepts(loose, wrong_call)


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
def test_a_strict_tool_is_enforced_after_either_of_granites_openings(marker_kind):
    model = model_with("granite3", marker_kind)
    chat = Chat(QUESTION, tools=[with_schema(SWITCH["function"]["parameters"], True)])
    assert model.accepts(chat, f"<tool_call>[{LAMP}]")
    assert not model.accepts(chat, f"<tool_call>[{LAMP.replace('true', '1')}]")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_forced_call_invents_no_keys(name):
    def accepts(**keywords):
        schema = {"type": "object", "properties": {"city": {"type": "string"}}, **keywords}
        return model_with(name).accepts(required(with_schema(schema)), ONE_CALL[name])

    assert not accepts()
    assert not accepts(properties={})
    assert accepts(additionalProperties=True)
    assert accepts(required=["on"])


@pytest.mark.parametrize(
    ("value", "schema", "is_accepted"),
    [
        ('{"b": 1}', {"properties": {"a": {}}}, False),
        ('[{"b": 1}]', {"items": {"anyOf": [{"$ref": "#/$defs/a"}]}}, False),
        ('{"b": 1}', {"type": "object", "properties": {}}, True),
        ('{"a": 1, "b": 1}', {"allOf": [{"$ref": "#/$defs/a"}, {"properties": {"b": {}}}]}, True),
    ],
)
def test_inner_objects_are_closed_unless_they_list_nothing_or_merge(value, schema, is_accepted):
    parameters = {"properties": {"on": schema}, "$defs": {"a": {"properties": {"a": {}}}}}
    call = hermes(LAMP.replace("true", value))
    assert model_with("hermes").accepts(required(with_schema(parameters)), call) == is_accepted


def test_what_tags_cannot_enforce_is_refused_only_for_a_strict_tool():
    schema = SWITCH["function"]["parameters"] | {"minProperties": 1}
    model = model_with("qwen_xml")
    assert model.accepts(required(with_schema(schema)), ONE_CALL["qwen_xml"])
    with pytest.raises(NanoserveError, match="cannot enforce minProperties"):
        model.prepare(required(with_schema(schema, True)))


def test_a_long_strings_limit_is_passed_over_or_enforced_as_json():
    schema = {"properties": {"note": {"type": "string", "maxLength": 300}}}
    model = model_with("qwen_xml")
    assert model.accepts(required(with_schema(schema)), qwen(note="a" * 301))
    strict = required(with_schema(schema, is_strict=True))
    assert not model.accepts(strict, qwen(note=f'"{"a" * 301}"'))
    assert model.accepts(strict, qwen(note='"a"'))
    assert model.parse(strict, qwen(note='"a"')).calls == (("lamp", {"note": "a"}),)


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4", "deepseek_v4"])
@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "^(?!-)a$"}, {"type": "integer", "maximum": 2**63 - 1}]
)
def test_a_property_that_cannot_be_enforced_is_named_only_for_a_strict_tool(name, schema):
    model = model_with(name)
    parameters = {"properties": {"on": {"type": "boolean"}, "size": schema}}
    assert model.accepts(required(with_schema(parameters)), ONE_CALL[name])
    with pytest.raises(NanoserveError, match="property 'size'"):
        model.prepare(required(with_schema(parameters, is_strict=True)))


MALFORMED = [
    *({"$ref": "#/properties/on"}, {"$ref": "#/nowhere"}, {"$ref": 1}, {"$ref": "#"}, [], None),
    *({"type": []}, {"type": [1]}, {"type": "text"}, {"anyOf": []}, {"anyOf": 1}, {"enum": []}),
    {"type": "string", "maxLength": "})/ | /"},
    {"type": "string", "minLength": 5, "maxLength": 2**70},
    {"type": "array", "minItems": 3, "maxItems": 2},
    {"type": "array", "maxItems": 2**70, "items": []},
    {"type": "object", "properties": [], "required": [[]]},
]


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4"])
def test_a_malformed_schema_is_passed_over_or_refused(name):
    model = model_with(name)
    for schema in MALFORMED:
        tools = [tool("lamp", on=schema)]
        assert len(model.parse(Chat(QUESTION, tools=tools), ONE_CALL[name]).calls) == 1
        with suppress(NanoserveError):
            model.matcher(required(*tools))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_resumed_answer_keeps_its_calls_and_their_ids(name):
    model = model_with(name)
    chat = Chat(QUESTION, tools=[SWITCH])
    token_ids = model.encode(ONE_CALL[name] + ("" if name == "harmony" else ONE_CALL[name]))
    pieces = model.stream(chat, token_ids)
    ids = [call.id for call in calls_in(pieces)]
    assert len(set(ids)) == (1 if name == "harmony" else 2)
    assert {len(each) for each in ids} == {9 if "mistral" in name else 26}
    for cut in range(1, len(token_ids), 17):
        rest = model.stream(chat, token_ids[cut:], resumed=[ChoiceSoFar(token_ids[:cut])])
        assert calls_in(pieces[:cut] + rest) == calls_in(pieces)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "glm", "gemma4", "phi4_mini"])
def test_a_call_is_whole_if_its_last_marker_is_a_stop_token(name):
    model = model_with(name)
    *token_ids, marker = model.encode(ONE_CALL[name])
    pieces = model.stream(Chat(QUESTION, tools=[SWITCH]), token_ids, last_token_id=marker)
    assert joined(pieces) == Parsed(calls=(("lamp", {"on": True}),))
    assert pieces[-1].finish_reason == "tool_calls"


def test_markers_are_hidden_without_tools_and_can_be_stop_strings():
    model = model_with("mistral")
    assert model.parse(Chat(QUESTION), "a[TOOL_CALLS]b").text == "ab"
    for chat in Chat(QUESTION), Chat(QUESTION, tools=[SWITCH]):
        assert model.parse(chat, "a[TOOL_CALLS]b", stop=["[TOOL_CALLS]b"]).text == "a"


def rendering(answer):
    """Returns a template that renders each call as `answer` does the lamp's."""
    call = answer.replace("lamp", "{{ c.function.name }}")
    call = call.replace('{"on": true}', "{{ c.function.arguments | tojson }} ")
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return PLAIN_TEMPLATE.replace("{% endfor %}", calls + "</s>{% endfor %}")


@pytest.mark.parametrize(
    ("template", "name"),
    [
        *[(rendering(text), name) for name, text in ONE_CALL.items() if '{"on": true}' in text],
        (rendering(f"<calls>[{LAMP}]</calls>"), None),
        (rendering(f"<tool_call>[{LAMP}]</tool_call>"), None),
        (rendering(f"<tool_call>{LAMP}</call>"), None),
        (rendering(f"Calling: {hermes(LAMP)}"), None),
        # What a template renders counts, and not what its source or its prompt says.
        (hermes(LAMP) + rendering('lamp({"on": true})'), None),
        ("{# " + hermes(LAMP) + " #}" + PLAIN_TEMPLATE, None),
        ("Write <|tool_call|> followed by a JSON list. " + PLAIN_TEMPLATE, "granite3"),
        (hermes(LAMP) + PLAIN_TEMPLATE, "hermes"),
        (hermes(LAMP) + "Or <|tool_call|> followed by a JSON list." + PLAIN_TEMPLATE, None),
        ("Use <tool_call> or <|tool_call|>." + PLAIN_TEMPLATE, None),
        ("{{ raise_exception('no') }}", None),
    ],
)
def test_detection(template, name):
    assert TemplateOnlyModel(template).pipeline.formats.tool_format is TOOL_FORMATS.get(name)


def test_a_template_whose_turns_only_look_like_harmonys_has_no_reasoning():
    model = TemplateOnlyModel(
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|start|>assistant\n' if add_generation_prompt }}"
    )
    chat = Chat([{"role": "user", "content": "Well?"}])
    assert "<|channel|>" not in model.prepare(chat, choice=["yes"]).logits_processing.grammar


def test_empty_reasoning_in_the_history_shows_the_format():
    turns = TURNS.replace(
        "{{ m.content", "{{ '<think></think>' * (m.role != 'user') }}{{ m.content"
    )
    answer = "<think>Hm</think>Yes"
    assert TemplateOnlyModel(turns + PROMPT).parse(Chat(QUESTION), answer) == Parsed("Hm", "Yes")
    assert TemplateOnlyModel(TURNS + PROMPT).parse(Chat(QUESTION), answer) == Parsed("", answer)


def test_calls_come_back_as_history_in_a_template_that_cannot_render_them():
    model = model_with("granite3")
    function = {"name": "lamp", "arguments": {"on": "<|tool_call|>"}}
    turn = {"role": "assistant", "content": "So.", "tool_calls": [{"function": function}] * 2}
    prompt = list(model.prepare(Chat([*QUESTION, turn], tools=[SWITCH])).prompt_token_ids)
    call = LAMP.replace("true", '"<|tool_call|>"')
    assert f"<assistant>So.<|tool_call|>[{call}, {call}]" in model.pipeline.decode(prompt)
    assert prompt.count(*model.encode("<|tool_call|>")) == 1


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
def test_a_constraint_starts_where_the_parser_ends_the_reasoning(marker_kind):
    model = TemplateOnlyModel(TURNS + PROMPT + "<think>", marker_kind)
    assert model.accepts(Chat(QUESTION), "a < b </thin</think>\n\nno", choice=["no"])
    spelt_out = model.encode("a</thi") + model.encode("nk>b</think>no")
    assert not model.accepts(Chat(QUESTION), spelt_out, choice=["no"])


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ("It is", Parsed("", "\n a</think>b")),
        ("<think>" + "Hm. " * 99 + "So", Parsed("\n a", "b")),
        ("<think>Hm</think>It is", Parsed("", "\n a</think>b")),
    ],
)
def test_the_parser_starts_where_a_prefill_ends(prefill, expected):
    model = TemplateOnlyModel("Reason in <think></think>. " + TURNS + PROMPT, "text")
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": prefill}]
    assert model.parse(Chat(messages, continue_final_message=True), "\n a</think>b") == expected


@pytest.mark.parametrize("start", ["", "a"])
def test_a_long_run_of_white_space_is_kept_and_takes_little_time(start):
    parser = AnswerParser(AnswerFormat(reasoning="possible", tools=[SWITCH["function"]]), "")
    pieces = [start, *[" \n "] * 20_000, "b"]
    began = time.thread_time()
    for piece in pieces:
        parser.push(piece, is_last=False)
    assert time.thread_time() - began < 2  # to scan the run for each piece takes ten seconds
    assert "".join(parser.text) == "".join(pieces)


@pytest.mark.parametrize("name", ["hermes", "mistral"])
def test_two_turns_with_one_seed_and_request_id_give_their_calls_different_ids(name):
    model = model_with(name)
    chats = [Chat([{"role": "user", "content": text}], tools=[SWITCH]) for text in "ab"]
    [first], [second] = (calls_in(model.stream(chat, ONE_CALL[name])) for chat in chats)
    assert first.id != second.id


def tool_with_definitions(properties, definitions):
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    return {"type": "function", "function": {"name": "lamp", "parameters": parameters}}


def referring_to(name):
    return {"type": "object", "properties": {"next": {"$ref": f"#/$defs/{name}"}}}


def test_a_long_chain_of_references_is_refused_and_does_not_overflow_the_stack():
    chain = {f"d{index}": referring_to(f"d{index + 1}") for index in range(300)} | {"d300": {}}
    with pytest.raises(NanoserveError, match="more than 64 levels deep"):
        model_with("gemma4").prepare(required(tool_with_definitions({"on": chain["d0"]}, chain)))


def test_a_definition_that_many_properties_share_is_written_once(monkeypatch):
    writer = Mock(wraps=schemas.json_expression)
    monkeypatch.setattr(schemas, "json_expression", writer)
    properties = {f"p{index}": {"$ref": "#/$defs/node"} for index in range(20)}
    chat = required(tool_with_definitions(properties, {"node": referring_to("node")}))
    assert model_with("qwen_xml").accepts(chat, qwen(p7='{"next": {}}'))
    assert writer.call_count == 1


def test_an_array_with_no_real_bound_can_be_forced():
    chat = required(tool("lamp", on={"type": "array", "items": {}, "maxItems": 2**63 - 1}))
    assert model_with("gemma4").accepts(chat, "<|tool_call>call:lamp{on:[1,2]}<tool_call|>")


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4", "phi4_mini", "deepseek_v3"])
def test_an_answer_that_ends_within_a_calls_closing_has_no_text(name):
    parsed = model_with(name).parse(Chat(QUESTION, tools=[SWITCH]), ONE_CALL[name][:-3])
    assert parsed == Parsed(calls=(("lamp", {"on": True}),))


@pytest.mark.parametrize("ending", ["<|start|>assis", "<|start|>assistant<|channel|>final"])
def test_an_answer_that_ends_within_harmonys_header_has_no_text(ending):
    answer = f"<|channel|>analysis<|message|>Hm.<|end|>{ending}"
    assert model_with("harmony").parse(Chat(QUESTION, tools=[SWITCH]), answer) == Parsed("Hm.")
