"""Kills, freezes and stops real processes while real streams run."""

import http.client
import os
import signal
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import grpc
import pytest
import zmq
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks import chaos
from benchmarks.faults.run import Part
from benchmarks.faults.setups import SETUPS
from nanoserve import LLM, Client, NanoserveError, SamplingParams
from nanoserve.common.api.completion import join
from nanoserve.common.cluster.plan_socket import plan_socket
from nanoserve.common.config.settings import Settings
from nanoserve.router.cluster.placement import affinity_of, choose
from nanoserve.worker.distributed import rendezvous
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.server.scheduler_connection import EpochOverError
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.dialects import (
    anthropic_client,
    check_message_events,
    check_response_events,
    openai_client,
    text_of_item,
)
from tests.support.forked import Crash, forked_cluster
from tests.support.replicas import QUICK, router_for, wait_for_links
from tests.support.servers import (
    Service,
    http_status,
    metrics_of,
    reason_of,
    refusal,
    request,
    serve,
    status_of,
    wait_for,
)

# This answer is long enough to be under way when a fault comes, however fast the machine.
LONG = {"seed": 5, "max_tokens": 4000, "ignore_eos": True, "stop": ["\n\n\n\n"]}
FAULTY = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/faulty")}


def gather(messages):
    messages = list(messages)
    token_ids = [token for message in messages for token in message.delta.token_ids]
    return token_ids, "".join(message.delta.text for message in messages), messages[-1].usage


def disturbed(stub, fault):
    """Returns an answer during which `fault` happens, and the same answer without it."""
    call = stub.GenerateStream(request("a", **LONG))
    first = next(call)
    fault()
    return gather([first, *call]), gather(stub.GenerateStream(request("a", **LONG)))


def assert_all_blocks_and_streams_freed(server):
    def is_empty():
        status = status_of(server)
        load = status.schedulers[0].load
        return 0 < load.total_blocks == load.free_blocks and status.open_streams == 0

    assert wait_for(is_empty)


@pytest.fixture(scope="module")
def cluster(endless_model):
    with serve(endless_model, "--max-seq-len", 8192, env=QUICK) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "how",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["killed", "frozen"],
)
@pytest.mark.parametrize("service", ["worker", pytest.param("scheduler", marks=pytest.mark.slow)])
def test_a_stream_goes_on_unchanged(cluster, service, how):
    victim = cluster.child(service)
    ours, undisturbed = disturbed(cluster.stub, lambda: victim.send_signal(how))
    assert ours == undisturbed
    assert cluster.child(service) != victim
    assert_all_blocks_and_streams_freed(cluster)


@pytest.mark.slow
def test_streams_of_responses_and_messages_go_on_unchanged(cluster):
    sampling = {"seed": LONG["seed"], "ignore_eos": True}
    options = {"model": "", "stream": True, "extra_body": sampling}
    chat = [{"role": "user", "content": "a"}]
    responses, messages = openai_client(cluster).responses, anthropic_client(cluster).messages
    # Each call returns once its first token has come.
    streams = [
        responses.create(input=chat, max_output_tokens=LONG["max_tokens"], **options),
        messages.create(messages=chat, max_tokens=LONG["max_tokens"], **options),
    ]
    victim = cluster.child("worker")
    victim.suspend()
    assert status_of(cluster).open_streams == 2
    victim.kill()
    response_events, message_events = ([event.to_dict() for event in each] for each in streams)

    check_response_events(response_events)
    check_message_events(message_events)
    with Client(cluster.address) as client:
        expected = client.generate(chat, SamplingParams(max_tokens=LONG["max_tokens"], **sampling))
    [item] = response_events[-1]["response"]["output"]
    assert text_of_item(item) == expected.text
    assert "".join(event["delta"]["text"] for event in message_events[2:-3]) == expected.text
    assert_all_blocks_and_streams_freed(cluster)


@pytest.mark.slow
def test_a_stream_goes_on_through_the_loss_of_any_stage_with_speculation(endless_model):
    flags = "--max-seq-len", 8192, "--pipeline-parallel-size", 2, "--speculative-model", "ngram"
    with serve(endless_model, *flags, env=QUICK) as server:
        call = server.stub.GenerateStream(request("a", **LONG | {"max_tokens": 2000, "top_k": 2}))
        messages = [next(call)]
        workers = [each for each in server.process.children() if "worker" in each.cmdline()]
        for victim in *workers, server.child("scheduler"):
            victim.kill()
            wait_for(lambda: http_status(f"{server.http}/health") == 503)
            wait_for(lambda: http_status(f"{server.http}/health") == 200)
        ours = gather([*messages, *call])
        assert metrics_of(server)['nanoserve_recoveries_total{cause="lost"}'] == 3
        assert_all_blocks_and_streams_freed(server)
        assert "Traceback" not in server.log
    [alone] = LLM(endless_model, max_seq_len=8192).generate(
        "a", SamplingParams(**LONG | {"max_tokens": 2000, "top_k": 2})
    )
    assert ours[0] == alone.token_ids


def test_a_request_that_arrives_during_a_recovery_waits_and_health_says_so(cluster):
    health = health_pb2_grpc.HealthStub(cluster.channel)

    def state(service):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service))
        return reply.status == reply.SERVING

    assert wait_for(lambda: http_status(f"{cluster.http}/health") == 200 and state(""))
    cluster.child("worker").kill()
    wait_for(lambda: not state(""))
    assert (http_status(f"{cluster.http}/health"), state("liveness")) == (503, True)
    assert http_status(f"{cluster.http}/health/live") == 200
    assert cluster.stub.Generate(request("a", max_tokens=1)).usage.completion_tokens == 1


def test_a_killed_router_fails_plain_clients_and_ours_resumes(cluster):
    with Client(cluster.address) as client:
        params = SamplingParams(**LONG | {"seed": None})
        ours = client.stream("a", params)
        plain = cluster.stub.GenerateStream(request("a", **LONG))
        first = next(ours)
        next(plain)
        cluster.child("router").kill()
        assert refusal(list, plain).code() == grpc.StatusCode.UNAVAILABLE
        resumed = join([first, *ours])
        again = client.generate("a", SamplingParams(**LONG | {"seed": first.seed}))
    assert (resumed.text, resumed.token_ids) == (again.text, again.token_ids)
    assert resumed.usage.completion_tokens == 4000
    grpc.channel_ready_future(cluster.channel).result(60)
    assert_all_blocks_and_streams_freed(cluster)


@pytest.mark.slow
def test_a_request_that_crashes_workers_fails_alone(endless_model):
    with serve(endless_model, "--max-seq-len", 8192, env=FAULTY) as server:
        errors = []
        crash = request([13] * 16, max_tokens=1)
        ours, undisturbed = disturbed(
            server.stub, lambda: errors.append(refusal(server.stub.Generate, crash))
        )
        assert reason_of(errors[0]) == "CRASHES_WORKERS"
        assert ours == undisturbed
        assert server.log.count("restarting worker 0") == 4


@pytest.mark.slow
def test_a_worker_that_is_alive_but_stuck_is_replaced(tiny_model, tmp_path):
    env = FAULTY | {"HANG_ONCE": str(tmp_path / "hung")}
    with serve(tiny_model, "--step-timeout", 2, env=env) as server:
        answer = server.stub.Generate(request([14] * 16, max_tokens=3, ignore_eos=True))
        assert answer.usage.completion_tokens == 3
        assert "stuck in a step" in server.log


class CrashAndCrashAgain(Crash):
    """Its rank dies once more in the next epoch, while torch makes the groups between stages."""

    def install(self):
        super().install()
        link_stages = RankGroup._link_stages
        marker = self._marker.with_name("crashed again")

        def link_or_die(group):
            if group.rank == self._rank and self.has_happened and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            link_stages(group)

        RankGroup._link_stages = link_or_die


@pytest.mark.slow
def test_a_rank_does_not_wait_for_one_that_died_while_they_connected(tiny_model, tmp_path):
    settings = {"pipeline_parallel_size": 2, "step_timeout": 1000}
    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
    with forked_cluster(tiny_model, CrashAndCrashAgain(tmp_path, 1, 3), **settings) as client:
        disturbed_answer = client.generate("a", params, timeout=100)
        assert disturbed_answer.token_ids == client.generate("a", params).token_ids
    assert (tmp_path / "crashed again").exists()


def test_a_rank_removes_the_shared_memory_of_one_that_died_while_it_made_it(tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "_SHARED_MEMORY", tmp_path)
    store, _ = rendezvous.open_store("127.0.0.1")
    epoch_is_over = Mock(side_effect=EpochOverError)

    def share_memory(rank):
        with pytest.raises(EpochOverError):
            rendezvous.Rendezvous(store, 7, epoch_is_over).share_memory(rank, range(3))

    with patch.object(Path, "unlink"):  # a rank that is killed removes nothing
        share_memory(0)
    assert len(list(tmp_path.iterdir())) == 1
    share_memory(1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_sigterm_drains(endless_model):
    with serve(endless_model, "--max-seq-len", 8192, "--drain-timeout", 1000) as server:
        expected = gather(server.stub.GenerateStream(request("a", **LONG)))
        call = server.stub.GenerateStream(request("a", **LONG))
        first = next(call)
        server.child("worker").suspend()  # holds the stream open while we look
        server.process.terminate()
        wait_for(lambda: http_status(f"{server.http}/health") == 503)
        web = http.client.HTTPConnection(server.http.removeprefix("http://"))
        web.request("GET", "/v1/models")
        assert web.getresponse().headers["connection"] == "close"
        server.child("worker").resume()
        assert gather([first, *call]) == expected
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_stream_moves_off_a_frozen_scheduler_only_to_one_with_the_same_numerics(
    endless_model, start_replica
):
    # The scheduler's own parent is slow to notice the freeze, so the router must notice it.
    slow = {"NANOSERVE_HEARTBEAT_TIMEOUT": "1000"}
    first, frozen, _ = start_replica(scheduler_env=slow)
    unlike = start_replica("--cpu-kernels", "reference").env
    alike = start_replica().env
    frozen.wait_for_log("is ready")
    with router_for(endless_model, first, unlike, alike) as router:
        wait_for_links(router)
        links = [
            SimpleNamespace(address=s.address, num_sequences=0)
            for s in status_of(router).schedulers
        ]

        def preferred(salt, candidates):
            return choose(affinity_of([5], [5], f"/:{salt}"), candidates)

        # Find a request that prefers the first replica, and next the one that it must not move to.
        salt = next(
            s for s in map(str, count()) if [preferred(s, links[i:]) for i in (0, 1)] == links[:2]
        )
        long = request([5], {"cache_salt": salt}, **LONG)
        expected = gather(router.stub.GenerateStream(long))
        wait_for(lambda: not status_of(router).schedulers[0].load.running)
        call = router.stub.GenerateStream(long)
        head = next(call)
        wait_for(lambda: status_of(router).schedulers[0].load.running == 1)
        frozen.child("scheduler").suspend()
        assert gather([head, *call]) == expected
        assert "lost the scheduler" in router.log


@pytest.mark.slow
def test_choices_stay_together_and_move_off_a_replica_that_drains(endless_model, start_replica):
    replicas = [start_replica() for _ in range(2)]

    def running():
        return [each.load.running for each in status_of(router).schedulers]

    with router_for(endless_model, *(env for env, *_ in replicas)) as router:
        wait_for_links(router)
        call = router.stub.GenerateStream(request("a", n=4, ignore_eos=True))
        busy = wait_for(lambda: sum(loads := running()) == 4 and loads).index(4)
        replicas[busy][1].process.terminate()
        assert replicas[busy][1].process.wait(20) == 0  # its drain_timeout is 25
        assert wait_for(lambda: running()[1 - busy] == 4)
        call.cancel()


@pytest.mark.parametrize("service", ["scheduler", "worker"])
@pytest.mark.slow
def test_a_service_that_runs_apart_drains_and_then_streams_time_out(
    endless_model, start_replica, service
):
    env, scheduler, worker = start_replica()
    leaving = {"scheduler": scheduler, "worker": worker}[service].process
    with router_for(endless_model, env, flags=["--recovery-timeout", 1]) as router:
        expected = gather(router.stub.GenerateStream(request("a", **LONG)))
        call = router.stub.GenerateStream(request("a", **LONG))
        head = next(call)
        leaving.terminate()
        assert gather([head, *call]) == expected
        assert leaving.wait(20) == 0
        scheduler.wait_for_log(rf"(?s)replica drains, as \w+ {service} .*the replica has drained")
        assert reason_of(refusal(router.stub.Generate, request("a"))) == "UNAVAILABLE"


@pytest.mark.slow
def test_a_frozen_service_that_runs_apart_exits_and_its_streams_fail_in_time(
    endless_model, start_replica
):
    env, _, worker = start_replica()
    with (
        router_for(endless_model, env, flags=["--recovery-timeout", 1]) as router,
        Client(router.address, retry_seconds=0) as client,
    ):
        pieces = client.stream("a", SamplingParams(ignore_eos=True))
        next(pieces)
        worker.child("worker").suspend()
        with pytest.raises(NanoserveError, match="no scheduler could take the stream within 1 s"):
            list(pieces)
    assert worker.process.wait(60) == 1
    assert "worker 0 was silent" in worker.log


@pytest.mark.slow
def test_an_open_ended_stream_moves_to_a_worker_with_a_shorter_context(
    endless_model, start_replica
):
    env, scheduler, worker = start_replica()
    with router_for(endless_model, env) as router:
        call = router.stub.GenerateStream(request("a", ignore_eos=True))
        next(call)
        worker.child("worker").kill()
        with Service("worker", endless_model, "--max-seq-len", 3000, env=env) as smaller:
            assert list(call)[-1].usage.completion_tokens == 2998
            smaller.child("worker").kill()
        wait_for(lambda: not status_of(router).schedulers[0].HasField("load"))
        # With no workers there is nothing to drain, though a router is waiting to link.
        scheduler.child("scheduler").terminate()
        assert wait_for(lambda: "exited with status 0" in scheduler.log, 20)


def test_a_worker_too_busy_to_read_keeps_its_link(tmp_path):
    settings = Settings(heartbeat_timeout=0.5)
    endpoint = f"ipc://{tmp_path}/plans"
    with (
        zmq.Context() as context,
        plan_socket(context, zmq.ROUTER, settings, None) as scheduler,
        plan_socket(context, zmq.DEALER, settings, None) as worker,
    ):
        scheduler.setsockopt(zmq.ROUTER_MANDATORY, 1)
        scheduler.bind(endpoint)
        worker.connect(endpoint)
        worker.send(b"hello")
        peer, _ = scheduler.recv_multipart()
        for _ in range(1500):
            scheduler.send_multipart([peer, b""])
        time.sleep(1.5)
        scheduler.poll(1)
        scheduler.send_multipart([peer, b"plan"], zmq.DONTWAIT)
        assert [worker.recv() for _ in range(1501)][-1] == b"plan"


@pytest.mark.slow
def test_a_router_uses_the_workers_tokenizer_and_settings_not_its_own_files(
    tiny_model, model_copy, addresses
):
    edit_json(model_copy / "tokenizer.json", normalizer={"type": "Lowercase"})
    edit_json(model_copy / "generation_config.json", top_k=5)
    with (
        Service("scheduler", env=addresses),
        Service("worker", tiny_model, env=addresses),
        router_for(model_copy, addresses) as router,
        Client(router.address) as client,
    ):
        assert client.tokenize("A") != client.tokenize("a")
        assert client.model_info().default_sampling.top_k == 0
        assert f"from {tiny_model!r}" in router.log


@pytest.mark.slow
def test_ranks_with_different_weights_are_refused(tiny_model, model_copy, addresses):
    edit_weights(model_copy, lambda tensors: tensors["model.norm.weight"].mul_(2))
    env = addresses | {"NANOSERVE_TENSOR_PARALLEL_SIZE": "2"}
    with (
        Service("scheduler", env=env),
        Service("worker", tiny_model, "--rank", 0, env=env) as one,
        Service("worker", model_copy, "--rank", 1, env=env) as other,
    ):
        assert wait_for(lambda: "weights differs" in one.log + other.log)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "setup",
    [pytest.param(name, marks=() if name == "keys" else pytest.mark.sweep) for name in SETUPS],
)
def test_chaos(setup):
    [report] = chaos.run_parts([Part(setup, seed=0, num_faults=6)], num_jobs=1)
    assert (report.failures, report.counts["blocks leaked"]) == ([], 0)
    assert len(report.strikes) == 6
    assert report.counts["answers"] > 0
    assert report.counts["audits of the blocks"] > 1
