"""Tests that the inference service behaves over Connect and gRPC-Web as it does over gRPC."""

import asyncio
import base64
import gzip
import json
import signal
import socket
import struct
import time
from unittest.mock import Mock

import httpx
import pytest
from connectrpc.client import ResponseMetadata
from connectrpc.code import Code
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from grpc_status import rpc_status

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.config.settings import Settings
from nanoserve.common.telemetry.spans import open_recorder
from nanoserve.protos import inference_pb2 as pb
from nanoserve.router.api import http_transfer
from nanoserve.router.api.http_routes import http_app
from nanoserve.router.api.inference_methods import InferenceMethods
from nanoserve.router.auth import AccessControl
from nanoserve.router.call_record import CallReporter
from nanoserve.router.core import Core
from nanoserve.router.metrics import Metrics
from tests.support.connect import PROTOCOLS, SERVICE, ConnectStub, connect_refusal, detail_of
from tests.support.local import ROOT, run
from tests.support.servers import (
    ADMIN_KEY,
    bearer,
    line_for,
    metrics_of,
    reason_of,
    refusal,
    request,
    serve,
    status_of,
    wait_for,
)

KEY, GREEDY_KEY = "key-of-alice", "key-of-bob"
PATH = f"/{SERVICE.full_name}"
SHORT = request("a é", {"request_id": "short"}, max_tokens=9, seed=3, n=2, logprobs=2)

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@pytest.fixture(scope="module")
def server(endless_model):
    flags = "--api-keys", f"{KEY},{GREEDY_KEY}", "--requests-per-minute", 200, "--max-num-seqs", 2
    with serve(endless_model, *flags, "--log-format", "json", "--log-requests") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def stub(server, protocol):
    return ConnectStub(server, protocol, KEY)


def send(server, method, content, content_type, **headers):
    headers |= {"content-type": content_type, "authorization": f"Bearer {KEY}"}
    url = f"{server.http}{PATH}/{method}"
    return httpx.post(url, content=content, headers=headers, trust_env=False, timeout=60)


def envelope(data, flags=0):
    return struct.pack(">BI", flags, len(data)) + data


def start_raw_call(server, method, content_type, body, length=None, key=KEY, request_id="raw"):
    """Returns the open socket. With `length`, the body stays unfinished."""
    host, port = server.http.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    head = (
        f"POST {PATH}/{method} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {key}\r\n"
        f"X-Request-Id: {request_id}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {length or len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body)
    return connection


def test_every_method_of_the_proto_is_listed_with_its_type():
    listed = [
        (each.name, each.request_type.DESCRIPTOR, type(each).__name__ == "StreamingMethod")
        for each in InferenceMethods(Mock()).methods()
    ]
    assert listed == [(m.name, m.input_type, m.server_streaming) for m in SERVICE.methods]


@every_protocol
def test_replies_equal_those_of_grpc(server, stub):
    calls = {
        "Generate": SHORT,
        "Tokenize": pb.TokenizeRequest(prompt="é and more " * 2000),  # too large for the loop
        "Detokenize": pb.DetokenizeRequest(token_ids=[5, 6, 7]),
        "GetModelInfo": pb.GetModelInfoRequest(),
    }
    for name, message in calls.items():
        over_grpc = getattr(server.stub, name)(message, metadata=bearer(KEY))
        assert getattr(stub, name)(message) == over_grpc

    pieces = list(stub.GenerateStream(SHORT))
    whole = stub.Generate(SHORT)
    for choice in whole.choices:
        deltas = [each.delta for each in pieces if each.delta.index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
    assert (pieces[0].request_id, pieces[-1].usage) == ("short", whole.usage)


@every_protocol
def test_errors_equal_those_of_grpc(server, stub):
    calls = [
        ("Generate", request("a", top_p=2)),
        ("GenerateStream", request([10**9])),
        ("Generate", request("a", {"model": "é\n"})),
        ("GenerateStream", request("a", {"fingerprint": "another"})),
        ("Embed", pb.EmbedRequest(inputs=[{"text": "a"}])),
        ("Rerank", pb.RerankRequest()),
    ]
    for name, message in calls:
        error = connect_refusal(getattr(stub, name), message)
        over_grpc = refusal(lambda: list(getattr(server.stub, name)(message, metadata=bearer(KEY))))  # noqa: B023
        assert (error.code.name, error.message) == (over_grpc.code().name, over_grpc.details())
        details = rpc_status.from_call(over_grpc).details
        assert [each.type_name for each in error.details] == [each.TypeName() for each in details]
        assert detail_of(error, ErrorInfo) == ErrorInfo.FromString(details[0].value)
        assert [each.message_bytes for each in error.details[1:]] == [d.value for d in details[1:]]


@every_protocol
def test_every_method_needs_an_api_key(server, protocol):
    before = metrics_of(server)['nanoserve_requests_total{status="UNAUTHENTICATED"}']
    for key in None, ADMIN_KEY:
        stub = ConnectStub(server, protocol, key)
        for method in SERVICE.methods:
            message = getattr(pb, method.input_type.name)()
            assert connect_refusal(getattr(stub, method.name), message).code is Code.UNAUTHENTICATED
    after = metrics_of(server)['nanoserve_requests_total{status="UNAUTHENTICATED"}']
    assert after - before == 2 * len(SERVICE.methods)


def test_the_key_is_checked_before_the_body_is_read(server):
    with start_raw_call(server, "Generate", "application/json", b"{", 1000, "wrong") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_all_protocols_share_a_keys_rate_limit(server):
    stubs = [ConnectStub(server, protocol, GREEDY_KEY) for protocol in PROTOCOLS]

    def use_up_the_limit():
        while True:
            server.stub.Detokenize(pb.DetokenizeRequest(), metadata=bearer(GREEDY_KEY))

    def call_until_refused(stub):
        for _ in range(20):  # the bucket refills meanwhile
            yield from stub.GenerateStream(request("a", max_tokens=1))
            stub.GetModelInfo(pb.GetModelInfoRequest())

    assert reason_of(refusal(use_up_the_limit)) == "RATE_LIMITED"
    for stub in stubs:
        with ResponseMetadata() as metadata:
            error = connect_refusal(call_until_refused, stub)
        assert error.code is Code.RESOURCE_EXHAUSTED
        wait = detail_of(error, RetryInfo).retry_delay.ToMilliseconds()
        assert 0 < wait <= 300
        assert metadata.headers["retry-after"] == "1"
        assert metadata.trailers["grpc-retry-pushback-ms"] == str(wait)


@every_protocol
@pytest.mark.parametrize("options", [{}, {"send_compression": None}], ids=["gzip", "plain"])
def test_a_message_over_the_size_limit_is_refused(server, protocol, options):
    stub = ConnectStub(server, protocol, KEY, **options)
    for call in stub.Generate, stub.GenerateStream:
        error = connect_refusal(call, request("x" * MAX_REQUEST_BYTES))
        info = detail_of(error, ErrorInfo)
        assert (error.code, info.reason) == (Code.RESOURCE_EXHAUSTED, "REQUEST_TOO_LARGE")
        assert info.metadata["limit"] == str(MAX_REQUEST_BYTES)


@pytest.mark.parametrize(
    ("content", "headers", "expected"),
    [
        (b"{", {}, "not valid JSON"),
        (b"\xff\xfe\xfd", {}, "not valid JSON"),
        (b"[]", {}, "must be a JSON object"),
        (b'{"prompt": "a", "sampling": {"temperatur": 0}}', {}, 'no field named "temperatur"'),
        (b'{"prompt": "\\ud800"}', {}, "surrogate"),
        (b'{"sampling": 1}', {}, "sampling"),
        (b'{"priority": 1e99}', {}, "priority"),
        (json.dumps({"tokenIds": {"ids": [1] * 2**18}}), {}, "send it in binary"),
        (b"{}", {"content-encoding": "gzip"}, "not valid gzip"),
        (gzip.compress(b"{}")[:-4], {"content-encoding": "gzip"}, "one whole gzip member"),
        (gzip.compress(b"") * 400_000, {"content-encoding": "gzip"}, "one whole gzip member"),
        (b"{}", {"connect-timeout-ms": b"\xff"}, "Invalid timeout"),
    ],
    ids=range(12),
)
def test_a_malformed_request_is_told_what_is_wrong(server, content, headers, expected):
    reply = send(server, "Generate", content, "application/json", **headers)
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument")
    assert expected in reply.json()["message"]


def test_bytes_that_are_not_the_message_get_the_same_error_over_grpc(server):
    over_connect = send(server, "Generate", b"\xff\xff", "application/proto").json()
    call = server.channel.unary_unary(f"{PATH}/Generate")
    over_grpc = refusal(call, b"\xff\xff", metadata=bearer(KEY))
    assert (reason_of(over_grpc), over_grpc.details()) == ("INVALID_FIELD", over_connect["message"])


def test_a_wrong_content_type_is_told_the_right_ones(server):
    reply = send(server, "GenerateStream", b"{}", "application/json")
    assert (reply.status_code, "application/connect+json" in reply.json()["message"]) == (415, True)
    reply = send(server, "Generate", envelope(b""), "application/grpc+proto")
    assert (reply.status_code, "grpc_port" in reply.json()["message"]) == (415, True)


def test_no_reply_is_compressed(server):
    reply = send(server, "GetModelInfo", b"{}", "application/json", **{"accept-encoding": "gzip"})
    assert (reply.status_code, reply.headers["content-encoding"]) == (200, "identity")


def test_the_text_format_of_grpc_web_carries_the_same_bytes(server):
    body = envelope(SHORT.SerializeToString())
    binary = send(server, "Generate", body, "application/grpc-web")
    text = base64.b64encode(body[:4]) + base64.b64encode(body[4:])

    def in_uneven_parts():
        for start in range(0, len(text), 7):
            yield text[start : start + 7]
            time.sleep(0.002)

    reply = send(server, "Generate", in_uneven_parts(), "application/grpc-web-text")
    assert reply.headers["content-type"] == "application/grpc-web-text+proto"
    groups = [reply.content[start : start + 4] for start in range(0, len(reply.content), 4)]
    assert b"".join(map(base64.b64decode, groups)) == binary.content
    assert binary.content.endswith(b"grpc-status: 0\r\n")
    refused = send(server, "Generate", b"not base64", "application/grpc-web-text")
    assert b"grpc-status: 3" in base64.b64decode(refused.content)


def test_only_the_inference_service_is_on_the_http_port(server):
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    url = f"{server.http}/nanoserve.v1.AdminService/GetStatus"
    reply = httpx.post(url, json={}, headers=headers, trust_env=False)
    assert (reply.status_code, reply.json()["code"]) == (404, "unimplemented")
    assert "grpc_port" in reply.json()["message"]


@every_protocol
def test_the_origin_check_applies(tiny_server, protocol):
    stub = ConnectStub(tiny_server, protocol)
    for call in stub.Generate, stub.GenerateStream:
        error = connect_refusal(call, SHORT, headers={"origin": "https://example.com"})
        assert error.code is Code.PERMISSION_DENIED
    assert stub.Generate(SHORT, headers={"origin": "http://localhost:5173"}).choices


@pytest.mark.parametrize(
    ("method", "content_type", "header", "status"),
    [
        ("Generate", "application/proto", {"connect-timeout-ms": "200"}, b"deadline_exceeded"),
        ("GenerateStream", "application/grpc-web", {"grpc-timeout": "200m"}, b"grpc-status: 4"),
    ],
)
def test_the_server_itself_enforces_a_deadline(server, method, content_type, header, status):
    message = request("a", {"request_id": f"late {method}"}).SerializeToString()
    body = message if method == "Generate" else envelope(message)
    assert status in send(server, method, body, content_type, **header).content
    assert line_for(server, f"late {method}")["reason"] == "DEADLINE_EXCEEDED"
    assert status_of(server).open_streams == 0


@pytest.mark.parametrize(
    ("method", "content_type"),
    [
        ("Generate", "application/proto"),
        ("Generate", "application/grpc-web"),
        ("GenerateStream", "application/connect+proto"),
    ],
)
def test_a_disconnect_cancels_the_request(server, method, content_type):
    message = request("a").SerializeToString()
    body = message if content_type == "application/proto" else envelope(message)
    with start_raw_call(server, method, content_type, body, request_id=content_type):
        wait_for(lambda: status_of(server).open_streams == 1)
    assert line_for(server, content_type)["status"] == "CANCELLED"
    assert status_of(server).open_streams == 0


def test_a_disconnect_during_the_upload_ends_the_call(server):
    start_raw_call(server, "Generate", "application/json", b"{", 1000, request_id="half").close()
    assert line_for(server, "half")["status"] == "CANCELLED"


def call_in_process(models, path, content, content_type):
    """Sends one request to an HTTP app whose core has these models."""

    async def call(core):
        transport = httpx.ASGITransport(http_app(bool, core, Settings()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.post(path, content=content, headers={"content-type": content_type})

    with open_recorder(Settings(), "router") as recorder:
        reporter = CallReporter(Metrics(), recorder, logs_requests=False)
        return asyncio.run(call(Core(models, AccessControl(Settings()), reporter, recorder)))


@pytest.mark.parametrize(
    ("method", "content", "content_type"),
    [
        ("Generate", b'{"prompt": "a"}', "application/json"),
        ("GenerateStream", envelope(b'{"prompt": "a"}'), "application/connect+json"),
        ("Generate", envelope(b'{"prompt": "a"}'), "application/grpc-web+json"),
    ],
)
@pytest.mark.parametrize("error_type", [KeyError, TimeoutError])
def test_an_unexpected_exceptions_text_reaches_nobody(
    method, content, content_type, error_type, caplog
):
    models = Mock(__iter__=Mock(side_effect=error_type("secret")))
    reply = call_in_process(models, f"{PATH}/{method}", content, content_type)
    assert b"internal error" in reply.content.replace(b"%20", b" ")
    assert f"a call failed with {error_type.__name__}" in caplog.text
    assert "secret" not in reply.text + caplog.text


@pytest.mark.parametrize("path", [f"{PATH}/Generate", "/v1/completions"])
def test_a_body_that_stalls_is_given_up(path, monkeypatch):
    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(http_transfer, "UPLOAD_TIMEOUT_SECONDS", 0.01)
    reply = call_in_process(Mock(), path, stalled(), "application/json")
    assert (reply.status_code, "did not arrive" in reply.text) == (400, True)


@pytest.mark.slow
def test_a_drain_refuses_new_calls_and_lets_open_ones_finish(endless_model):
    with serve(endless_model, "--drain-timeout", 1000) as server:
        stubs = [ConnectStub(server, protocol) for protocol in ("connect", "grpc-web")]
        streams = [stub.GenerateStream(request("a", max_tokens=3000)) for stub in stubs]
        for stream in streams:
            next(stream)
        server.process.send_signal(signal.SIGTERM)

        def call_until_refused():
            while True:
                stubs[0].GetModelInfo(pb.GetModelInfoRequest())

        assert connect_refusal(call_until_refused).message == "this router is shutting down"
        assert [list(stream)[-1].usage.completion_tokens for stream in streams] == [3000, 3000]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["connect", "grpcweb"])
def test_buf_curl(server, protocol):
    body = '{"prompt": "a", "sampling": {"maxTokens": 3}}'
    options = "--schema", ROOT / "protos", "--protocol", protocol, "--data", body
    url = f"{server.http}{PATH}/GenerateStream"
    printed = run("buf", "curl", *options, "--header", f"Authorization: Bearer {KEY}", url)
    assert '"completionTokens": 3' in printed
