"""Tests the profiler, in one process and on a running server."""

import json
from collections import defaultdict
from dataclasses import fields

import pytest
from safetensors.torch import load_file

from nanoserve import LLM, NanoserveError, ProfileSummary, SamplingParams
from nanoserve.common.telemetry.profile import summarize
from nanoserve.common.telemetry.spans import Span
from nanoserve.protos import admin_pb2
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub
from nanoserve.protos.scheduler_pb2 import RecordResponse
from nanoserve.router.api.admin_service import _merge_profiles
from tests.support.local import ONE_TOKEN_A_STEP
from tests.support.servers import ADMIN_KEY, bearer, reason_of, refusal, request, run_cli

STAGES = "tokenize", "schedule", "transport", "prefill", "decode", "sample", "detokenize"
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, seed=1)


def stages_in(timeline):
    """Returns the spans' names. Perfetto needs named tracks without overlaps, so it checks that."""
    events = json.loads(timeline)["traceEvents"]
    ends = defaultdict(int)
    spans = [event for event in events if event["ph"] == "X"]
    for span in spans:
        assert span["ts"] >= ends[span["tid"]]
        ends[span["tid"]] = span["ts"] + span["dur"]
    assert set(ends) == {event["tid"] for event in events if event["name"] == "thread_name"}
    return {span["name"] for span in spans}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_summary_accounts_for_a_run(tiny_model, tmp_path, ranks):
    # Whether a step has drafts depends on timing, and drafts count as computed tokens.
    settings = {"num_kvcache_blocks": 10, **ONE_TOKEN_A_STEP}
    with LLM(tiny_model, profile=True, tensor_parallel_size=ranks, **settings) as llm:
        llm.generate([[1] * 20, [2] * 3], PARAMS)
    summary = llm.profiler.summary()
    assert tuple(summary.stage_seconds) == STAGES
    assert all(0 < seconds < summary.busy_seconds for seconds in summary.stage_seconds.values())
    assert (summary.steps, summary.batch_sizes) == (6, {2: 6})
    assert (summary.computed_tokens, summary.output_tokens) == (23 + 2 * 5, 12)
    assert summary.tokens_per_second == 12 / summary.busy_seconds
    token_bytes = summary.kv_pool_bytes / 160
    assert (summary.kv_used_bytes, summary.kv_wasted_bytes) == (23 * token_bytes, 25 * token_bytes)
    stored = sum(each.nbytes for each in load_file(f"{tiny_model}/model.safetensors").values())
    # The kernels pad each matrix to multiples of 32, which shows in so small a model.
    assert 0.95 * stored / ranks < summary.weight_bytes < 2 * stored < summary.peak_bytes
    read = summary.decode_bytes_per_second * summary.stage_seconds["decode"]
    assert 0.5 < read / (5 * (summary.weight_bytes + 29 * token_bytes)) <= 1.001
    assert all(word in str(summary) for word in (*STAGES, "tokens/s", "GB/s", "KV wasted"))

    llm.profiler.export(tmp_path / "trace.json")
    assert stages_in((tmp_path / "trace.json").read_text()) == set(STAGES)
    llm.profiler.reset()
    assert "No step ran" in str(llm.profiler.summary())


def test_profiling_changes_no_token_and_must_be_asked_for(tiny_model):
    with LLM(tiny_model) as plain, LLM(tiny_model, profile=True) as profiled:
        assert plain.generate("hi", PARAMS)[0].text == profiled.generate("hi", PARAMS)[0].text
        with pytest.raises(NanoserveError, match="unless profile is set"):
            plain.profiler.summary()


def test_busy_time_counts_overlaps_once_and_gaps_not_at_all():
    spans = [Span("a", "schedule", 0, 4), Span("b", "sample", 1, 1), Span("b", "sample", 3, 2)]
    assert summarize([*spans, Span("a", "schedule", 10, 1)]).busy_seconds == 6


def test_a_servers_report_covers_only_what_every_source_still_has():
    ours = [Span("router", "detokenize", start, 0.5) for start in range(1, 11)]
    theirs = [{"track": "scheduler", "name": "schedule", "start": s, "seconds": 1} for s in (9, 10)]
    response = _merge_profiles(ours, {"x": RecordResponse(spans=theirs)}, 2, [Exception("y left")])
    assert (response.summary.busy_seconds, response.summary.stage_seconds["detokenize"]) == (2, 1)
    assert response.report.endswith("y left\nOnly the latest spans were kept.")


def test_the_summary_has_the_same_fields_in_python_and_over_grpc():
    in_proto = admin_pb2.ProfileSummary.DESCRIPTOR.fields_by_name
    assert [each.name for each in fields(ProfileSummary)] == list(in_proto)


def test_a_running_server_is_profiled_by_an_admin_call(tiny_server):
    stub = AdminServiceStub(tiny_server.channel)
    key = bearer(ADMIN_KEY)
    calls = [stub.Profile.future(admin_pb2.ProfileRequest(seconds=s), metadata=key) for s in (1, 2)]
    while not calls[1].done():
        tiny_server.stub.Generate(request("hi", max_tokens=8, ignore_eos=True))
    short, long = (call.result() for call in calls)
    assert 0 < short.summary.steps < long.summary.steps
    assert stages_in(long.timeline) == set(STAGES)
    assert f"{long.summary.output_tokens:,} out" in long.report

    assert reason_of(refusal(stub.Profile, admin_pb2.ProfileRequest())) == "PERMISSION_DENIED"
    for seconds in 0, -1, 601, float("nan"):
        bad = admin_pb2.ProfileRequest(seconds=seconds)
        assert reason_of(refusal(stub.Profile, bad, metadata=key)) == "INVALID_FIELD"


def test_the_profile_command(tiny_server, tmp_path):
    flags = "profile", "--server", tiny_server.address, "--seconds", 0.1, "-o"
    env = {"NANOSERVE_ADMIN_KEY": ADMIN_KEY}
    assert "busy" in run_cli(*flags, tmp_path / "trace.json", env=env).stdout
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())
    nowhere = run_cli(*flags, tmp_path / "no/trace.json", env=env)
    assert (nowhere.returncode, nowhere.stdout, "No such file" in nowhere.stderr) == (1, "", True)
    assert "need the admin key" in run_cli(*flags, tmp_path / "trace.json").stderr


@pytest.mark.slow
def test_a_command_that_runs_a_model_prints_its_profile(tiny_model):
    flags = "--model", tiny_model, "--max-tokens", 5, "--ignore-eos", "--profile"
    assert " 5 out" in run_cli("generate", "hi", *flags).stderr
