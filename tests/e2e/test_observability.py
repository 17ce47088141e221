"""Tests the metrics, logs and traces of real servers."""

import json
import re
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from nanoserve import Client, NanoserveError, SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.common.telemetry.spans import open_recorder
from nanoserve.protos.admin_pb2 import Load
from nanoserve.protos.scheduler_pb2 import LinkResponse
from nanoserve.scheduler_svc.server.outbox import Outbox
from nanoserve.worker.device.usage import UsageMeter
from tests.support.connect import ConnectStub
from tests.support.local import ROOT
from tests.support.servers import (
    free_port,
    line_for,
    metrics_of,
    metrics_text,
    refusal,
    request,
    serve,
    wait_for,
)

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
APIS = "gRPC", "HTTP", "connect", "grpc-web"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OpenTelemetry collector that keeps the spans that it gets."""

    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for each in request.resource_spans:
            service = attributes(each.resource)["service.name"]
            self.spans += [(service, span) for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def of(self, trace_id):
        return {s.name: (service, s) for service, s in self.spans if s.trace_id.hex() == trace_id}


def attributes(holder):
    return {each.key: each.value.ListFields()[0][1] for each in holder.attributes}


@pytest.fixture(scope="module")
def collector():
    server = grpc.server(ThreadPoolExecutor(2))
    collector = Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(None)


@pytest.fixture(scope="module")
def server(endless_model, collector):
    flags = "--num-kvcache-blocks", 1000, "--max-num-seqs", 2, "--otlp-endpoint", collector.url
    logs = "--log-format", "json", "--log-requests"
    with serve(endless_model, *flags, *logs, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
        yield server


def growth(server, before):
    after = metrics_of(server)
    after.subtract(before)
    return after


def post(server, body, headers=None):
    call = urllib.request.Request(
        f"{server.http}/v1/completions", json.dumps(body).encode(), headers or {}
    )
    return json.load(urllib.request.urlopen(call))


def test_counters_and_histograms_agree_with_the_answers(server):
    before = metrics_of(server)
    with Client(server.address) as client:
        answers = [client.generate([5] * 40, SamplingParams(max_tokens=7)) for _ in range(2)]
    post(server, {"prompt": [6] * 10, "max_tokens": 3})
    wait_for(lambda: growth(server, before)['nanoserve_requests_total{status="OK"}'] == 3)
    grown = {name.removeprefix("nanoserve_"): n for name, n in growth(server, before).items()}
    expected = {
        "requests_total": 3,
        "prompt_tokens_total": 90,
        "cached_tokens_total": answers[1].usage.cached_tokens,
        "output_tokens_total": 17,
        "time_to_first_token_seconds_count": 3,
        "queue_seconds_count": 3,
        "inter_token_seconds_count": 14,
        "request_duration_seconds_count": 3,
    }
    assert {name: grown[name] for name in expected} == expected
    assert grown["cached_tokens_total"] == 32
    times = [
        grown[f"{n}_seconds_sum"] for n in ("queue", "time_to_first_token", "request_duration")
    ]
    assert 0 < times[0] < times[1] < times[2]


def test_gauges_and_outcomes_follow_calls_that_wait_fail_and_leave(server):
    def gauges():
        now = metrics_of(server)
        return [now[f"nanoserve_requests_{name}"] for name in ("running", "waiting")]

    before = metrics_of(server)
    calls = [server.stub.GenerateStream(request("a")) for _ in range(3)]
    wait_for(lambda: gauges() == [2, 1])
    assert 0 < metrics_of(server)["nanoserve_kv_cache_usage_ratio"] <= 1
    refusal(server.stub.Generate, request("a"), timeout=0.5)
    refusal(server.stub.Generate, request(""))
    for call in calls:
        call.cancel()
    wait_for(
        lambda: gauges() == [0, 0] and not metrics_of(server)["nanoserve_kv_cache_usage_ratio"]
    )
    grown = growth(server, before)
    labels = 'status="CANCELLED"', 'status="DEADLINE_EXCEEDED"', 'reason="EMPTY_PROMPT"'
    assert [grown[f"nanoserve_requests_total{{{each}}}"] for each in labels] == [3, 1, 1]
    assert grown["nanoserve_queue_seconds_count"] == 4  # also the two that never started


def test_a_client_that_leaves_http_is_counted_and_logged(server):
    body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 9000, "request_id": "left"})
    with urllib.request.urlopen(f"{server.http}/v1/completions", body.encode()) as reply:
        reply.readline()
    assert line_for(server, "left")["status"] == "CANCELLED"


def test_preemptions_are_counted(server):
    before = metrics_of(server)
    calls = [server.stub.Generate.future(request([n] * 7900, max_tokens=300)) for n in (7, 8)]
    assert [call.result().usage.completion_tokens for call in calls] == [300, 300]
    assert growth(server, before)["nanoserve_preemptions_total"] >= 1


def test_a_rank_reports_its_own_memory(server):
    reported = wait_for(lambda: metrics_of(server)['nanoserve_rank_memory_bytes{device="cpu"}'])
    assert reported == pytest.approx(server.child("worker").memory_info().rss, rel=0.3)
    assert metrics_of(server)["nanoserve_rank_memory_limit_bytes"] > reported


def test_the_docs_list_every_metric_and_the_rules_use_no_other(server):
    wait_for(lambda: metrics_of(server)["nanoserve_rank_memory_bytes"])
    served = set(re.findall(r"# TYPE (nanoserve_\w+)", metrics_text(server)))
    listed = re.findall(r"`(nanoserve_\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert set(listed) == served
    rules = (ROOT / "deploy/prometheus/rules.yml").read_text().replace("_bucket", "")
    assert set(re.findall(r"nanoserve_\w+", rules)) <= served


def test_a_callers_id_stays_text_in_the_log_and_its_prompt_stays_out(server):
    hostile = 'x"}\n{"level": "error"} %s\x1b[31m'
    server.stub.Generate(request("a secret", {"request_id": hostile}, max_tokens=4))
    line = line_for(server, hostile)
    expected = {"service": "router", "call": "generate", "status": "OK", "completion_tokens": 4}
    assert expected.items() <= line.items()
    assert 0 < line["first_token_seconds"] <= line["seconds"]
    assert "secret" not in server.log
    assert line_for(server, post(server, {"prompt": "a"})["id"])["completion_tokens"] == 16
    refusal(server.stub.Generate, request("", {"request_id": "empty"}))
    assert line_for(server, "empty")["reason"] == "EMPTY_PROMPT"
    with pytest.raises(urllib.error.HTTPError):
        post(server, {"prompt": "a", "max_tokens": -2, "request_id": "negative"})
    assert line_for(server, "negative")["reason"] == "INVALID_FIELD"


@pytest.mark.parametrize("api", APIS)
def test_a_trace_continues_the_callers_through_router_and_scheduler(server, collector, api):
    trace_id = TRACE_ID[:-1] + str(APIS.index(api))
    header = {"traceparent": f"00-{trace_id}-{PARENT_ID}-01"}
    header["x-request-id"] = f"sent over {api}"
    call = request("a", {"request_id": api}, max_tokens=5)
    if api == "HTTP":
        post(server, {"prompt": "a", "max_tokens": 5, "request_id": api}, header)
    elif api == "gRPC":
        server.stub.Generate(call, metadata=list(header.items()))
    else:
        ConnectStub(server, api).Generate(call, header)
    wait_for(lambda: len(collector.of(trace_id)) == 5)
    spans = collector.of(trace_id)
    names = {span.span_id.hex(): name for name, (_, span) in spans.items()} | {PARENT_ID: "caller"}
    assert {n: (service, names[s.parent_span_id.hex()]) for n, (service, s) in spans.items()} == {
        "generate": ("nanoserve-router", "caller"),
        "sequence": ("nanoserve-scheduler", "generate"),
        **dict.fromkeys(("queue", "prefill", "decode"), ("nanoserve-scheduler", "sequence")),
    }
    starts = [spans[n][1].start_time_unix_nano for n in ("generate", "queue", "prefill", "decode")]
    assert starts == sorted(starts)
    assert attributes(spans["generate"][1])["nanoserve.request_id"] == api
    assert attributes(spans["generate"][1])["nanoserve.x_request_id"] == f"sent over {api}"
    assert line_for(server, api)["trace_id"] == trace_id
    assert line_for(server, api)["x_request_id"] == f"sent over {api}"


def test_the_id_in_a_refusals_header_finds_its_line_in_the_log(server):
    with pytest.raises(urllib.error.HTTPError) as caught:
        post(server, {"prompt": "a", "max_tokens": -2})
    assert line_for(server, caught.value.headers["x-request-id"])["reason"] == "INVALID_FIELD"
    trailers = dict(refusal(server.stub.Generate, request("")).trailing_metadata())
    assert line_for(server, trailers["x-request-id"])["reason"] == "EMPTY_PROMPT"


def test_an_unsampled_trace_is_not_sent_and_a_bad_header_starts_a_new_one(server, collector):
    for name, header in ("unsampled", f"00-{TRACE_ID}-{PARENT_ID}-00"), ("bad", "00-nonsense"):
        call = request("a", {"request_id": name}, max_tokens=2)
        server.stub.Generate(call, metadata=[("traceparent", header)])
    wait_for(lambda: len(collector.of(line_for(server, "bad")["trace_id"])) == 5)
    assert not collector.of(TRACE_ID)


@pytest.mark.parametrize("endpoint", ["localhost:4317", "http://", "http://a:port", "http://[::1"])
def test_a_bad_collector_address_is_refused(endpoint):
    with pytest.raises(NanoserveError, match="otlp_endpoint must be like"):
        open_recorder(Settings(otlp_endpoint=endpoint), "router").__enter__()


def test_traces_without_their_extra_say_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "nanoserve.common.telemetry.otlp", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(NanoserveError, match="its extra, otel"):
        open_recorder(Settings(otlp_endpoint="http://localhost:4317"), "router").__enter__()


def test_a_bad_otel_variable_is_a_bad_setting(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "100")
    with pytest.raises(NanoserveError, match="an OTEL_ variable"):
        open_recorder(
            Settings(otlp_endpoint=f"http://127.0.0.1:{free_port()}"), "router"
        ).__enter__()


def test_a_collector_that_is_away_logs_one_line(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.1")
    with open_recorder(
        Settings(otlp_endpoint=f"http://127.0.0.1:{free_port()}"), "router"
    ) as recorder:
        for _ in range(2):
            recorder.start("generate", 0, parent={}).end(1)
            recorder.collector._provider.force_flush()
    assert [each.message.partition(",")[0] for each in caplog.records] == [
        "traces are being lost: check otlp_endpoint"
    ]


def test_a_gpu_without_nvml_logs_one_line(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_memory_used", lambda _: __import__("no_such_nvml"))
    meter = UsageMeter(3, torch.device("cuda", 0), num_threads=1)
    meter.read()
    meter.read()
    assert [field.name for field, _ in meter.latest.ListFields()] == ["rank", "device"]
    assert caplog.text.count("nvidia-ml-py") == 1


def test_a_router_that_lags_gets_the_last_load_whole():
    outbox = Outbox()
    for response in Load(running=3, ranks=[{}]), Load(waiting=1, ranks=[{}]):
        outbox.put(LinkResponse(load=response))
    outbox.put(None)
    assert [each.load for each in outbox.messages()] == [Load(waiting=1, ranks=[{}])]
