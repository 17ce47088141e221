"""Tests CORS, X-Request-Id, /version, /tokenizer_info, and paths that are not a route's."""

import json
import re
from importlib.metadata import version
from unittest.mock import Mock

import pytest
from connectrpc.client import ResponseMetadata
from openai import OpenAI
from starlette.testclient import TestClient
from transformers import AutoTokenizer

from nanoserve import NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.protos import inference_pb2 as pb
from nanoserve.router.api import wrong_paths
from nanoserve.router.api.http_routes import http_app, probe_app
from tests.support.connect import PROTOCOLS, ConnectStub, connect_refusal
from tests.support.servers import post, refusal, request

PAGE = "https://app.example"  # tiny_server allows it
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
GENERATE = "/nanoserve.v1.InferenceService/Generate"


def client_of(**settings):
    """The HTTP app in this process. It answers whatever needs no model."""
    core = Mock(siblings=None, **{"reporter.metrics.render.return_value": b""})
    return TestClient(http_app(lambda: True, core, Settings(**settings)), "http://localhost")


def preflight(client, origin, path="/v1/chat/completions", **headers):
    headers |= {"origin": origin, "access-control-request-method": "POST"}
    return client.options(path, headers=headers)


@pytest.mark.parametrize("keys", [None, "a-key-for-tests"])
def test_no_page_is_allowed_by_default(keys):
    client = client_of(api_keys=keys)
    for origin in PAGE, "http://localhost:5173":
        refused = preflight(client, origin)
        assert (refused.status_code, "allowed_origins" in refused.text) == (403, True)
        simple = client.get("/version", headers={"origin": origin})
        assert "access-control-allow-origin" not in {*refused.headers, *simple.headers}


@pytest.mark.parametrize("keys", [None, "a-key-for-tests"])
@pytest.mark.parametrize("path", ["/v1/messages", GENERATE])
def test_a_named_origin_may_send_any_header_but_no_cookies(keys, path):
    wanted = "authorization,connect-protocol-version,grpc-timeout,x-grpc-web,x-stainless-os"
    asks = {
        "access-control-request-headers": wanted,
        "access-control-request-private-network": "true",
    }
    reply = preflight(client_of(allowed_origins=PAGE, api_keys=keys), PAGE, path, **asks)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, PAGE)
    assert reply.headers["access-control-allow-headers"] == wanted
    assert "access-control-allow-credentials" not in reply.headers


@pytest.mark.parametrize(
    ("setting", "origin", "is_allowed"),
    [
        ("HTTPS://App.Example:443/", PAGE, True),
        (f"http://localhost:5173, {PAGE}", PAGE, True),
        (f'["http://[::1]:3000", "{PAGE}"]', "http://[::1]:3000", True),
        ("app://obsidian.md", "app://obsidian.md", True),
        ("http://app.example:8080", "http://app.example:8080", True),
        (PAGE, "http://app.example", False),
        (PAGE, f"{PAGE}:8443", False),
        (PAGE, f"{PAGE}.example.com", False),
        (PAGE, "null", False),
        ("[]", PAGE, False),
    ],
)
def test_an_origin_must_match_in_scheme_host_and_port(setting, origin, is_allowed):
    client = client_of(allowed_origins=setting)
    for reply in preflight(client, origin), client.get("/version", headers={"origin": origin}):
        assert reply.status_code == (200 if is_allowed else 403)
        assert reply.headers.get("access-control-allow-origin") == (origin if is_allowed else None)


@pytest.mark.parametrize(
    "setting",
    ["app.example", f"{PAGE}/chat", "https://*.example", "null", f"{PAGE},", "[1]", "[oops", "*"],
)
def test_a_bad_list_of_origins_stops_the_start(setting):
    with pytest.raises(NanoserveError, match="allowed_origins"):
        client_of(allowed_origins=setting)


@pytest.mark.parametrize("settings", [{"api_keys": "a-key-for-tests"}, {"allow_anonymous": True}])
def test_every_origin_can_be_allowed_but_none_may_read_the_metrics(settings):
    client = client_of(allowed_origins='["*"]', **settings)
    for path, allowed in ("/version", "*"), ("/metrics", None), ("/metrics/", None):
        reply = client.get(path, headers={"origin": PAGE})
        assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (
            200,
            allowed,
        )


def test_an_allowed_page_can_read_streams_and_errors(tiny_server):
    calls = [
        (CHAT | {"stream": True}, {}, 200),
        ({}, {}, 400),
        (CHAT, {"Host": "app.example"}, 403),  # an origin does not allow a Host
    ]
    for body, headers, status in calls:
        reply = post(tiny_server, "/v1/chat/completions", body, {"Origin": PAGE} | headers)
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, PAGE)
        exposed = reply.headers["access-control-expose-headers"].split(", ")
        assert {"x-request-id", "retry-after", "grpc-status-details-bin"} <= set(exposed)


def test_openais_client_gets_the_request_id(tiny_server):
    create = OpenAI(base_url=f"{tiny_server.http}/v1", api_key="unused").chat.completions.create
    mine = {"extra_headers": {"X-Request-Id": "mine"}}
    answer = create(model="tiny", **CHAT, **mine)
    assert (answer._request_id, answer.id) == ("mine", "chatcmpl-mine")
    answer = create(model="tiny", **CHAT, **mine, extra_body={"request_id": "in the body"})
    assert (answer._request_id, answer.id) == ("mine", "in the body")
    answer = create(model="tiny", **CHAT)
    assert answer._request_id == answer.id


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/embeddings", {}),
        ("/v1/models", None),
        ("/nowhere", None),
    ],
)
def test_every_api_sends_the_callers_id_back(tiny_server, path, body):
    reply = post(tiny_server, path, body, {"X-Request-Id": "mine"})
    assert reply.headers.get_all("x-request-id") == ["mine"]


def test_grpc_has_the_id_in_its_headers_or_else_in_a_refusals_trailers(tiny_server):
    mine = [("x-request-id", "mine")]
    reply, call = tiny_server.stub.Generate.with_call(request("a", max_tokens=1), metadata=mine)
    assert (reply.request_id, list(call.initial_metadata())) == ("mine", mine)
    stream = tiny_server.stub.GenerateStream(request("a", max_tokens=3))
    assert list(stream.initial_metadata()) == [("x-request-id", next(stream).request_id)]
    refused = refusal(list, tiny_server.stub.GenerateStream(request(""), metadata=mine))
    assert (refused.initial_metadata(), mine[0] in refused.trailing_metadata()) == ((), True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_connect_has_the_id_in_its_headers(tiny_server, protocol):
    stub = ConnectStub(tiny_server, protocol)
    with ResponseMetadata() as metadata:
        pieces = list(stub.GenerateStream(request("a", max_tokens=3)))
    assert metadata.headers["x-request-id"] == pieces[0].request_id
    with ResponseMetadata() as metadata:
        stub.GetModelInfo(pb.GetModelInfoRequest(), {"x-request-id": "mine"})
    assert metadata.headers["x-request-id"] == "mine"
    with ResponseMetadata() as metadata:
        connect_refusal(stub.Generate, request("", {"request_id": "refused"}))
    assert metadata.headers["x-request-id"] == "refused"


@pytest.mark.parametrize(
    ("label", "header"),
    [
        ("a\r\nSet-Cookie: b", "a%0D%0ASet-Cookie: b"),
        (" é\x00 ", "%C3%A9%00"),
        ("é" * 256, ("%C3%A9" * 43)[:256]),
    ],
)
def test_any_id_stays_text_in_the_header(tiny_server, label, header):
    reply = post(tiny_server, "/v1/chat/completions", CHAT | {"request_id": label})
    assert (json.loads(reply.text)["id"], reply.headers["x-request-id"]) == (label, header)
    message = request("a", {"request_id": label}, max_tokens=1)
    _, call = tiny_server.stub.Generate.with_call(message)
    assert list(call.initial_metadata()) == [("x-request-id", header)]


def test_an_odd_id_in_the_header_is_not_refused(tiny_server):
    for sent, echoed in ("é".encode(), "%C3%A9"), (b"x" * 5000, "x" * 256):
        reply = post(tiny_server, "/v1/chat/completions", CHAT, {"X-Request-Id": sent})
        assert (reply.status, reply.headers["x-request-id"]) == (200, echoed)
    refused = post(tiny_server, "/v1/chat/completions", CHAT | {"request_id": "\ud800"})
    assert refused.status == 400


def test_the_version_needs_no_key():
    reply = client_of(api_keys="a-key-for-tests").get("/version")
    assert reply.json() == {"version": version("nanoserve")}


def test_tokenizer_info_has_what_lm_eval_reads(tiny_server, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    info = json.loads(post(tiny_server, "/tokenizer_info", None).text)
    for name in "bos_token", "eos_token", "pad_token", "chat_template":
        assert info.get(name) == getattr(tokenizer, name)
    body = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert json.loads(post(tiny_server, "/tokenize", body).text)["tokens"] == [
        tokenizer.eos_token_id
    ]
    assert post(tiny_server, "/tokenizer_info?model=another", None).status == 404


def test_extra_slashes_change_nothing(tiny_server):
    for path in "/v1/models", "/v1/models/tiny", "/health":
        assert post(tiny_server, f"{path}/", None).text == post(tiny_server, path, None).text
    for path in "/v1/chat/completions/", "/v1//chat/completions":
        assert post(tiny_server, path, CHAT).status == 200


@pytest.mark.parametrize(
    ("call", "status", "advice"),
    [
        (
            "POST /chat/completions",
            404,
            "use /v1/chat/completions: this client's base URL must end",
        ),
        ("GET /models/", 404, "use /v1/models"),
        ("POST /v1/v1/messages", 404, "use /v1/messages: this client's base URL has a /v1 too"),
        ("POST /v1/tokenize", 404, "use /tokenize"),
        ("POST /api/chat", 404, "Ollama's own API, and here the route for it is POST /v1/chat/"),
        ("GET /v1/api/tags", 404, "Ollama's own API, and here the route for it is GET /v1/models"),
        ("POST /completion", 404, "llama.cpp's own API, and here the route for it is POST /v1/com"),
        ("POST /api/pull", 404, "nanoserve serve MODEL"),
        ("GET /", 404, "GET /v1/models"),
        ("GET /tokenizer_info", 404, "--enable-tokenizer-info-endpoint"),
        ("GET /v1/chat/completions", 405, "use POST"),
        ("POST /v1/models", 405, "use GET"),
    ],
)
def test_a_wrong_path_is_told_the_next_step(call, status, advice):
    reply = client_of().request(*call.split())
    assert reply.status_code == status
    assert advice in reply.json()["error"]["message"]


def test_the_advice_names_only_routes_that_exist():
    served = {f"{min(route.methods)} {route.path}" for route in client_of().app.routes}
    advice = repr([wrong_paths._EQUIVALENTS, wrong_paths._ADVICE])
    assert set(re.findall(r"(?:GET|POST) /[\w/]+", advice)) < served


def test_the_probe_port_has_no_api():
    client = TestClient(probe_app(lambda: True, Mock()))
    for path in GENERATE, "/v1/chat/completions", "/api/chat":
        reply = client.post(path, json={})
        assert (reply.status_code, "http_port" in reply.text) == (404, True)
