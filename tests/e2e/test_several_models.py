"""Two models behind one address, as real processes: routing, reports, and one model's crashes."""

import json
import time
from pathlib import Path

import psutil
import pytest

from nanoserve import Client, NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.protos.admin_pb2 import ProfileRequest
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub
from nanoserve.supervisor import Supervisor
from tests.support.checkpoints import save_checkpoint
from tests.support.local import greedy
from tests.support.servers import (
    ADMIN_KEY,
    bearer,
    http_status,
    metrics_of,
    post,
    request,
    run_cli,
    serve,
    status_of,
    wait_for,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(endless_model, tmp_path_factory):
    """Serves "main" and "other", whose checkpoint is in `other_folder`."""
    other = save_checkpoint(tmp_path_factory.mktemp("other"), num_hidden_layers=1)
    main_word = f"{endless_model},served_model_name=main,num_kvcache_blocks=8192"
    other_word = f"{other},served_model_name=other,max_seq_len=512"
    flags = "--num-threads", 1, "--log-format", "json", "--log-requests"
    with serve([main_word, other_word], *flags, ready_seconds=120) as server:
        server.other_folder = Path(other)
        yield server


def log_lines(server):
    return [json.loads(line) for line in server.log.split("\n")[:-1]]


def test_each_name_has_its_own_model_settings_and_reports(server):
    listed = json.loads(post(server, "/v1/models", None).text)["data"]
    assert [(each["id"], each["max_model_len"]) for each in listed] == [
        ("main", 8192 * 16),
        ("other", 512),
    ]
    before = metrics_of(server)
    with Client(server.address) as client:
        answers = [client.generate("hi", greedy(8), model=name) for name in ("", "main", "other")]
        assert client.model_info("other").models == ["main", "other"]
    assert answers[0].token_ids == answers[1].token_ids != answers[2].token_ids
    held = {each.model: each.fingerprint for each in status_of(server).schedulers}
    assert held == {"main": answers[1].fingerprint, "other": answers[2].fingerprint}

    unknown = post(server, "/v1/completions", {"model": "invented", "prompt": "hi"})
    assert (unknown.status, "'main' and 'other' are" in unknown.text) == (404, True)
    grown = metrics_of(server)
    grown.subtract(before)
    assert [grown[f'nanoserve_output_tokens_total{{model="{name}"}}'] for name in held] == [16, 8]
    assert not any("invented" in series for series in grown)
    assert "cannot reach" not in server.log
    sources = {(line["service"], line.get("model")) for line in log_lines(server)}
    assert sources >= {(service, name) for service in ("router", "worker") for name in held}

    profile = AdminServiceStub(server.channel).Profile.future(
        ProfileRequest(seconds=0.2, model="other"), metadata=bearer(ADMIN_KEY)
    )
    while not profile.done():
        server.stub.Generate(request("hi", max_tokens=8))
    assert profile.result().summary.steps == 0


def test_a_batch_may_name_several_models(server, tmp_path):
    lines = [{"model": name, "prompt": "hi", "max_tokens": 2} for name in ("other", "main")]
    output = tmp_path / "out.jsonl"
    for count in 1, 2:  # The second run resumes after the first one's line.
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines[:count])))
        result = run_cli("batch", tmp_path / "in.jsonl", "-o", output, "--server", server.address)
        assert result.returncode == 0, result.stderr
    bodies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    assert [each["model"] for each in bodies] == ["other", "main"]


def test_one_models_crashes_leave_the_other_alone(server):
    def num_ready_replicas():
        return sum(each.HasField("load") for each in status_of(server).schedulers)

    main_processes = [server.child(service, "main") for service in ("scheduler", "worker")]
    other_request = request("hi", {"model": "other"}, max_tokens=8, temperature=0)
    expected = server.stub.Generate(other_request)
    stream = server.stub.GenerateStream(request("hi"))
    next(stream)

    # Without its files, the model cannot come back, and its worker fails again and again.
    hidden = server.other_folder.with_suffix(".hidden")
    server.other_folder.rename(hidden)
    for service in "worker", "scheduler":
        server.child(service, "other").kill()
    wait_for(lambda: num_ready_replicas() == 1)
    waiting = server.stub.Generate.future(other_request)
    gaps = []
    while server.log.count("restarting worker 0") < 2:
        start = time.monotonic()
        next(stream)
        gaps.append(time.monotonic() - start)
    assert max(gaps) < 1  # A restart takes several seconds.
    assert http_status(f"{server.http}/health") == 200
    assert metrics_of(server)['nanoserve_recoveries_total{model="main"}'] == 0
    assert not waiting.done()
    stream.cancel()
    waiting.cancel()

    # A router that restarts meanwhile does not wait for the model that is down.
    server.child("router").kill()
    server.wait_for_log("restarting the router")
    wait_for(lambda: is_healthy(server))
    assert post(server, "/v1/completions", {"prompt": "hi", "max_tokens": 2}).status == 200

    hidden.rename(server.other_folder)
    wait_for(lambda: post(server, "/v1/models/other", None).text.count("512"))
    with Client(server.address) as client:
        answer = client.generate("hi", greedy(8), model="other")
    assert answer.fingerprint == expected.fingerprint
    assert all(each.status() != psutil.STATUS_ZOMBIE for each in main_processes)


def is_healthy(server):
    try:
        return http_status(f"{server.http}/health") == 200
    except OSError:
        return False


def test_a_model_that_cannot_start_ends_the_command_with_its_name(tiny_model, tmp_path):
    result = run_cli("serve", tiny_model, f"{tmp_path}/missing,served_model_name=b")
    assert result.returncode != 0
    assert result.stderr.startswith("nanoserve: error: model 'b': ")

    # A scheduler stands for any service that fails, because it starts faster than a worker.
    nowhere = f"unix:{tmp_path}/missing/socket"
    settings = Settings(scheduler_address=nowhere, plan_address=nowhere)
    with Supervisor() as supervisor:
        supervisor.start("scheduler", settings, "b")
        with pytest.raises(NanoserveError, match="model 'b': cannot listen"):
            wait_for(supervisor.watch)
