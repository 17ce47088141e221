"""Tests a real server that several teams share through a keys file."""

import json
import signal
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from nanoserve import Client, SamplingParams
from nanoserve.protos import inference_pb2 as pb
from tests.support.local import ROOT
from tests.support.servers import (
    Service,
    bearer,
    free_port,
    http_status,
    line_for,
    parse_metrics,
    post,
    reason_of,
    refusal,
    request,
    serve,
    wait_for,
)

pytestmark = pytest.mark.slow

METRICS_KEY = "key-for-metrics"
ODD_NAME = 'R&D "ü" \\ %s {x}'
TEAMS = {
    ODD_NAME: {},
    "resumes": {},
    "leaves": {},
    "unread": {"tokens_per_minute": 600},
    "burst": {"tokens_per_minute": 600},
    "slow": {"tokens_per_minute": 1},
    "late": {"tokens_per_minute": 1},
    "base": {"models": "chat"},
    "tuned": {"models": ["sql-*"]},
}


def key_of(name):
    return f"secret-{name.encode().hex()}"


def write_keys(path, teams):
    path.write_text(json.dumps({name: {"key": key_of(name), **teams[name]} for name in teams}))


@pytest.fixture(scope="module")
def server(endless_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for adapter in "sql-1", "private":
        (folder / "adapters" / adapter).mkdir(parents=True)
    write_keys(folder / "keys.json", TEAMS)
    with ExitStack() as stack:  # They are held together, so that they differ.
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        grpc_port, http_port, probe_port = (each.getsockname()[1] for each in sockets)
    flags = [
        *("--keys-file", folder / "keys.json", "--metrics-key", METRICS_KEY),
        *("--served-model-name", "chat", "--lora-dir", folder / "adapters"),
        # A router that restarts must come back on the same ports.
        *("--grpc-port", grpc_port, "--http-port", http_port),
        *("--probe-port", probe_port, "--max-num-batched-tokens", 256, "--num-threads", 1),
        *("--log-format", "json", "--log-requests", "--enable-tokenizer-info-endpoint"),
    ]
    with serve(endless_model, *flags, env={"XDG_STATE_HOME": str(folder)}) as server:
        server.keys_file = folder / "keys.json"
        server.probes = f"http://127.0.0.1:{probe_port}"
        yield server


def metrics(server):
    return parse_metrics(post(server, "/metrics", None, dict(bearer(METRICS_KEY))).text)


def bill(server, name):
    sums = metrics(server)
    return [sums[f'nanoserve_{kind}_tokens_total{{key="{name}"}}'] for kind in ("prompt", "output")]


def call(server, name, path, body=None):
    return post(server, path, body, dict(bearer(key_of(name))))


def test_metrics_need_their_own_key_on_both_ports(server):
    for url in server.http, server.probes:
        assert (http_status(f"{url}/metrics"), http_status(f"{url}/health")) == (401, 200)
    assert call(server, "base", "/metrics").status == 401
    assert post(server, "/v1/models", None, dict(bearer(METRICS_KEY))).status == 401
    assert metrics(server)['nanoserve_replicas{state="ready"}'] == 1


def test_the_prometheus_set_up_scrapes_with_the_key(server, tmp_path):
    (tmp_path / "key").write_text(METRICS_KEY)
    config = (ROOT / "deploy/prometheus/prometheus-with-key.yml").read_text()
    config = config.replace("/run/secrets/metrics-key", f"{tmp_path}/key").replace("5s", "1s")
    config = config.replace("router:8001", server.probes.removeprefix("http://"))
    (tmp_path / "prometheus.yml").write_text(config)
    address = f"127.0.0.1:{free_port()}"
    flags = f"--web.listen-address={address}", "--config.file=prometheus.yml"
    with Service(
        *flags, "--storage.tsdb.path=tsdb", command=["prometheus"], cwd=tmp_path
    ) as monitor:
        monitor.wait_for_log("ready to receive web requests")
        url = f"http://{address}/api/v1/label/key/values"
        names = wait_for(lambda: json.load(urllib.request.urlopen(url))["data"])
    assert set(names) == set(TEAMS)


def test_a_bill_equals_the_replies_usage_under_a_name_that_stays_text(server):
    body = {"prompt": [[5] * 40, [6] * 9], "n": 3, "max_tokens": 4, "priority": 7}
    reply = json.loads(call(server, ODD_NAME, "/v1/completions", body).text)
    usage = reply["usage"]
    assert (
        bill(server, ODD_NAME) == [usage["prompt_tokens"], usage["completion_tokens"]] == [49, 24]
    )
    line = line_for(server, reply["id"])
    expected = {"key": ODD_NAME, "priority": 7, "finish_reason": "length", "preemptions": 0}
    assert expected.items() <= line.items()
    assert 0 < line["queue_seconds"] < line["seconds"]
    assert "secret-" not in server.log


def test_every_route_agrees_on_a_keys_models(server):
    def listed(name):
        return [each["id"] for each in json.loads(call(server, name, "/v1/models").text)["data"]]

    assert listed("resumes") == ["chat", "private", "sql-1"]
    assert (listed("base"), listed("tuned")) == (["chat"], ["sql-1"])
    info = server.stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=bearer(key_of("base")))
    assert (info.models, info.adapters) == (["chat"], [])
    assert call(server, "tuned", "/tokenize", {"model": "sql-1", "prompt": "a"}).status == 200

    messages = {"messages": [{"role": "user", "content": "a"}]}
    bodies = {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": messages,
        "/v1/responses": {"input": "a"},
        "/v1/messages": {**messages, "max_tokens": 1},
        "/v1/messages/count_tokens": messages,
        "/v1/embeddings": {"input": "a"},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [1]},
        "/nanoserve.v1.InferenceService/Tokenize": {"prompt": "a"},
    }
    for name, model in ("base", "sql-1"), ("tuned", "chat"), ("tuned", ""):
        headers = dict(bearer(key_of(name))) | {"content-type": "application/json"}
        replies = [post(server, path, bodies[path] | {"model": model}, headers) for path in bodies]
        replies += [call(server, name, f"/tokenizer_info?model={model}")]
        replies += [call(server, name, f"/v1/models/{model or 'chat'}")]
        assert [reply.status for reply in replies] == [404] * len(replies)
        assert not any("private" in reply.text for reply in replies)


def test_a_stream_that_is_never_read_is_charged_and_then_paused(server):
    metadata = bearer(key_of("unread"))
    options = [("grpc.http2.lookahead_bytes", 64), ("grpc.http2.bdp_probe", 0)]
    asked = request("a", {"request_id": "unread"}, n=64, max_tokens=200)
    with grpc.insecure_channel(server.address, options) as channel:
        stream = type(server.stub)(channel).GenerateStream(asked, metadata=metadata)
        wait_for(lambda: bill(server, "unread")[1] >= 1200)
        wait_for(lambda: not metrics(server)["nanoserve_requests_running"])
        assert bill(server, "unread")[1] < 3000  # of 12,800
        error = refusal(server.stub.Generate, request("a", max_tokens=1), metadata=metadata)
        assert reason_of(error) == "RATE_LIMITED"
        stream.cancel()
    assert line_for(server, "unread")["paused_seconds"] > 0


def test_calls_that_arrive_together_do_not_all_pass_one_balance(server):
    body = {"prompt": [5] * 3000, "max_tokens": 1}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: call(server, "burst", "/v1/completions", body), range(8))
    assert sorted(reply.status for reply in replies) == [200] + [429] * 7


def test_a_call_that_leaves_in_its_prompt_is_billed_for_a_part_and_explained(server):
    asked = request([7] * 8000, {"request_id": "left"}, max_tokens=1)
    stream = server.stub.GenerateStream(asked, metadata=bearer(key_of("leaves")))
    worker = server.child("worker")
    wait_for(lambda: bill(server, "leaves")[0])
    worker.suspend()
    stream.cancel()
    line = line_for(server, "left")
    worker.resume()
    assert 0 < bill(server, "leaves")[0] < 8000
    expected = {"status": "CANCELLED", "prompt_tokens": 8000, "finish_reason": "unfinished"}
    assert expected.items() <= line.items()
    assert {"queue_seconds", "replica", "priority", "preemptions"} <= line.keys()


def test_a_reload_drops_no_stream_and_a_bad_file_changes_nothing(server):
    write_keys(server.keys_file, TEAMS | {"new": {}})
    wait_for(lambda: call(server, "new", "/v1/models").status == 200)
    assert 'nanoserve_output_tokens_total{key="new"}' in metrics(server)
    worker = server.child("worker")
    with Client(server.address, api_key=key_of("new")) as client:
        pieces = client.stream("a", SamplingParams(max_tokens=300))
        token_ids = next(pieces).token_ids
        worker.suspend()
        write_keys(server.keys_file, TEAMS)
        wait_for(lambda: call(server, "new", "/v1/models").status == 401)
        worker.resume()
        assert len([*token_ids, *(each for piece in pieces for each in piece.token_ids)]) == 300

    server.keys_file.write_text(server.keys_file.read_text()[:100])
    wait_for(lambda: metrics(server)['nanoserve_reload_failed{setting="keys_file"}'])
    assert call(server, "tuned", "/v1/models").status == 200
    write_keys(server.keys_file, TEAMS)


def test_a_stream_that_resumes_on_another_router_is_billed_only_for_the_rest(server):
    with Client(server.address, api_key=key_of("resumes")) as client:
        params = SamplingParams(n=2, max_tokens=600, logit_bias={1: -1, 2: -1, 3: -1})
        pieces = client.stream([9] * 100, params, request_id="moved")
        received = [next(pieces) for _ in range(10)]
        server.child("router").kill()
        received += pieces
    assert received[-1].usage.completion_tokens == 1200
    num_prompt_tokens, num_output_tokens = bill(server, "resumes")
    assert num_prompt_tokens == 0
    assert 0 < num_output_tokens <= 1200 - 10
    # An attempt may reach the new router before it is ready, and that has a line too.
    assert line_for(server, "moved", status="OK")["resumed"] == "with receipt"


def test_a_drain_lets_a_paused_call_finish_and_logs_its_start_and_end(server):
    body = {"prompt": "a", "max_tokens": 100}  # At the key's rate, this takes over an hour.
    asked = request("a", max_tokens=100)
    late = refusal(server.stub.Generate, asked, metadata=bearer(key_of("late")), timeout=1)
    assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(call, server, "slow", "/v1/completions", body)
        wait_for(lambda: bill(server, "slow")[1] >= 2)
        assert metrics(server)['nanoserve_key_open_calls{key="late"}'] == 0
        server.process.send_signal(signal.SIGTERM)
    assert json.loads(reply.result().text)["usage"]["completion_tokens"] == 100
    assert server.process.wait(30) == 0
    messages = [json.loads(line)["message"] for line in server.log.splitlines()]
    start, refusing, end = [each for each in messages if each != "call"][-3:]
    assert start.startswith("draining, for up to")
    assert refusing == "the router takes no new calls"
    assert end.startswith("drained in")
