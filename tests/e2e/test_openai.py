"""Tests the HTTP API on a real cluster, through OpenAI's client and through bare sockets."""

import json
import socket
import urllib.error
import urllib.request
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from nanoserve import LLM, Chat, Client, SamplingParams
from nanoserve.common.cluster.addresses import split_address
from tests.support.checkpoints import BOS, END, START
from tests.support.dialects import anthropic_client
from tests.support.servers import serve, status_of, wait_for
from tests.support.tools import END_THINK, PICTURE, QUESTION, THINK, TOOLS, named

KEY = "key-for-tests"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(thinking_model):
    with serve(thinking_model, "--served-model-name", "org/tiny", "--api-keys", KEY) as server:
        yield server
        assert "Traceback" not in server.log


def client_for(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.http}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    return client_for(server)


@pytest.fixture(scope="module")
def llm(thinking_model):
    return LLM(thinking_model)


def chat(client, stream, extra=NO_THINKING, messages=QUESTION, **options):
    """Returns the reply to a chat. The official client puts a stream together."""
    options = {"model": "org/tiny", "messages": messages, "seed": 1, "extra_body": extra, **options}
    if not stream:
        reply = client.chat.completions.create(**options)
        return type(reply).model_validate(reply.to_dict())  # the client itself checks nothing
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(stream=True, stream_options=usage, **options):
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


def complete(client, stream, prompt, extra=None, **options):
    """Returns a completion's choices as plain data, and its usage."""
    options = {"model": "org/tiny", "prompt": prompt, "seed": 1, "extra_body": extra, **options}
    if not stream:
        reply = client.completions.create(**options).to_dict()
        return reply["choices"], reply["usage"]
    usage = {"include_usage": True}
    *chunks, last = client.completions.create(stream=True, stream_options=usage, **options)
    choices = {}
    for [delta] in (chunk.to_dict()["choices"] for chunk in chunks):
        whole = choices.setdefault(delta["index"], delta)
        if whole is not delta:
            for name, values in (delta.pop("logprobs") or {}).items():
                whole["logprobs"][name] += values
            whole |= delta | {n: whole[n] + delta[n] for n in ("text", "token_ids") if n in delta}
    assert last.choices == []
    return [choices[index] for index in sorted(choices)], last.usage.to_dict()


def post(server, path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(server.http + path, data, {"authorization": f"Bearer {KEY}"})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@either_way
def test_the_same_request_gives_the_same_tokens_through_every_api(server, client, llm, stream):
    standard = {
        "n": 3,
        "temperature": 0.9,
        "top_p": 0.95,
        "presence_penalty": 1,
        "frequency_penalty": 0.5,
    }
    standard |= {"logit_bias": {"65": 3}, "stop": ["bb", "c"], "max_tokens": 40}
    extra = {
        "top_k": 90,
        "min_p": 0.001,
        "repetition_penalty": 1.3,
        "min_tokens": 5,
        "ignore_eos": True,
        "bad_words": ["AA", "Ab"],
        "allowed_token_ids": [*range(70), START],
        "skip_special_tokens": False,
        "include_stop_str_in_output": True,
        "add_special_tokens": True,
        "truncate_prompt_tokens": 90,
        "truncation_side": "left",
    }
    params = SamplingParams(seed=1, logprobs=2, **standard, **extra)
    ours = Chat(QUESTION, tools=TOOLS, template_arguments={"enable_thinking": False})
    [local] = llm.chat(ours, params)
    with Client(server.address, api_key=KEY) as grpc_client:
        remote = grpc_client.generate(ours, params)
    extra |= NO_THINKING | {"return_token_ids": True, "priority": -1}
    http = chat(client, stream, extra, tools=TOOLS, logprobs=True, top_logprobs=2, **standard)

    assert http.usage.completion_tokens == local.usage.completion_tokens
    assert http.usage.prompt_tokens == remote.usage.prompt_tokens == 90
    for choice, *others in zip(http.choices, local.choices, remote.choices, strict=True):
        logprobs = [
            [(bytes(x.bytes), x.logprob) for x in (each, *each.top_logprobs)]
            for each in choice.logprobs.content
        ]
        for other in others:
            assert (choice.message.content, choice.finish_reason) == (
                other.text,
                other.finish_reason,
            )
            assert logprobs == [[(x.token, x.logprob) for x in (e, *e.top)] for e in other.logprobs]
            assert stream or (choice.token_ids, choice.stop_reason) == (
                other.token_ids,
                other.stop_reason,
            )


@either_way
@pytest.mark.parametrize("prompt", ["ab", [3, 4], ["ab", "c"], [[3, 4], [5]]], ids=str)
def test_completions_take_text_ids_and_lists_of_either(client, llm, stream, prompt):
    choices, usage = complete(client, stream, prompt, {"return_token_ids": True}, n=2)
    answers = llm.generate(prompt, SamplingParams(seed=1, n=2, max_tokens=16))
    expected = [choice for answer in answers for choice in answer.choices]
    assert [(c["index"], c["text"], c["token_ids"], c["finish_reason"]) for c in choices] == [
        (i, c.text, c.token_ids, c.finish_reason) for i, c in enumerate(expected)
    ]
    assert usage["total_tokens"] == sum(
        a.usage.prompt_tokens + a.usage.completion_tokens for a in answers
    )


@either_way
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_returns_the_prompts_logprobs(client, llm, stream, max_tokens):
    prompt = llm._pipeline.tokenizer.encode("aéb", add_special_tokens=False)
    options = {"max_tokens": max_tokens, "logprobs": 1, "temperature": 0, "n": 2}
    choices, usage = complete(client, stream, prompt, echo=True, **options)
    [local] = llm.generate(prompt, SamplingParams(prompt_logprobs=1, **options))
    for choice in choices:
        logprobs = choice["logprobs"]
        assert choice["text"] == "aéb" + local.text
        assert logprobs["tokens"][:4] == ["a", r"bytes:\xc3", r"bytes:\xa9", "b"]
        assert logprobs["text_offset"][:4] == [0, 1, 2, 2]
        assert logprobs["token_logprobs"] == [
            x.logprob for x in (*local.prompt_logprobs, *local.logprobs)
        ]
        assert logprobs["top_logprobs"][0] is None
        assert max(logprobs["top_logprobs"][1].values()) == local.prompt_logprobs[1].top[0].logprob
    assert usage["completion_tokens"] == 2 * max_tokens


@either_way
def test_cached_tokens_the_matched_stop_and_prompt_logprobs(client, stream):
    extra = {"cache_salt": str(stream), "guided_choice": ["one, two"]}
    for cached in 0, 32:
        [choice], usage = complete(client, stream, "x" * 40, extra, stop=",")
        assert (choice["text"], choice["stop_reason"]) == ("one", ",")
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached
    [choice], _ = complete(client, stream, [7, 8], {"prompt_logprobs": 2}, logit_bias={END: 100})
    first, second = choice["prompt_logprobs"]
    assert (first, next(iter(second)), choice["stop_reason"]) == (None, "8", END)
    assert {1, 2} <= {each["rank"] for each in second.values()}


def test_a_large_reply_comes_in_parts_and_equals_the_stream(client):
    prompts = [[5] * 200, [6] * 200]
    options = {"model": "", "prompt": prompts, "echo": True, "logprobs": 20, "max_tokens": 1}
    raw = client.completions.with_raw_response.create(**options)
    assert raw.headers["transfer-encoding"] == "chunked"
    whole = [choice.logprobs.top_logprobs[:200] for choice in raw.parse().choices]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    chunks.sort(key=lambda choice: choice.index)
    assert [choice.logprobs.top_logprobs[:200] for choice in chunks] == whole
    assert len(whole[1][199]) >= 20


def test_continuous_usage_and_the_bare_events(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {
        "prompt": [1],
        "stream": True,
        "stream_options": options,
        "max_tokens": 50,
        "ignore_eos": True,
    }
    request = urllib.request.Request(
        f"{server.http}/v1/completions",
        json.dumps(body).encode(),
        {"authorization": f"Bearer {KEY}"},
    )
    with urllib.request.urlopen(request) as reply:
        assert reply.headers.get_content_type() == "text/event-stream"
        *events, done, end = reply.read().decode("ascii").split("\n\n")
    counts = [
        json.loads(each.removeprefix("data: "))["usage"]["completion_tokens"] for each in events
    ]
    assert (done, end, counts[-1], counts) == ("data: [DONE]", "", 50, sorted(counts))


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dög"]
    is_tame: bool


class Home(pydantic.BaseModel):
    pet: Pet


@either_way
def test_structured_output(client, stream):
    options = {"model": "", "messages": QUESTION, "seed": 1, "extra_body": NO_THINKING}
    if stream:
        with client.chat.completions.stream(response_format=Home, **options) as events:
            reply = events.get_final_completion()
    else:
        reply = client.chat.completions.parse(response_format=Home, **options)
    assert isinstance(reply.choices[0].message.parsed, Home)
    closes = {"logit_bias": {"92": 9}, "response_format": {"type": "json_object"}}
    assert isinstance(json.loads(chat(client, stream, **closes).choices[0].message.content), dict)
    for extra in (
        {"structured_outputs": {"regex": "ab"}},
        {"guided_json": {"const": "ab"}},
        {"guided_grammar": 'start: "a" "b"'},
        {"structured_outputs": {"grammar": 'root ::= "a" [b]'}},
    ):
        assert (
            chat(client, stream, NO_THINKING | extra).choices[0].message.content.strip('"') == "ab"
        )


@either_way
def test_a_round_of_tool_use(client, stream):
    [choice] = chat(client, stream, tools=TOOLS, tool_choice=named("weather")).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "sun"}]}
    messages = [*QUESTION, choice.message, result]
    for tool_choice in "auto", "none":
        extra = NO_THINKING | {"guided_choice": ["Sunny."]}
        bias = {"50": 100}  # "S"
        options = {"tools": TOOLS, "tool_choice": tool_choice, "logit_bias": bias}
        [choice] = chat(client, stream, extra, messages, **options).choices
        assert (choice.message.content, choice.message.tool_calls) == ("Sunny.", None)
    [choice] = chat(
        client, stream, tools=TOOLS, tool_choice="required", logit_bias={END: -2}
    ).choices
    assert (
        len({call.id for call in choice.message.tool_calls}) == len(choice.message.tool_calls) > 1
    )


@either_way
def test_a_round_with_the_older_functions(client, stream):
    options = {"functions": [tool["function"] for tool in TOOLS]}
    [choice] = chat(client, stream, function_call={"name": "weather"}, **options).choices
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments).keys()) == ("weather", {"city", "days"})
    messages = [*QUESTION, choice.message, {"role": "function", "name": "weather", "content": None}]
    extra = NO_THINKING | {"guided_choice": ["Sunny."]}
    [choice] = chat(client, stream, extra, messages, function_call="none", **options).choices
    assert (choice.message.content, choice.finish_reason) == ("Sunny.", "stop")


@either_way
def test_the_logprobs_bytes_join_to_the_content(client, stream):
    options = {
        "logit_bias": {THINK: 100, END_THINK: 3},
        "logprobs": True,
        "top_logprobs": 1,
        "n": 2,
    }
    for choice in chat(client, stream, {"guided_choice": ["süß 😀"]}, **options).choices:
        joined = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert joined.decode() == choice.message.content == "süß 😀"
        assert choice.message.reasoning


@either_way
def test_reasoning_truncation_parts_and_nulls(client, stream):
    parts = [{"type": "text", "text": "x" * 1500}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        *[{"role": "user", "content": parts}] * 3,
    ]
    nulls = dict.fromkeys(["stop", "n", "tools", "temperature", "logprobs", "max_tokens"])
    extra = {"truncation": "auto", "guided_choice": ["yes"]}
    options = {"logit_bias": {THINK: 100, END_THINK: 1}, "max_completion_tokens": 900, "user": "me"}
    reply = chat(client, stream, extra, messages, **options, **nulls)
    message = reply.choices[0].message
    assert (message.content, reply.dropped_messages) == ("yes", 1)
    assert message.reasoning == message.reasoning_content != ""


def test_prefill_parts_and_effort_give_the_same_prompt_everywhere(server, client, llm):
    parts = [{"type": "text", "text": "It"}, {"type": "text", "text": "is"}]
    begun = [*QUESTION, {"role": "assistant", "content": parts}]
    for messages, options, ending in (
        (begun, {"continue_final_message": True}, "It\nis"),
        (QUESTION, {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n"),
    ):
        ours = Chat(messages, **options)
        token_ids = post(server, "/tokenize", {"messages": messages, **options})[1]["tokens"]
        with Client(server.address, api_key=KEY) as grpc_client:
            assert grpc_client.tokenize(ours) == token_ids
            assert grpc_client.detokenize(token_ids).endswith(ending)
        params = SamplingParams(seed=1, max_tokens=8)
        [expected] = llm.generate([token_ids], params)
        assert llm.chat(ours, params)[0].token_ids == expected.token_ids
        reply = chat(client, False, options | {"return_token_ids": True}, messages, max_tokens=8)
        assert reply.choices[0].token_ids == list(expected.token_ids)


def test_models_tokenize_and_detokenize(server, client, llm):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("org/tiny", 4096)
    assert client.models.retrieve("org/tiny") == model
    _, reply = post(server, "/tokenize", {"prompt": "hé", "add_special_tokens": False})
    assert (reply["count"], reply["max_model_len"]) == (3, 4096)
    assert post(server, "/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": "hé"})
    _, reply = post(server, "/tokenize", {"messages": QUESTION, "tools": TOOLS})
    assert reply["tokens"] == list(llm._pipeline.encode(Chat(QUESTION, tools=TOOLS)))
    framed = {"messages": QUESTION, "tools": TOOLS, "add_special_tokens": True}
    assert post(server, "/tokenize", framed)[1]["tokens"] == [BOS, *reply["tokens"]]
    status, reply = post(server, "/tokenize", {"messages": PICTURE})
    assert (status, "is an image" in reply["error"]["message"]) == (400, True)


@either_way
def test_errors_have_their_status_before_any_event(server, client, stream):
    for caller, options, kind, code, words in [
        (client, {"model": "other"}, openai.NotFoundError, "UNKNOWN_MODEL", "'org/tiny' is"),
        (client, {"max_tokens": 5000}, openai.BadRequestError, "PROMPT_TOO_LONG", "4,096"),
        (client, {"messages": PICTURE}, openai.BadRequestError, "INVALID_FIELD", "is an image"),
        (client, {"modalities": []}, openai.BadRequestError, "INVALID_FIELD", "only value"),
        (client, {"top_logprobs": 21}, openai.BadRequestError, "INVALID_FIELD", "0 to 20"),
        (client, {"extra": {"top_q": 1}}, openai.BadRequestError, "INVALID_FIELD", "did you mean"),
        (
            client,
            {"extra": NO_THINKING | {"guided_regex": r"[^\s\S]"}},
            openai.BadRequestError,
            "INVALID_GRAMMAR",
            "no next",
        ),
        (client_for(server, "wrong"), {}, openai.AuthenticationError, "UNAUTHENTICATED", "API key"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            chat(caller, stream, **options)
        assert caught.value.code == code


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"\xff\xff\xff", 400, "not valid JSON"),
        ("/v1/completions", b"[" * 100_000, 400, "not valid JSON"),
        ("/v1/completions", b" " * ((8 << 20) + 1), 413, "over the limit"),
        ("/v1/completions", [], 400, "must be a mapping"),
        ("/v1/completions", {}, 400, "no prompt"),
        ("/v1/completions", {"prompt": "\ud800"}, 400, "not valid Unicode"),
        ("/v1/completions", {"prompt": ["a"] * 3, "n": 100}, 400, "256 at most"),
        ("/v1/moderations", {}, 404, "no route for POST"),
        ("/v1/models", {}, 405, "no route for POST"),
    ],
    ids=lambda value: ascii(value[:20] if isinstance(value, bytes) else value)[:30],
)
def test_bad_bodies_and_routes(server, path, body, status, words):
    found, reply = post(server, path, body)
    assert (found, words in reply["error"]["message"]) == (status, True)


def raw_request(server, body, *headers):
    connection = socket.create_connection(split_address(server.http.removeprefix("http://")))
    data = json.dumps(body)
    lines = "POST /v1/completions HTTP/1.1", "Host: x", f"Content-Length: {len(data)}", *headers
    connection.sendall("\r\n".join([*lines, f"Authorization: Bearer {KEY}", "", data]).encode())
    return connection


def test_the_upgrade_that_java_asks_for_keeps_the_body(server):
    headers = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"
    with raw_request(server, {"prompt": "a"}, *headers) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_disconnect_cancels_and_a_full_queue_is_429(endless_model):
    def wait_for_load(*expected):
        def has_load():
            load = status_of(server).schedulers[0].load
            return (load.running, load.waiting) == expected

        wait_for(has_load)

    endless = {"prompt": "a", "max_tokens": 400_000, "ignore_eos": True}
    with serve(endless_model, "--max-num-seqs", 1, "--max-waiting", 1) as server:
        for stream in False, True:
            with raw_request(server, endless | {"stream": stream}):
                wait_for_load(1, 0)
                with raw_request(server, endless | {"stream": stream}):
                    wait_for_load(1, 1)
                    with pytest.raises(openai.RateLimitError) as caught:
                        client_for(server).completions.create(model="", prompt="a", stream=stream)
                    assert int(caught.value.response.headers["retry-after"]) > 0
                wait_for_load(1, 0)
            wait_for_load(0, 0)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_sigterm_lets_an_open_stream_finish_and_refuses_new_calls(endless_model):
    options = {"model": "", "prompt": "a", "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
    with serve(endless_model, "--drain-timeout", 1000) as server:  # a busy machine needs long
        chunks = client_for(server).completions.create(stream=True, **options)
        server.child("worker").suspend()
        server.process.terminate()
        wait_for(lambda: post(server, "/tokenize", {"prompt": "a"})[0] == 503)
        server.child("worker").resume()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_a_failure_in_mid_stream_is_an_error_event(endless_model):
    options = {
        "model": "",
        "prompt": "a",
        "max_tokens": 400_000,
        "extra_body": {"ignore_eos": True},
    }
    with serve(endless_model, "--recovery-timeout", 0.1) as server:
        chunks = client_for(server).completions.create(stream=True, **options)
        endless = {"model": "", "stream": True, "extra_body": options["extra_body"]}
        response_events = client_for(server).responses.create(input="a", **endless)
        messages = anthropic_client(server).messages
        message_events = messages.create(messages=QUESTION, max_tokens=400_000, **endless)
        server.child("worker").kill()
        for stream in chunks, response_events:
            with pytest.raises(openai.APIError, match="no scheduler could take"):
                list(stream)
        with pytest.raises(anthropic.APIStatusError, match=r"no scheduler.*overloaded_error"):
            list(message_events)
