"""Tests services that run apart: their messages about peers, probes, and connections' ages."""

import http.client
import time
from contextlib import ExitStack

import pytest

from nanoserve import Client, NanoserveError, SamplingParams
from tests.support.servers import Service, free_port, http_status, run_cli, serve, wait_for


@pytest.mark.slow
def test_each_service_says_once_what_to_change_when_its_peer_is_away(tiny_model):
    nobody = f"127.0.0.1:{free_port()}"
    own = [f"--{name}-address=127.0.0.1:{free_port()}" for name in ("scheduler", "plan")]
    commands = {
        "check scheduler_address": (
            "router",
            tiny_model,
            "--grpc-port=0",
            f"--scheduler-address={nobody}",
        ),
        "change plan_address": ("worker", tiny_model, "--plan-address", nobody),
        "check their plan_address": ("scheduler", *own),
    }
    with ExitStack() as stack:
        env = {"NANOSERVE_HEARTBEAT_TIMEOUT": "1.5"}
        services = {
            k: stack.enter_context(Service(*words, env=env)) for k, words in commands.items()
        }
        for advice, service in services.items():
            service.wait_for_log(advice)
        time.sleep(1)
        # The worker's other lines name its implementation and its placement.
        assert [each.log.count("\n") for each in services.values()] == [1, 3, 1]
    with Client(nobody) as client, pytest.raises(NanoserveError, match="change the address"):
        client.model_info()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["worker", "--node-rank=1"], "node_rank is 1, and with ranks_per_host=1"),
        (["worker", "--node-rank=0", "--rank=1"], "give rank or node_rank, not both"),
        (["router", "--grpc-port=0", "--scheduler-address=a:1,b"], "'b' must be HOST:PORT"),
        (["router", "--grpc-port=0", "--scheduler-address=,"], "names no scheduler"),
    ],
)
def test_a_bad_setting_is_one_line(tiny_model, words, message):
    result = run_cli(*words, "--model", tiny_model)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


@pytest.mark.slow
def test_probes_follow_a_scheduler_and_a_host_of_two_ranks(tiny_model, addresses):
    def statuses(service):
        address = service.wait_for_log(r"probes on (\S+)")[1]
        return [http_status(f"http://{address}{path}") for path in ("/health", "/health/live", "/")]

    env = addresses | {"NANOSERVE_PROBE_PORT": "0", "NANOSERVE_TENSOR_PARALLEL_SIZE": "2"}
    with Service("scheduler", env=env) as scheduler:
        assert statuses(scheduler) == [503, 200, 404]
        with Service("worker", tiny_model, "--node-rank=0", env=env) as workers:
            assert wait_for(lambda: statuses(scheduler) == statuses(workers) == [200, 200, 404])
            assert len(workers.process.children()) == 2
            workers.process.terminate()
            assert workers.process.wait(20) == 0
        assert wait_for(lambda: statuses(scheduler) == [503, 200, 404])


@pytest.mark.slow
def test_an_old_connection_is_replaced_and_its_stream_goes_on(endless_model):
    flags = "--max-connection-age", 1, "--max-seq-len", 100_000
    with serve(endless_model, *flags) as server, Client(server.address) as client:

        def peers():
            port = int(server.address.rpartition(":")[2])
            links = server.child("router").net_connections()
            return {each.raddr for each in links if each.raddr and each.laddr.port == port}

        pieces = client.stream("a", SamplingParams())
        next(pieces)
        first = peers()
        web = http.client.HTTPConnection(server.http.removeprefix("http://"))

        def is_asked_to_close():
            web.request("GET", "/health")
            reply = web.getresponse()
            reply.read()
            return reply.headers["connection"] == "close"

        assert not is_asked_to_close()
        assert wait_for(is_asked_to_close)
        assert wait_for(lambda: client.model_info() and peers() > first)
        assert not any(next(pieces).finish_reason for _ in range(50))
        assert peers() > first
