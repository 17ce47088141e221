"""Tests what we need of sockets, gRPC and signals, where their defaults are otherwise."""

import asyncio
import os
import pty
import signal
import socket
import subprocess
from queue import SimpleQueue

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from nanoserve import Client, SamplingParams
from nanoserve.common.api.completion import join
from nanoserve.common.cluster.grpc_options import NO_PROXY, proxy_options
from nanoserve.common.cluster.listeners import open_listener
from tests.support.replicas import router_for
from tests.support.servers import (
    NANOSERVE,
    free_port,
    metrics_of,
    run_cli,
    serve,
)

LONG = SamplingParams(max_tokens=3000, ignore_eos=True)


def test_http_connections_do_not_wait_for_acknowledgements():
    async def accepted_option():
        accepted = asyncio.Queue()
        listener = open_listener("127.0.0.1:0")
        async with await asyncio.start_server(lambda _, w: accepted.put_nowait(w), sock=listener):
            with socket.create_connection(listener.getsockname()):
                writer = await accepted.get()
                theirs = writer.get_extra_info("socket")
                option = theirs.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                writer.close()
                return option

    assert asyncio.run(accepted_option())


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")
def test_every_ipv6_address_includes_ipv4():
    with (
        open_listener("[::]:0") as listener,
        socket.create_connection(("127.0.0.1", listener.getsockname()[1]), 5),
    ):
        assert listener.accept()[1][0] == "::ffff:127.0.0.1"


@pytest.mark.parametrize(
    ("target", "is_direct"),
    [
        ("127.0.0.1:50051", True),
        ("[::1]:50051", True),
        ("localhost:50051", True),
        ("10.1.2.3:50051", True),
        ("dns:///nanoserve-grpc:50051", True),
        ("http://collector.monitoring.svc:4317", True),
        ("llm.example.com:443", False),
        ("dns:///llm.example.com", False),
        ("https://traces.example.com:4317/", False),
    ],
)
def test_only_public_addresses_go_through_a_proxy(target, is_direct):
    assert proxy_options(target) == [NO_PROXY] * is_direct


@pytest.mark.slow
def test_a_proxy_for_the_hub_is_not_used_within_a_cluster(tiny_model, start_replica):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": ""}
        env |= {f"NANOSERVE_{n}_ADDRESS": f"127.0.0.1:{free_port()}" for n in ("SCHEDULER", "PLAN")}
        start_replica("--max-seq-len", 99, model=tiny_model, env=env)
        with router_for(tiny_model, env, env=env) as router:
            ask = "generate", "a", "--max-tokens", 1, "--server", router.address
            assert run_cli(*ask, env=env, timeout=60).returncode == 0
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def open_reflection(channel, version):
    """Returns a reflection stream that has had its first answer, and stays open."""
    method = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    requests = SimpleQueue()
    requests.put(reflection_pb2.ServerReflectionRequest(list_services=""))
    call = method(iter(requests.get, None))
    call.add_done_callback(lambda _: requests.put(None))
    names = [each.name for each in next(call).list_services_response.service]
    assert "nanoserve.v1.InferenceService" in names
    return call


@pytest.mark.slow
def test_sighup_changes_nothing_and_idle_streams_do_not_hold_a_drain(endless_model):
    with (
        serve(endless_model, "--max-seq-len", 8192, "--drain-timeout", 1000) as server,
        Client(server.address, retry_seconds=0) as client,
    ):
        pieces = client.stream("a", LONG)
        first = next(pieces)
        processes = [server.process, *server.process.children()]
        for process in processes:
            process.send_signal(signal.SIGHUP)
        assert join([first, *pieces]).usage.completion_tokens == LONG.max_tokens
        assert [server.process, *server.process.children()] == processes

        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        idle = [open_reflection(server.channel, version) for version in ("v1", "v1alpha")]
        server.process.terminate()
        assert [each.status for each in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        assert server.process.wait(60) == 0
        assert [call.code() for call in idle] == [grpc.StatusCode.OK] * 2
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_closing_its_terminal_drains_a_server(endless_model):
    window, terminal = pty.openpty()
    command = [*NANOSERVE, "serve", endless_model, "--max-seq-len=8192", "--grpc-port=0"]
    command.append("--drain-timeout=1000")  # a busy machine needs long
    with subprocess.Popen(
        ["setsid", "--ctty", *command], stdin=terminal, stderr=terminal
    ) as server:
        try:
            os.close(terminal)
            with os.fdopen(window) as screen:
                ready = next(line for line in screen if "ready" in line)
                client = Client(ready.split()[-4], retry_seconds=0)
                pieces = client.stream("a", LONG)
                first = next(pieces)
            assert join([first, *pieces]).usage.completion_tokens == LONG.max_tokens
            assert server.wait(60) in (0, 120)  # Python's status if it cannot flush its output
        finally:
            server.kill()


def test_openais_client_does_not_retry_a_permanent_failure(tiny_model, tmp_path):
    (tmp_path / "damaged").mkdir()
    with serve(tiny_model, "--lora-dir", tmp_path) as server:
        client = openai.OpenAI(base_url=f"{server.http}/v1", api_key="unused")
        with pytest.raises(openai.InternalServerError, match="adapter 'damaged'"):
            client.completions.create(model="damaged", prompt="a")
        assert metrics_of(server)['nanoserve_requests_total{reason="BAD_ADAPTER"}'] == 1
