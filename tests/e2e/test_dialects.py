"""Tests Responses and Messages on a real cluster, through the official clients."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo
from openai.types.responses import Response

from nanoserve import Chat, Client, SamplingParams
from tests.support.agent_requests import CLAUDE_CODE, CODEX
from tests.support.dialects import (
    anthropic_client,
    check_message_events,
    check_response_events,
    openai_client,
    text_of_item,
)
from tests.support.servers import metrics_of, post, serve, wait_for
from tests.support.tools import END_THINK, QUESTION, SCHEMAS, THINK, TOOLS

MODEL = "org/tiny"
KEY, SPARE_KEY = "key-for-tests", "key-to-use-up"
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
MESSAGES_TOOLS = [
    {"name": name, "description": "Does it.", "input_schema": schema}
    for name, schema in SCHEMAS.items()
]
THINKS = {"logit_bias": {THINK: 100, END_THINK: 1}}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Animal(pydantic.BaseModel):
    kind: Literal["cat", "dög"]
    is_tame: bool


@pytest.fixture(scope="module")
def server(thinking_model):
    flags = "--served-model-name", MODEL, "--api-keys", f"{KEY},{SPARE_KEY}"
    with serve(thinking_model, *flags, "--requests-per-minute", 120) as server:
        server.openai = openai_client(server, KEY)
        server.anthropic = anthropic_client(server, KEY)
        yield server
        assert "Traceback" not in server.log


def respond(server, stream, extra=None, **options):
    """Returns a response, which has been checked. The client's helper puts a stream together."""
    defaults = {"model": MODEL, "input": QUESTION, "reasoning": {"effort": "none"}}
    options = defaults | options | {"extra_body": {"seed": 1, **(extra or {})}}
    if stream:
        with server.openai.responses.stream(**options) as events:
            *_, last = events
        reply = last.response
    else:
        reply = server.openai.responses.parse(**options)
    Response.model_validate(reply.to_dict(warnings=False))
    return reply


def message(server, stream, extra=None, **options):
    defaults = {"model": MODEL, "messages": QUESTION, "max_tokens": 900}
    defaults["thinking"] = {"type": "disabled"}
    options = defaults | options | {"extra_body": {"seed": 1, **(extra or {})}}
    if stream:
        with server.anthropic.messages.stream(**options) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.parse(**options)
    Message.model_validate(reply.to_dict(warnings=False))
    return reply


def prompt_tokens_of(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def bare_events(server, path, body):
    """Returns a stream's events, each of which must be named after its type."""
    reply = post(server, path, body, {"authorization": f"Bearer {KEY}"})
    assert reply.status == 200, reply.text
    *frames, end = reply.text.split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in events]
    assert end == ""
    return events


@either_way
def test_one_request_gives_the_same_tokens_through_every_dialect(server, stream):
    """A seeded answer of a random model changes with any token of its prompt."""
    sampling = {"seed": 7, "temperature": 0.9, "top_k": 90, "repetition_penalty": 1.3}
    sampling |= {"min_tokens": 60, "ignore_eos": True}
    function = {"name": "lamp", "arguments": '{"on": true}'}
    calls = [{"id": "c", "type": "function", "function": function}]
    history = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": "Lit."},
    ]
    with Client(server.address, api_key=KEY) as client:
        chat = Chat(history, tools=TOOLS, reasoning_effort="none")
        expected = client.generate(chat, SamplingParams(max_tokens=60, **sampling))
    assert len(set(expected.text)) > 10

    options = {"messages": history, "tools": TOOLS, "reasoning_effort": "none", "max_tokens": 60}
    completion = server.openai.chat.completions.create(model=MODEL, extra_body=sampling, **options)
    assert completion.choices[0].message.content == expected.text

    items = [
        *QUESTION,
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "Lit."},
    ]
    options = {"instructions": "Be brief.", "input": items, "tools": RESPONSES_TOOLS}
    response = respond(server, stream, sampling, max_output_tokens=60, **options)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert response.usage.input_tokens == expected.usage.prompt_tokens
    assert response.usage.input_tokens_details.cached_tokens > 0

    use = {"type": "tool_use", "id": "c", "name": "lamp", "input": {"on": True}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Lit."}
    turns = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
        {"role": "user", "content": [result]},
    ]
    options = {"system": "Be brief.", "messages": turns, "tools": MESSAGES_TOOLS}
    reply = message(server, stream, sampling, max_tokens=60, **options)
    assert (reply.content[0].text, reply.stop_reason) == (expected.text, "max_tokens")
    assert reply.usage.output_tokens == response.usage.output_tokens == 60
    options["thinking"] = {"type": "disabled"}
    counted = server.anthropic.messages.count_tokens(model=MODEL, **options)
    assert counted.input_tokens == prompt_tokens_of(reply) == expected.usage.prompt_tokens


@either_way
def test_a_response_reasons_and_calls_a_tool_and_is_valid_input(server, stream):
    options = {"tools": RESPONSES_TOOLS, "tool_choice": {"type": "function", "name": "weather"}}
    first = respond(server, stream, THINKS, reasoning={"effort": "low"}, **options)
    reasoning, call = first.output
    assert (first.status, call.name) == ("completed", "weather")
    assert json.loads(call.arguments).keys() == {"city", "days"}
    num_reasoning_tokens = first.usage.output_tokens_details.reasoning_tokens
    assert reasoning.content[0].text
    assert 0 < num_reasoning_tokens < first.usage.output_tokens - len(call.arguments)

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    second = respond(server, stream, input=[*QUESTION, *first.output, output], text_format=Animal)
    assert isinstance(second.output_parsed, Animal)


@either_way
def test_a_message_thinks_and_calls_a_tool_and_is_valid_input(server, stream):
    options = {"tools": MESSAGES_TOOLS, "tool_choice": {"type": "tool", "name": "weather"}}
    first = message(server, stream, THINKS, thinking={"type": "adaptive"}, **options)
    thinking, call = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    assert call.input.keys() == {"city", "days"}
    assert thinking.thinking
    assert thinking.signature

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
    turns = [
        *QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = message(server, stream, messages=turns, output_format=Animal)
    assert isinstance(second.parsed_output, Animal)
    assert second.stop_reason == "end_turn"


@either_way
def test_prefill_and_stop_sequences(server, stream):
    """Greedy decoding goes on from its own first words as it did without them."""
    greedy = {"temperature": 0, "logit_bias": dict.fromkeys(range(64, 90), 50), "ignore_eos": True}
    options = {"thinking": anthropic.omit, "max_tokens": 20}
    whole = message(server, stream, greedy, **options).content[0].text
    turns = [*QUESTION, {"role": "assistant", "content": whole[:5]}]
    rest = message(server, stream, greedy, messages=turns, **options)
    assert rest.content[0].text[:15] == whole[5:]

    stop = whole[10:13]
    cut = message(server, stream, greedy, stop_sequences=["?", stop], **options)
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", stop)
    assert cut.content[0].text == whole.partition(stop)[0]


def test_a_message_may_ask_for_more_tokens_than_the_context_has(server):
    turns = [{"role": "user", "content": "x" * 4000}]
    reply = message(server, False, {"ignore_eos": True}, messages=turns, max_tokens=32_000)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens_of(reply) + reply.usage.output_tokens == 4096


def test_a_request_of_codex_is_answered(server):
    forced = {"type": "function", "namespace": "files", "name": "read"}
    ends_strings = {"seed": 1, "logit_bias": THINKS["logit_bias"] | {1: 4}}  # 1 is a quote
    for choice, kind in (forced, "function"), ({"type": "custom", "name": "patch"}, "custom_tool"):
        events = bare_events(
            server, "/v1/responses", CODEX | ends_strings | {"tool_choice": choice}
        )
        check_response_events(events)
        reasoning, call = events[-1]["response"]["output"]
        assert reasoning["summary"][0]["text"] == text_of_item(reasoning) != ""
        assert (call["type"], call["name"]) == (f"{kind}_call", choice["name"])
        assert call.get("namespace") == choice.get("namespace")


def test_a_request_of_claude_code_is_answered(server):
    forced = {"seed": 1, "tool_choice": {"type": "tool", "name": "Fetch"}}
    forced["logit_bias"] = THINKS["logit_bias"] | {1: 4}
    events = bare_events(server, "/v1/messages?beta=true", CLAUDE_CODE | forced)
    check_message_events(events)
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert {delta["thinking"] for delta in deltas if "thinking" in delta} == {""}
    arguments = "".join(delta.get("partial_json", "") for delta in deltas)
    assert json.loads(arguments).keys() == {"path"}
    assert events[-2]["delta"]["stop_reason"] == "tool_use"


def test_anthropics_client_lists_the_models_with_either_kind_of_key(server):
    stray_key = {"x-api-key": "meant for another server"}
    with_token = anthropic.Anthropic(
        base_url=server.http, auth_token=KEY, default_headers=stray_key
    )
    for client in server.anthropic, with_token:
        [model] = client.models.list()
        assert ModelInfo.model_validate(model.to_dict()).id == MODEL
        assert (model.max_input_tokens, client.models.retrieve(MODEL)) == (4096, model)


@either_way
def test_a_response_is_refused_before_any_event(server, stream):
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        respond(server, stream, previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError, match="not served here"):
        respond(server, stream, model="gpt-5")
    with pytest.raises(openai.AuthenticationError):
        openai_client(server, "wrong").responses.create(input="Hi", stream=stream)


def test_errors_have_anthropics_shape(server):
    def refusal(call, **options):
        with pytest.raises(anthropic.APIStatusError) as caught:
            call(**options)
        error = ErrorResponse.model_validate(caught.value.body).error
        return caught.value.status_code, error.type, error.message.partition(":")[0]

    body = {"model": MODEL, "messages": QUESTION, "max_tokens": 1, "stream": True}
    stranger = anthropic_client(server, "wrong")
    assert refusal(stranger.messages.create, **body)[:2] == (401, "authentication_error")
    assert refusal(stranger.models.list)[:2] == (401, "authentication_error")
    create = server.anthropic.messages.create
    assert refusal(create, **body | {"model": "claude"})[:2] == (404, "not_found_error")
    assert refusal(server.anthropic.messages.batches.list)[:2] == (404, "not_found_error")
    too_long = body | {"messages": [{"role": "user", "content": "x" * 5000}]}
    assert refusal(create, **too_long) == (400, "invalid_request_error", "prompt is too long")


def test_the_dialects_share_a_keys_limit_and_the_metrics(server):
    def num_calls():
        return metrics_of(server)['nanoserve_requests_total{call="generate"}']

    num_before = num_calls()
    respond(server, True, max_output_tokens=1)
    message(server, True, max_tokens=1)
    assert num_calls() == num_before + 2

    def is_limited(path, body):
        reply = post(server, path, body, {"x-api-key": SPARE_KEY})
        return reply if reply.status == 429 else None

    while not is_limited("/v1/models", None):
        pass
    for path in "/v1/responses", "/v1/messages", "/v1/messages/count_tokens":
        reply = wait_for(lambda path=path: is_limited(path, {}))
        assert json.loads(reply.text)["error"]["type"] == "rate_limit_error"
        assert int(reply.headers["retry-after"]) > 0


@either_way
def test_a_large_request_gets_its_whole_reply_in_parts(server, stream):
    text_format = {"type": "json_schema", "name": "a", "schema": {"description": "é" * 70_000}}
    old_turn = [{"role": "user", "content": "1" * 700_000}, {"role": "assistant", "content": "."}]
    options = {"input": old_turn + QUESTION, "truncation": "auto", "max_output_tokens": 16}
    reply = respond(server, stream, text={"format": text_format}, **options)
    assert reply.text.format.schema_ == text_format["schema"]
    assert reply.usage.output_tokens > 0
