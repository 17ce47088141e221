"""Tests the limits on connections, bodies and headers, on routers that may open only 256 files."""

import asyncio
import gzip
import json
import select
import time
from contextlib import ExitStack, closing, suppress
from itertools import islice

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nanoserve import NanoserveError
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.cluster.connection_table import HANDSHAKE_TIMEOUT_SECONDS, MAX_HEADER_BYTES
from nanoserve.probes import serve_probes
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub
from nanoserve.router.fair_budget import CallBuffers, FairBudget
from tests.support.certificates import save_certificate
from tests.support.raw_clients import (
    NOISY,
    POLITE,
    HalfSentCall,
    Ports,
    exchange,
    is_closed,
    lone_router,
    reply_on,
)
from tests.support.servers import bearer, reason_of, refusal, request, wait_for

OPENAI = "/v1/completions"
ANTHROPIC = "/v1/messages"
CONNECT = "/nanoserve.v1.InferenceService/Generate"
HEALTH = "/grpc.health.v1.Health/Check"
PROMPT = b'{"prompt": "a"}'
NO_SCHEDULER = 503  # what a call gets that has passed every limit


def padded(size):
    return PROMPT.ljust(size)


def with_tls(folder):
    certificate, key = save_certificate(folder / "server")
    return Ports(certificate), "--tls-cert", certificate, "--tls-key", key


@pytest.fixture(scope="module", params=["plain", pytest.param("tls", marks=pytest.mark.slow)])
def ports(request, tmp_path_factory):
    is_tls = request.param == "tls"
    ports, *flags = with_tls(tmp_path_factory.mktemp("tls")) if is_tls else [Ports()]
    with lone_router(ports, *flags, "--max-buffer-mib", 48) as router:
        ports.router = router.process.children()[0]
        yield ports
        assert "Traceback" not in router.log
        assert len(router.log.splitlines()) < 15, router.log


@pytest.fixture
def keep():
    """Closes what it is given when the test ends."""
    with ExitStack() as stack:
        yield lambda connection: stack.enter_context(closing(connection))


def grpc_reason(ports, key=POLITE, prompt="a"):
    with ports.channel() as channel:
        call = InferenceServiceStub(channel).Generate
        options = {"metadata": bearer(key), "wait_for_ready": True, "timeout": 30}
        return reason_of(refusal(call, request(prompt), **options))


def answered(connections):
    """Those that have a reply. A TLS session ticket is not one."""

    def has_reply(connection):
        connection.settimeout(0.001)
        try:
            return connection.recv(12)
        except TimeoutError:
            return None

    readable, _, _ = select.select(connections, [], [], 0)
    return {each: status for each in readable if (status := has_reply(each))}


def test_a_budget_always_has_room_for_another_key():
    budget = FairBudget(128, ratio=3, problem="full")

    def fill(key):
        held = 0
        with suppress(NanoserveError):
            while True:
                budget.take(key, 1)
                held += 1
        return held

    assert [fill(key) for key in "abc"] == [96, 24, 6]
    budget.give_back("a", 96)
    assert fill("d") == 73


def test_a_reply_larger_than_the_budget_is_sent_but_not_two_at_once():
    budget = FairBudget(1 << 20, ratio=3, problem="full")
    CallBuffers(budget, "a").hold_reply(5 << 20)
    with pytest.raises(NanoserveError, match="full"):
        CallBuffers(budget, "a").hold_reply(5 << 20)


def reason_and_type(path, body):
    if path == CONNECT:
        assert body["details"][0]["type"] == "google.rpc.ErrorInfo"
        return body["code"]
    assert (body.get("type") == "error") == (path == ANTHROPIC)
    return body["error"]["code"], body["error"]["type"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (OPENAI, ("REQUEST_TOO_LARGE", "invalid_request_error")),
        (ANTHROPIC, ("REQUEST_TOO_LARGE", "request_too_large")),
        (CONNECT, "resource_exhausted"),
    ],
)
def test_an_oversized_body_gets_413(ports, keep, path, expected):
    body = padded(MAX_REQUEST_BYTES + (1 << 20))
    replies = [
        ports.call(path, body, headers={"connection": "close"}),
        ports.call(path, iter([body])),  # in chunks
        reply_on(keep(ports.start_upload(path, 10**12))),
    ]
    for reply in replies:
        assert (reply.status, reason_and_type(path, reply.json)) == (413, expected)


@pytest.mark.parametrize("path", [OPENAI, CONNECT])
def test_a_body_at_the_limit_is_accepted(ports, path):
    assert ports.call(path, padded(MAX_REQUEST_BYTES)).status == NO_SCHEDULER
    assert ports.call(path, padded(MAX_REQUEST_BYTES + 1)).status == 413


def test_a_compressed_body_is_held_to_the_size_that_it_declares(ports):
    def status(body):
        return ports.call(CONNECT, body, headers={"content-encoding": "gzip"}).status

    large = gzip.compress(padded(1 << 20), 1)
    assert status(large) == NO_SCHEDULER
    assert status(large[:-4] + (100_000).to_bytes(4, "little")) == 400
    assert status(gzip.compress(padded(MAX_REQUEST_BYTES + 1), 1)) == 413


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (OPENAI, ("HEADERS_TOO_LARGE", "invalid_request_error")),
        (ANTHROPIC, ("HEADERS_TOO_LARGE", "invalid_request_error")),
        (CONNECT, "resource_exhausted"),
    ],
)
def test_oversized_headers_get_431(ports, path, expected):
    for size in MAX_HEADER_BYTES, 4 << 20:
        reply = ports.call(path, headers={"cookie": "c" * size})
        assert (reply.status, reason_and_type(path, reply.json)) == (431, expected)


def test_large_headers_do_not_add_up_on_a_connection(ports, keep):
    client = keep(ports.http_client())
    headers = {"cookie": "c" * (MAX_HEADER_BYTES - 1000)}
    for _ in range(3):
        assert exchange(client, OPENAI, PROMPT, headers=headers).status == NO_SCHEDULER


def test_grpc_names_an_oversized_message_or_header(ports):
    for key, prompt, reason in [
        (POLITE, "a" * MAX_REQUEST_BYTES, "REQUEST_TOO_LARGE"),
        ("k" * 20_000, "a", "HEADERS_TOO_LARGE"),
    ]:
        with ports.client(key) as client, pytest.raises(NanoserveError) as caught:
            client.generate(prompt)
        assert caught.value.reason == reason


def test_a_refusal_keeps_a_connection_unless_a_long_body_is_unread(ports, keep):
    client = keep(ports.http_client())
    assert exchange(client, OPENAI, PROMPT, key="wrong").status == 401
    assert exchange(client, OPENAI, padded(1 << 20)).status == NO_SCHEDULER
    reply = exchange(client, OPENAI, padded(4 << 20), key="wrong")
    assert (reply.status, reply.will_close) == (401, True)


def test_a_request_that_is_not_http_gets_a_reason(ports, keep):
    connection = keep(ports.start_upload(ANTHROPIC, None, b"not a chunk\r\n"))
    reply = reply_on(connection)
    assert (reply.status, reply.json["type"]) == (400, "error")


def test_a_body_in_tiny_chunks_arrives_whole(ports):
    body = json.dumps({"prompt": "a", "temperature": -1}).encode().rjust(3000)
    reply = ports.call(OPENAI, (bytes([each]) for each in body))
    assert reply.json["error"]["param"] == "temperature"


@pytest.mark.parametrize("path", [OPENAI, CONNECT])
def test_half_sent_bodies_fill_only_their_own_keys_share(ports, keep, path):
    # A key may hold three quarters of 48 MiB, which is four of these.
    uploads = [keep(ports.start_upload(path, 8_000_000)) for _ in range(10)]
    statuses = {}
    wait_for(lambda: statuses.update(answered([*{*uploads} - {*statuses}])) or len(statuses) == 6)
    assert set(statuses.values()) == {b"HTTP/1.1 429"}

    assert ports.call(path, iter([padded(8_000_000)]), NOISY).status == 429
    assert grpc_reason(ports, NOISY, "a" * 8_000_000) == "OVERLOADED"
    packed = gzip.compress(padded(8_000_000), 1)
    assert ports.call(CONNECT, packed, NOISY, {"content-encoding": "gzip"}).status == 429
    assert ports.call(path, PROMPT, NOISY).status == NO_SCHEDULER
    assert ports.call(path, padded(8_000_000)).status == NO_SCHEDULER

    # One that was admitted may still finish, and then it makes room.
    slow = next(each for each in uploads if each not in statuses)
    slow.settimeout(30)
    slow.sendall(padded(8_000_000)[1:])
    assert reply_on(slow).status == NO_SCHEDULER
    assert ports.call(path, padded(8_000_000), NOISY).status == NO_SCHEDULER


@pytest.mark.parametrize(
    ("method", "key", "num_admitted"), [(CONNECT, NOISY, 4), (CONNECT, "wrong", 0), (HEALTH, "", 6)]
)
def test_half_sent_grpc_messages_are_bounded(ports, keep, method, key, num_admitted):
    calls = [HalfSentCall(ports, method, 8_000_000, key) for _ in range(12)]
    for call in calls:
        keep(call.connection)

    def num_open():
        for call in calls:
            call.read()
        return sum(call.trailers is None for call in calls)

    wait_for(lambda: num_open() == num_admitted)
    assert grpc_reason(ports, POLITE, "a" * 1_000_000) == "UNAVAILABLE"
    assert grpc_reason(ports, NOISY) == "UNAVAILABLE"
    with ports.channel() as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert num_open() == num_admitted


def test_one_connections_silent_calls_do_not_fail_health_checks(ports):
    async def main():
        target = f"127.0.0.1:{ports.grpc}"
        if ports.certificate:
            credentials = grpc.ssl_channel_credentials(ports.certificate.read_bytes())
            noisy = grpc.aio.secure_channel(target, credentials)
        else:
            noisy = grpc.aio.insecure_channel(target)
        async with noisy:
            silent = [noisy.stream_unary(HEALTH)() for _ in range(300)]
            for ended in islice(asyncio.as_completed([call.code() for call in silent]), 44):
                assert await ended == grpc.StatusCode.RESOURCE_EXHAUSTED
            with ports.channel() as channel:
                return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

    assert asyncio.run(main()).status == health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.mark.parametrize("port", ["http", "probe"])
def test_idle_connections_make_room_for_real_ones(ports, keep, port):
    pooled = keep(ports.http_client())
    assert exchange(pooled, OPENAI, PROMPT).status == NO_SCHEDULER
    upload = keep(ports.start_upload(OPENAI, len(PROMPT)))

    count = 400 if port == "http" else 40
    idle = [keep(ports.connect(getattr(ports, port), shakes_hands=False)) for _ in range(count)]
    assert ports.call("/health/live", None, port=getattr(ports, port)).status == 200
    assert is_closed(idle[0])
    assert not is_closed(idle[-1])
    assert exchange(pooled, OPENAI, PROMPT).status == NO_SCHEDULER
    upload.sendall(PROMPT[1:])
    assert reply_on(upload).status == NO_SCHEDULER
    assert grpc_reason(ports) == "UNAVAILABLE"


def test_idle_grpc_connections_make_room_for_real_ones(ports, keep):
    upload = HalfSentCall(ports, CONNECT, 1000)
    keep(upload.connection)
    started_at = time.monotonic()
    for _ in range(400):
        keep(ports.connect(ports.grpc, shakes_hands=False))
    assert ports.call(OPENAI, PROMPT).status == NO_SCHEDULER
    assert grpc_reason(ports) == "UNAVAILABLE"
    assert time.monotonic() - started_at < HANDSHAKE_TIMEOUT_SECONDS
    assert not is_closed(upload.connection)


@pytest.mark.slow
def test_open_calls_keep_their_deadlines_in_a_flood_of_connections(start_replica, keep):
    ports = Ports()
    with lone_router(ports, env=start_replica().env) as router, ports.channel() as channel:
        router.wait_for_log("ready")
        generate = InferenceServiceStub(channel).GenerateStream
        asked = request("a", max_tokens=100, ignore_eos=True)
        stream = generate(asked, metadata=bearer(POLITE), timeout=30)
        next(stream)
        # The router itself must end this call, because its client only waits.
        late = keep(ports.http_client())
        body = json.dumps({"prompt": "a", "sampling": {"n": 128, "maxTokens": 200}}).encode()
        headers = {"x-api-key": POLITE, "content-type": "application/json"}
        late.request("POST", CONNECT, body, headers | {"connect-timeout-ms": "300"})
        started_at = time.monotonic()

        for port in [ports.http, ports.grpc] * 400:
            keep(ports.connect(port))
        assert late.getresponse().status == 504
        assert time.monotonic() - started_at < 3
        list(stream)
        assert stream.code() == grpc.StatusCode.OK
        router.wait_for_log("the HTTP port is full")
        assert "Traceback" not in router.log


@pytest.mark.slow
def test_refused_messages_are_freed_at_once(ports):
    before = ports.router.memory_info().rss
    with ports.channel() as channel:
        for _ in range(15):
            call = InferenceServiceStub(channel).Generate
            error = refusal(call, request("a" * 8_000_000), metadata=bearer(POLITE))
            assert reason_of(error) == "UNAVAILABLE"
    assert ports.router.memory_info().rss - before < 100 << 20


def test_one_keys_calls_cannot_take_every_connection(ports, keep):
    uploads = [keep(ports.start_upload(OPENAI, 100)) for _ in range(135)]
    assert ports.call(OPENAI, PROMPT).status == NO_SCHEDULER
    assert "too many connections" in ports.call(OPENAI, PROMPT, NOISY).json["error"]["message"]
    assert not is_closed(uploads[0])


def test_a_schedulers_probe_port_has_the_same_limits(keep):
    with serve_probes("127.0.0.1", 0, lambda: False) as address:
        ports = Ports()
        ports.http = int(address.rpartition(":")[2])
        idle = [keep(ports.connect(ports.http)) for _ in range(70)]
        assert ports.call("/health?full", None).status == 503
        assert is_closed(idle[0])
        assert ports.call("/health/live", None, headers={"a": "b" * (1 << 20)}).status == 431


@pytest.mark.slow
def test_half_a_header_or_handshake_is_closed_in_time(ports, keep):
    pooled = keep(ports.http_client())
    assert exchange(pooled, OPENAI, PROMPT).status == NO_SCHEDULER
    upload = keep(ports.start_upload(OPENAI, len(PROMPT)))

    reused = keep(ports.http_client())
    assert exchange(reused, OPENAI, PROMPT).status == NO_SCHEDULER
    stalled = [reused.sock, keep(ports.connect(ports.http)), keep(ports.connect(ports.probe))]
    for connection in stalled:
        connection.sendall(b"GET /health HTTP/1.1\r\ncookie: ")
    stalled.append(keep(ports.connect(ports.grpc)))
    if ports.certificate:
        for port in ports.http, ports.grpc:
            stalled.append(keep(ports.connect(port, shakes_hands=False)))
            stalled[-1].sendall(b"\x16\x03\x01\x02\x00")
    deadline = time.monotonic() + HANDSHAKE_TIMEOUT_SECONDS

    time.sleep(HANDSHAKE_TIMEOUT_SECONDS / 2)
    assert not any(map(is_closed, stalled))
    stalled[0].sendall(b"more")  # this gains it no time
    for connection in stalled:
        assert is_closed(connection, max(0.01, deadline + 3 - time.monotonic()))
    assert exchange(pooled, OPENAI, PROMPT).status == NO_SCHEDULER
    upload.sendall(PROMPT[1:])
    assert reply_on(upload).status == NO_SCHEDULER


@pytest.mark.slow
def test_unread_replies_fill_only_their_own_keys_share(start_replica, keep):
    replica = start_replica()
    ports = Ports()
    with lone_router(ports, "--max-buffer-mib", 16, env=replica.env) as router:
        router.wait_for_log("ready")
        # A key may hold 12 MiB, so these two bodies fit only while it has no unread reply.
        keep(ports.start_upload(OPENAI, 8_000_000))
        second_body = b"[]".ljust(4_500_000)
        assert ports.call(OPENAI, second_body, NOISY).status == 400

        # This reply is larger than the sockets' own buffers.
        tokenize = json.dumps({"prompt": "1" * 900_000, "return_token_strs": True}).encode()
        unread = keep(ports.start_upload("/tokenize", len(tokenize), tokenize))
        assert select.select([unread], [], [], 60)[0]
        assert ports.call(OPENAI, second_body, NOISY).status == 429
        assert ports.call(OPENAI, b"[]".ljust(1_000_000)).status == 400
        assert len(reply_on(unread).json["token_strs"]) >= 900_000
        wait_for(lambda: ports.call(OPENAI, second_body, NOISY).status == 400)

        message = pb.TokenizeRequest(prompt="1" * 200_000).SerializeToString()
        call = HalfSentCall(ports, "/nanoserve.v1.InferenceService/Tokenize", len(message))
        with closing(call.connection):
            call.send(message)
            wait_for(lambda: call.read() and call.has_reply)
            assert ports.call(OPENAI, second_body, NOISY).status == 429
        wait_for(lambda: ports.call(OPENAI, second_body, NOISY).status == 400)
