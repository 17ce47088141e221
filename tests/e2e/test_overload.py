"""Tests how a server limits, sheds and queues work when it has too much."""

import asyncio
import gc
import resource
import socket
import threading
import weakref
from contextlib import ExitStack

import grpc
import pytest

from nanoserve import Client, NanoserveError, SamplingParams
from nanoserve.common.cluster.addresses import split_address
from nanoserve.common.config.settings import Settings
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.scheduler_pb2 import LinkResponse
from nanoserve.router.auth import AccessControl
from nanoserve.router.text_threads import TextThreads
from nanoserve.scheduler_svc.server.outbox import Outbox
from tests.support.servers import (
    bearer,
    http_status,
    reason_of,
    refusal,
    request,
    serve,
    status_of,
    wait_for,
)

ENDLESS = request("a", ignore_eos=True)


def assert_told_to_retry(error, reason):
    assert (error.code(), reason_of(error)) == (grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
    assert int(dict(error.trailing_metadata())["grpc-retry-pushback-ms"]) > 0


def test_a_full_queue_sheds_the_least_urgent(endless_model):
    def wait_for_load(running, waiting):
        def has_load():
            load = status_of(server).schedulers[0].load
            return (load.running, load.waiting) == (running, waiting)

        wait_for(has_load)

    with serve(endless_model, "--max-num-seqs", 1, "--max-waiting", 1) as server:
        running = server.stub.Generate.future(ENDLESS)
        wait_for_load(1, 0)
        several = server.stub.Generate.future(request("a", n=3))
        wait_for_load(1, 3)  # a call's choices may pass the limit, or it could never run
        several.cancel()
        wait_for_load(1, 0)
        batch = server.stub.Generate.future(request("a", {"priority": 5}, max_tokens=1))
        wait_for_load(1, 1)
        usual = server.stub.Generate.future(request("a", max_tokens=1))
        assert_told_to_retry(batch.exception(), "OVERLOADED")
        assert_told_to_retry(refusal(next, server.stub.GenerateStream(ENDLESS)), "OVERLOADED")
        running.cancel()
        assert usual.result().usage.completion_tokens == 1


def test_the_router_bounds_its_calls_and_each_keys_rate(endless_model):
    limits = "--max-streams", 1, "--tokens-per-minute", 60, "--api-keys", "first-key,second-key"
    with (
        serve(endless_model, *limits) as server,
        Client(server.address, api_key="first-key") as client,
    ):
        client.generate("a", SamplingParams(max_tokens=110, ignore_eos=True))
        with pytest.raises(NanoserveError, match="used up its tokens_per_minute") as caught:
            client.generate("a")
        assert caught.value.reason == "RATE_LIMITED"
        assert 20 < caught.value.retry_after <= 53

        running = server.stub.GenerateStream(ENDLESS, metadata=bearer("second-key"))
        next(running)
        second = refusal(server.stub.Generate, ENDLESS, metadata=bearer("second-key"))
        assert_told_to_retry(second, "OVERLOADED")


def test_the_request_limit_refills_evenly_up_to_one_minutes_worth():
    now = 0
    access_control = AccessControl(Settings(requests_per_minute=3), clock=lambda: now)

    def admitted():
        for count in range(10):
            try:
                with access_control.admit(access_control.keyring.authenticate({})):
                    pass
            except NanoserveError as error:
                return count, error.retry_after
        return None

    assert admitted() == (3, 20)
    now = 30
    assert admitted() == (1, 10)
    now = 9999
    assert admitted() == (3, 20)


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(endless_model):
    asked = request("a", seed=1, max_tokens=3000, ignore_eos=True)
    # The window is so small that the router's writes block almost at once.
    options = [("grpc.http2.lookahead_bytes", 64), ("grpc.http2.bdp_probe", 0)]
    with (
        serve(endless_model, "--max-num-seqs", 1) as server,
        grpc.insecure_channel(server.address, options) as channel,
    ):
        stalled = type(server.stub)(channel).GenerateStream(asked)
        first = next(stalled)
        [whole] = server.stub.Generate(asked).choices  # it needs the stalled stream's slot
        messages = [first, *stalled]
    assert [token for message in messages for token in message.delta.token_ids] == whole.token_ids
    assert max(len(message.delta.token_ids) for message in messages) > 100, "they were merged"


@pytest.mark.slow
def test_a_refusal_does_not_wait_for_the_step_that_is_running(endless_model):
    flags = "--max-num-seqs", 1, "--max-waiting", 1, "--heartbeat-timeout", 60
    with serve(endless_model, *flags) as server:
        running = server.stub.GenerateStream(ENDLESS)
        next(running)
        worker = server.child("worker")
        worker.suspend()
        try:
            calls = [server.stub.Generate.future(ENDLESS) for _ in range(2)]
            wait_for(lambda: any(call.done() for call in calls))
        finally:
            worker.resume()
        assert_told_to_retry(next(call for call in calls if call.done()).exception(), "OVERLOADED")


def test_steps_that_wait_for_a_busy_router_are_merged_in_order():
    outbox = Outbox()
    notice = LinkResponse(is_draining=True)
    outbox.put(notice)
    for position in range(20):
        outbox.put(LinkResponse(updates=[{"position": position}] * 128))
    outbox.put(None)
    first, second = outbox.messages()
    assert [each.position for each in (*first.updates, *second.updates)][::128] == list(range(20))
    assert first.is_draining
    assert not notice.updates, "other routers get the same object"


def test_large_text_waits_in_a_bounded_queue_of_its_own():
    async def scenario():
        threads = TextThreads()
        release = threading.Event()
        large = [asyncio.create_task(threads.run(7 << 20, release.wait)) for _ in range(5)]
        try:
            with pytest.raises(NanoserveError, match="too much text"):
                await large.pop()
            other_key = asyncio.create_task(threads.run(7 << 20, lambda: True, "other"))
            assert [await threads.run(size, lambda: "done") for size in (10, 100_000)] == [
                "done"
            ] * 2
        finally:
            release.set()
        assert all(await asyncio.gather(*large, other_key))

    asyncio.run(scenario())


def test_a_cancelled_call_leaves_no_text_queued():
    async def scenario():
        threads = TextThreads()
        release = threading.Event()
        running = asyncio.create_task(threads.run(1 << 20, release.wait))
        await asyncio.sleep(0)
        running.cancel()

        def job():
            pass

        held = weakref.ref(job)
        queued = asyncio.create_task(threads.run(1 << 20, job))
        await asyncio.sleep(0)
        queued.cancel()
        await asyncio.wait([running, queued])
        del job, queued
        gc.collect()
        is_freed = held() is None
        release.set()
        assert is_freed
        assert await threads.run(1 << 20, lambda: "next") == "next"

    asyncio.run(scenario())


def test_idle_connections_do_not_fail_health_checks(tiny_server):
    address = split_address(tiny_server.http.removeprefix("http://"))
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as connections:
        for _ in range(1100):
            connections.enter_context(socket.create_connection(address))
        assert http_status(f"{tiny_server.http}/health/live") == 200


def test_a_message_over_the_size_limit_is_refused(tiny_server):
    error = refusal(tiny_server.stub.Tokenize, pb.TokenizeRequest(prompt="x" * (8 << 20)))
    assert "larger than max" in error.details()
