"""`nanoserve serve --num-routers` runs several routers on the same ports."""

import grpc
import pytest

from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub
from tests.support.servers import metrics_of, post, request, run_cli, serve, wait_for

NUM_CALLS = 30  # Two routers both get some, except once in 500 million runs.


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--num-routers", 2, "--http-port", 0) as server:
        yield server


def call_over_http(server):
    assert post(server, "/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200


def call_over_grpc(server):
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(server.address, own_connection) as channel:
        InferenceServiceStub(channel).Generate(request("a", max_tokens=1))


def output_tokens(server):
    metrics = metrics_of(server)
    return [metrics[f'nanoserve_output_tokens_total{{router="{index}"}}'] for index in (0, 1)]


@pytest.mark.parametrize("call", [call_over_http, call_over_grpc])
def test_both_routers_answer_and_any_scrape_counts_all_calls(server, call):
    before = output_tokens(server)
    for _ in range(NUM_CALLS):
        call(server)
    for _ in range(4):
        counts = [now - earlier for now, earlier in zip(output_tokens(server), before, strict=True)]
        assert sum(counts) == NUM_CALLS
        assert min(counts) > 0


def test_another_server_cannot_join_the_ports(server, tiny_model):
    port = server.address.rpartition(":")[2]
    flags = "--num-routers", 2, "--grpc-port", port, "--http-port", 0
    result = run_cli("serve", tiny_model, *flags, timeout=60)
    assert result.returncode != 0
    assert "already in use; choose another with --grpc-port" in result.stderr


def test_a_router_that_dies_returns_to_the_same_ports(server):
    [victim] = [each for each in server.process.children() if "--router-index=0" in each.cmdline()]
    victim.kill()
    server.wait_for_log("restarting router 0")
    assert output_tokens(server)[0] == 0

    def has_answered():
        post(server, "/v1/completions", {"prompt": "a", "max_tokens": 1})
        return output_tokens(server)[0]

    wait_for(has_answered)
