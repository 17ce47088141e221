"""Sends damaged requests to a real server, through each of its APIs."""

import base64
import gzip
import http.client
import json
import re
import struct
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import unquote

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from nanoserve.common.errors import Reason
from tests.fuzz import requests
from tests.fuzz.mutations import JsonMutator, damage_bytes, damage_message
from tests.fuzz.properties import Refused, check_cases, counts, is_clean
from tests.support.connect import SERVICE
from tests.support.pooling_models import save_encoder
from tests.support.servers import post, reason_of, serve

TIMEOUT_SECONDS = 120
# A caller cannot tell any other status from a fault of the server.
REFUSING_CODES = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}
REFUSING_CODES |= {"DEADLINE_EXCEEDED", "UNIMPLEMENTED"}
CODE_NAMES = {str(code.value[0]): code.name for code in grpc.StatusCode}
ODD_HEADERS = {
    "content-type": ["", "text/plain", "application/json; charset=utf-16", "application/grpc"],
    "content-encoding": ["gzip", "br", "\xff"],
    "connect-content-encoding": ["gzip", "zstd"],
    "grpc-encoding": ["gzip", "\xff"],
    "connect-protocol-version": ["1", "2", ""],
    "connect-timeout-ms": ["0", "-1", "x", "9" * 30, "\xb2"],
    "grpc-timeout": ["1n", "0S", "S", "9" * 30 + "H", "-1S", "\xb2S"],
    "x-request-id": ["", "\xff", "a" * 999],
    "traceparent": ["00-" + "f" * 32 + "-" + "f" * 16 + "-01", "00--", "\xff"],
}


def joined(plain, further):
    return {key: [*plain.get(key, []), *further.get(key, [])] for key in plain | further}


ALL_BODIES = joined(requests.PLAIN_BODIES, requests.FURTHER_BODIES)
ALL_MESSAGES = joined(requests.PLAIN_MESSAGES, requests.FURTHER_MESSAGES)
MUTATE_INNER_JSON = JsonMutator([requests.SCHEMA])


@pytest.fixture(scope="module")
def full_server(thinking_model, tmp_path_factory):
    embedder = save_encoder(tmp_path_factory.mktemp("embedder"))
    reranker = save_encoder(tmp_path_factory.mktemp("reranker"), head="ForSequenceClassification")
    names = {"tiny": thinking_model, "embedder": embedder, "reranker": reranker}
    models = [f"{folder},served_model_name={name}" for name, folder in names.items()]
    with serve(models, "--num-threads", 1, ready_seconds=300) as server:
        yield server


@contextmanager
def watching_the_log(server):
    """A traceback is a fault even if the caller got a good reply."""
    start = len(server.log)
    try:
        yield
    finally:
        if "Traceback" in (logged := server.log[start:]):
            pytest.fail(logged[-800:], pytrace=False)


def post_bytes(rng, notes, server, path, content, headers):
    if rng.random() < 0.1:
        name = rng.choice(list(ODD_HEADERS))
        headers = headers | {name: rng.choice(ODD_HEADERS[name])}
        notes.append((name, headers[name]))
    address = server.http.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST", path, content, headers)
        reply = connection.getresponse()
        return reply, reply.read()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def refuse_by_name(name, known_names, message):
    assert name in known_names, f"{name}: {message}"
    assert is_clean(message), message
    raise Refused


def sometimes_damaged(rng, notes, data):
    if rng.random() < 0.1:
        data = damage_bytes(rng, data)
        notes.append(data[:300])
    return data


def send_body(server, path, bodies, mutate, rng, notes):
    body = mutate(rng, rng.choice(bodies), notes)
    content = sometimes_damaged(rng, notes, json.dumps(body).encode())
    with watching_the_log(server):
        reply, text = post_bytes(rng, notes, server, path, content, {})
    is_stream = reply.getheader("content-type").startswith("text/event-stream")
    events = re.findall(rb"^data: (\{.*)", text, re.MULTILINE) if is_stream else [text]
    last = [strict_json(event) for event in events][-1]
    error = last.get("response", last).get("error")
    assert error or reply.status == 200, text
    if error:
        names = {reason for reason in Reason if reason.status in REFUSING_CODES}
        refuse_by_name(error["code"], names, error["message"])


def damaged_message(messages, rng, notes):
    method = rng.choice(list(messages))
    good = rng.choice(messages[method])
    message = type(good).FromString(good.SerializeToString())
    notes.append(method)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        damage_message(rng, message, MUTATE_INNER_JSON, notes)
    return SERVICE.methods_by_name[method], message


def send_grpc(server, messages, rng, notes):
    method, message = damaged_message(messages, rng, notes)
    data = sometimes_damaged(rng, notes, message.SerializeToString())
    # A unary reply is a stream of one message.
    call = server.channel.unary_stream(f"/{SERVICE.full_name}/{method.name}")
    with watching_the_log(server):
        try:
            assert list(call(data, timeout=TIMEOUT_SECONDS))
        except grpc.RpcError as error:
            check_grpc_error(error)


def check_grpc_error(error):
    assert error.code().name in REFUSING_CODES, error.details()
    refuse_by_name(reason_of(error), set(Reason), error.details())


def frames_in(data):
    while data:
        flags, length = struct.unpack_from(">BI", data)
        yield flags, data[5 : 5 + length]
        data = data[5 + length :]


def send_connect(server, messages, rng, notes):
    """Picks among Connect and gRPC-Web, protobuf and JSON, and compression or none."""
    method, message = damaged_message(messages, rng, notes)
    protocol = rng.choice(["connect", "connect", "grpc-web", "grpc-web-text"])
    codec = "proto" if protocol == "grpc-web-text" else rng.choice(["proto", "json"])
    data = message.SerializeToString()
    if codec == "json":
        fields = MessageToDict(message)
        mutate = JsonMutator([fields])
        data = json.dumps(mutate(rng, fields, notes) if rng.random() < 0.5 else fields).encode()
    is_framed = method.server_streaming or protocol != "connect"
    headers = {
        "content-type": f"application/{protocol}+{codec}" if is_framed else f"application/{codec}"
    }
    if is_compressed := rng.random() < 0.3:
        data = gzip.compress(data, mtime=0)
        name = "connect-content-encoding" if is_framed else "content-encoding"
        headers[name if protocol == "connect" else "grpc-encoding"] = "gzip"
    if is_framed:
        data = struct.pack(">BI", is_compressed, len(data)) + data
    if protocol == "grpc-web-text":
        data = base64.b64encode(data)
    notes.append(headers)
    data = sometimes_damaged(rng, notes, data)
    with watching_the_log(server):
        path = f"/{SERVICE.full_name}/{method.name}"
        reply, content = post_bytes(rng, notes, server, path, data, headers)
    if error := connect_error(reply, content):
        refuse_by_name(error["code"].upper(), REFUSING_CODES, error["message"])


def connect_error(reply, content):
    content_type = reply.getheader("content-type")
    if reply.status != 200:
        return strict_json(content)
    if "connect" in content_type:
        return strict_json(list(frames_in(content))[-1][1]).get("error")
    if "grpc-web" not in content_type:
        return None
    if "text" in content_type:
        content = b"".join(map(base64.b64decode, re.findall(rb"[^=]+=*", content)))
    trailers = {name.lower(): value for name, value in reply.getheaders()}
    for flags, payload in frames_in(content):
        if flags & 0x80:
            trailers |= re.findall(r"([\w-]+): ?(.*)\r\n", payload.decode())
    code = CODE_NAMES[trailers["grpc-status"]]
    return code != "OK" and {"code": code, "message": unquote(trailers["grpc-message"])}


def check_route(server, path, bodies, num_cases):
    attempt = partial(send_body, server, path, bodies[path], JsonMutator(bodies[path]))
    check_cases(path, num_cases, attempt)


@pytest.mark.parametrize("path", requests.PLAIN_BODIES)
def test_plain_bodies(tiny_server, path):
    check_route(tiny_server, path, requests.PLAIN_BODIES, num_cases=30)


@pytest.mark.parametrize("send", [send_grpc, send_connect])
def test_plain_messages(tiny_server, send):
    check_cases(send.__name__, 50, partial(send, tiny_server, requests.PLAIN_MESSAGES))


@counts(25, 500, marks=pytest.mark.slow)
@pytest.mark.parametrize("path", ALL_BODIES)
def test_bodies(full_server, path, num_cases):
    check_route(full_server, path, ALL_BODIES, num_cases)


@counts(100, 2000, marks=pytest.mark.slow)
@pytest.mark.parametrize("send", [send_grpc, send_connect])
def test_messages(full_server, send, num_cases):
    check_cases(send.__name__, num_cases, partial(send, full_server, ALL_MESSAGES))


@pytest.mark.slow
@pytest.mark.parametrize("path", ALL_BODIES)
def test_each_body_is_valid_before_it_is_damaged(full_server, path):
    for body in ALL_BODIES[path]:
        reply = post(full_server, path, body)
        assert reply.status == 200, reply.text


@pytest.mark.slow
def test_each_message_is_valid_before_it_is_damaged(full_server):
    for method, messages in ALL_MESSAGES.items():
        call = full_server.channel.unary_stream(f"/{SERVICE.full_name}/{method}")
        for message in messages:
            assert list(call(message.SerializeToString()))
