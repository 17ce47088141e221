"""An error's field, limit, value and delay, as each kind of client receives them."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from nanoserve import Client, NanoserveError, SamplingParams
from nanoserve.common.api.grpc_errors import error_to_status
from nanoserve.common.errors import Reason
from nanoserve.protos.inference_pb2_grpc import (
    InferenceServiceServicer,
    add_InferenceServiceServicer_to_server,
)
from tests.support.dialects import openai_client
from tests.support.servers import post, refusal, request

HELLO = [{"role": "user", "content": "Hello"}]
TOO_LONG = "x" * 5000


def details_of(error):
    """Returns the details of a gRPC error by their type, read as any client would."""
    details = {}
    for packed in rpc_status.from_call(error).details:
        name = packed.TypeName().removeprefix("google.rpc.")
        details[name] = getattr(error_details_pb2, name).FromString(packed.value)
    return details


def test_grpc_sends_the_field_the_limit_and_the_value(tiny_server):
    error = refusal(tiny_server.stub.Generate, request("a", top_p=1.5))
    details = details_of(error)
    assert list(details) == ["ErrorInfo", "BadRequest"]
    assert dict(details["ErrorInfo"].metadata) == {"limit": "1", "value": "1.5"}
    [violation] = details["BadRequest"].field_violations
    assert (violation.field, violation.description) == ("sampling.top_p", error.details())


def test_the_python_client_tells_by_how_much_a_prompt_is_too_long(tiny_server):
    with Client(tiny_server.address) as client:
        with pytest.raises(NanoserveError) as caught:
            client.generate("x" * 100, SamplingParams(max_tokens=5000))
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.field, error.value) == ("prompt", len(client.tokenize("x" * 100)) + 5000)
        assert error.limit == client.model_info().max_seq_len


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (
            "/v1/chat/completions",
            {"messages": HELLO, "max_completion_tokens": -3},
            {"param": "max_completion_tokens", "limit": 0, "value": -3},
        ),
        ("/v1/chat/completions", {"messages": HELLO, "topp": 1}, {"param": "topp"}),
        ("/v1/chat/completions", {"messages": HELLO, "<b>\n": 1}, {"param": None}),
        ("/v1/completions", {"prompt": "a", "top_p": float("nan")}, {"param": "top_p", "limit": 1}),
        ("/v1/completions", {"prompt": "a", "n": 10**400}, {"param": "n", "limit": 128}),
        ("/v1/responses", {"input": "a", "model": "other"}, {"param": "model"}),
        (
            "/v1/messages",
            {"messages": HELLO, "stop_sequences": ["x" * 1025]},
            {"param": "stop_sequences[0]", "limit": 1024, "value": 1025},
        ),
        ("/detokenize", {"tokens": [-1]}, {"param": "tokens", "limit": 0, "value": -1}),
    ],
)
def test_http_sends_them_too(tiny_server, path, body, expected):
    error = json.loads(post(tiny_server, path, body).text)["error"]
    assert {key: error[key] for key in error.keys() - {"message", "type", "code"}} == expected


def test_a_message_uses_the_callers_name_for_a_field(tiny_server):
    chats = openai_client(tiny_server).chat.completions
    with pytest.raises(openai.BadRequestError, match="max_completion_tokens must be") as caught:
        chats.create(model="tiny", messages=HELLO, max_completion_tokens=-3)
    assert caught.value.param == "max_completion_tokens"


def test_the_largest_error_arrives_whole_at_a_client_with_default_limits():
    sent = NanoserveError(
        Reason.RATE_LIMITED, "🙂" * 9999, 2.5, field="f" * 200, limit=-(2**63), value=0.1 + 0.2
    )

    class Failing(InferenceServiceServicer):
        def GetModelInfo(self, request, context):
            code, message, trailers = error_to_status(sent, request)
            context.set_trailing_metadata(trailers)
            context.abort(code, message)

    # Between a soft and a hard limit gRPC drops trailers at random, so this makes them one.
    options = [("grpc.max_metadata_size", 8192), ("grpc.absolute_max_metadata_size", 8192)]
    server = grpc.server(ThreadPoolExecutor(1))
    add_InferenceServiceServicer_to_server(Failing(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with grpc.insecure_channel(address, options) as channel:
            call = channel.unary_unary("/nanoserve.v1.InferenceService/GetModelInfo")
            delay = details_of(refusal(call, b""))["RetryInfo"].retry_delay
        with Client(address) as client, pytest.raises(NanoserveError) as caught:
            client.model_info()
    finally:
        server.stop(None)
    assert delay.ToMilliseconds() == 2500
    assert vars(caught.value) == vars(sent) | {"message": "🙂" * 250 + "..."}


@pytest.mark.slow
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain_recognizes_a_context_overflow(tiny_server, api):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    options = {"model": "tiny", "api_key": "unused"}
    if api == "messages":
        model = ChatAnthropic(base_url=tiny_server.http, **options)
    else:
        url = f"{tiny_server.http}/v1"
        model = ChatOpenAI(base_url=url, use_responses_api=api == "responses", **options)
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
    ],
)
def test_an_overflow_has_the_words_that_client_libraries_look_for(tiny_server, path, name):
    reply = post(tiny_server, path, {name: [{"role": "user", "content": TOO_LONG}]})
    error = json.loads(reply.text)["error"]
    assert (reply.status, error["code"], error["param"]) == (400, "PROMPT_TOO_LONG", name)
    assert error["value"] > len(TOO_LONG) > error["limit"]
    assert "prompt is too long" in error["message"]  # LangChain, and LiteLLM for Anthropic's API
    assert "this model's maximum context length is" in error["message"]  # LiteLLM for OpenAI's
