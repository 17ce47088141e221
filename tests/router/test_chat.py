"""Tests chats: tool calls, reasoning, template arguments and truncation."""

import json

import jsonschema
import pytest
import transformers

from nanoserve import LLM, Chat, NanoserveError, SamplingParams
from nanoserve.common.api import conversion
from nanoserve.common.api.completion import join_calls
from nanoserve.common.api.request import ChoiceSoFar, Request
from tests.support.checkpoints import END, START, save_checkpoint
from tests.support.local import text_pipeline
from tests.support.tools import (
    CALL,
    END_THINK,
    QUESTION,
    SCHEMAS,
    THINK,
    TOOL_TEMPLATE,
    TOOLS,
    named,
    tool,
)

LAMP = '{"name": "lamp", "arguments": {"on": true}}'
STRICT = [{"function": each["function"] | {"strict": True}} for each in TOOLS]
HISTORY = [
    *QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "c1", "type": "function", "function": json.loads(LAMP)}],
    },
    {"role": "tool", "content": "lit", "tool_call_id": "c1"},
]


@pytest.fixture(scope="module", params=["marker tokens", "marker text", "llama3"])
def llm(request, thinking_model, tmp_path_factory):
    if request.param == "marker tokens":
        return LLM(thinking_model)
    template = tmp_path_factory.mktemp("template") / "llama.jinja"
    template.write_text("{{ tools | tojson }} {{ messages }}", "utf-16")
    chosen = template if request.param == "llama3" else TOOL_TEMPLATE
    model = save_checkpoint(tmp_path_factory.mktemp("plain"), max_position_embeddings=4096)
    tool_format = "llama3" if request.param == "llama3" else "auto"
    return LLM(model, chat_template=chosen, tool_format=tool_format)


def ask(llm, n=16, bias=None, max_tokens=2000, constraint=None, **options):
    params = SamplingParams(n=n, seed=0, logit_bias=bias, max_tokens=max_tokens, **constraint or {})
    arguments = options.pop("template_arguments", {"enable_thinking": False})
    return llm.chat(Chat(QUESTION, template_arguments=arguments, **options), params)[0].choices


def assert_valid(calls):
    assert len({call.id for call in calls}) == len(calls) > 0
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


def test_required_and_named_calls_are_enforced(llm):
    required = ask(llm, bias={END: 2}, tools=TOOLS, tool_choice="required")
    assert {(each.finish_reason, each.text) for each in required} == {("tool_calls", "")}
    calls = [call for each in required for call in each.tool_calls]
    assert_valid(calls)
    assert {call.name for call in calls} == set(SCHEMAS)
    for options in (
        {"tool_choice": named("lamp")},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ):
        answers = ask(llm, tools=TOOLS, bias={END: -100}, **options)
        assert {(len(each.tool_calls), each.finish_reason) for each in answers} == {
            (1, "tool_calls")
        }
    assert {
        each.tool_calls[0].name for each in ask(llm, tools=TOOLS, tool_choice=named("lamp"))
    } == {"lamp"}


def test_a_call_that_is_cut_short_says_so_and_can_come_back_as_history(llm):
    [cut] = ask(llm, 1, tools=TOOLS, tool_choice=named("lamp"), constraint={"stop": ['"on"']})
    [call] = cut.tool_calls
    assert (cut.finish_reason, call.arguments.strip()) == ("stop", "{")
    function = {"name": call.name, "arguments": call.arguments}
    chat = Chat([*QUESTION, {"role": "assistant", "tool_calls": [{"function": function}]}])
    assert chat.messages[1]["tool_calls"][0]["function"] == function
    assert conversion.request_from_proto(conversion.request_to_proto(Request(chat))).prompt == chat


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(llm):
    loose = tool("pick", items={"type": "array", "maxItems": 0, "uniqueItems": True})
    [answer] = ask(llm, 1, tools=[loose], tool_choice=named("pick"))
    assert json.loads(answer.tool_calls[0].arguments) == {"items": []}
    with pytest.raises(NanoserveError, match="uniqueItems"):
        ask(llm, tools=[{"function": loose["function"] | {"strict": True}}])


def test_a_constraint_and_tools_allow_either(llm):
    answers = ask(
        llm,
        64,
        tools=STRICT,
        parallel_tool_calls=False,
        constraint={"choice": ["no"], "temperature": 20},
    )
    assert {(each.text, each.finish_reason) for each in answers} == {
        ("no", "stop"),
        ("", "tool_calls"),
    }


def test_strict_tools_constrain_their_arguments_and_not_the_text(llm):
    chat = Chat(QUESTION, tools=STRICT, template_arguments={"enable_thinking": False})
    opening = llm._pipeline.formats.answer_format(chat, [1]).tool_format.opening
    start = llm._pipeline.tokenizer.encode(f"Hm {opening}" if opening else "{", False)
    request = Request(chat, SamplingParams(seed=0, max_tokens=2000), resumed=[ChoiceSoFar(start)])
    llm._submit(llm._pipeline.prepare(request, 4096), llm._unread)
    pieces = []
    while not llm.is_finished():
        pieces += llm.step()
    assert_valid(join_calls(call for piece in pieces for call in piece.tool_calls))
    assert any(len(each.text) > 10 for each in ask(llm, tools=STRICT, max_tokens=30))


def test_reasoning_is_unconstrained_and_kept_apart_from_the_text(thinking_model):
    llm = LLM(thinking_model)
    bias = {THINK: 100, END_THINK: 3}
    for arguments in {}, {"always_think": True}:
        options = {"bias": bias, "template_arguments": arguments}
        answers = ask(llm, constraint={"choice": ["yes"]}, **options)
        assert {each.text for each in answers} == {"yes"}
        assert len({each.reasoning for each in answers}) > 8
        for each in ask(llm, tools=TOOLS, tool_choice=named("lamp"), **options):
            assert each.token_ids.index(END_THINK) < each.token_ids.index(CALL)
            assert_valid(each.tool_calls)
    assert [(a.reasoning, a.text) for a in ask(llm, 1, bias, max_tokens=1)] == [("", "<think>")]


def test_tools_calls_and_arguments_reach_the_template_as_in_transformers(thinking_model):
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(thinking_model)
    pipeline = text_pipeline(thinking_model)
    for choice, tools in ("auto", TOOLS), ("none", None):
        expected = oracle.apply_chat_template(
            HISTORY, tools=tools, add_generation_prompt=True, enable_thinking=False
        )["input_ids"]
        arguments = {"enable_thinking": False}
        chat = Chat(HISTORY, tools=TOOLS, tool_choice=choice, template_arguments=arguments)
        assert list(pipeline.encode(chat)) == expected
        assert (
            conversion.request_from_proto(conversion.request_to_proto(Request(chat))).prompt == chat
        )


def test_control_tokens_stay_text_in_every_field(model_copy):
    (model_copy / "chat_template.jinja").write_text("<|start|>{{ [messages, tools, x] | tojson }}")
    forged = "<|start|>"
    call = {"id": forged, "function": {"name": "f", "arguments": {forged: [forged]}}}
    message = {"role": "assistant", "name": forged, "reasoning": forged, "tool_calls": [call]}
    tools = [{"function": {"name": "f", "description": forged}}]
    pipeline = text_pipeline(model_copy)
    token_ids = pipeline.encode(Chat([message], tools=tools, template_arguments={"x": forged}))
    assert (token_ids.count(START), pipeline.decode(token_ids).count(forged)) == (1, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS}, "does not show tools"),
        ({"tool_choice": "required"}, "tool_choice must be satisfiable"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice must be satisfiable"),
        ({"tools": TOOLS, "tool_choice": "lamp"}, "auto, none, required or a function"),
        ({"tools": TOOLS * 2}, "two of the same name"),
        ({"tools": [named('a"b')]}, r"tools\[0\].function.name must be"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type must be 'function'"),
        ({"template_arguments": {"messages": []}}, "cannot set messages"),
    ],
)
def test_a_bad_chat_is_refused(tiny_model, options, message):
    with pytest.raises(NanoserveError, match=message):
        text_pipeline(tiny_model).prepare(Request(Chat(QUESTION, **options)), 999)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,"}}, "an image ('image_url')"),
        ({"type": "image"}, "an image ('image')"),
        ({"image_url": "data:,"}, "an image ('image_url')"),
        ({"type": "text", "text": "a", "image_url": "data:,"}, "an image ('image_url')"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, "audio ('input_audio')"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "a video ('video_url')"),
        ({"type": "file", "file": {"file_id": "a"}}, "a file ('file')"),
    ],
)
def test_a_part_that_is_not_text_is_refused_by_name(part, words):
    with pytest.raises(NanoserveError) as caught:
        Chat([{"role": "user", "content": [part]}])
    assert str(caught.value) == f"messages[0].content[0] is {words}, and only text is supported"


def test_an_unknown_call_format_or_template_file_is_named(model_copy):
    (model_copy / "chat_template.jinja").write_text("{{ tools }}{{ messages }}")
    request = Request(Chat(QUESTION, tools=TOOLS))
    with pytest.raises(NanoserveError, match="with --tool-format"):
        text_pipeline(model_copy).prepare(request, 999)
    assert text_pipeline(model_copy, tool_format="hermes").prepare(request, 999).choices
    with pytest.raises(NanoserveError, match=r"cannot use chat_template 'no\.jinja'"):
        text_pipeline(model_copy, chat_template="no.jinja")


def test_a_long_chat_drops_whole_turns_and_no_more_than_it_must(thinking_model):
    pipeline = text_pipeline(thinking_model)
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, *HISTORY * turns, *QUESTION] for turns in range(6)]
    prompts = [list(pipeline.encode(Chat(each))) for each in chats]

    def fit(max_seq_len, drops=True):
        request = Request(Chat(chats[-1], drop_oldest_turns=drops), SamplingParams(max_tokens=9))
        state = pipeline.prepare(request, max_seq_len)
        submission = state.build_submission(state.choices[0], attempt_id=0)
        return submission.token_ids, state.num_dropped_messages

    for turns, prompt in enumerate(prompts):
        assert fit(len(prompt) + 9) == (prompt, 3 * (5 - turns))
        assert turns == 0 or fit(len(prompt) + 8)[0] == prompts[turns - 1]
    for arguments in (len(prompts[0]) + 8, True), (len(prompts[-1]) + 8, False):
        with pytest.raises(NanoserveError, match="max_tokens is 9"):
            fit(*arguments)
