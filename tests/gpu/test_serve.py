"""`nanoserve serve` on the Triton kernels: a whole cluster, and what a killed worker does to it."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("zmq")

from nanoserve import Client, SamplingParams
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.rendezvous import Rendezvous, open_store
from tests.gpu.target import DEVICE, HALF, ON_GPU, WORKER_SETTINGS, needs_gpu
from tests.support.checkpoints import assert_greedy, oracle, oracle_greedy
from tests.support.local import ROOT, greedy
from tests.support.servers import metrics_of, serve

pytestmark = pytest.mark.slow

PROMPT = [5, 3, 1]
COMMAND = [sys.executable, "-m", "nanoserve"]  # the checkout may not be installed
IN_WORKERS = ROOT / "tests/gpu/in_workers"


def serve_on_triton(model, ranks, env=None):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in WORKER_SETTINGS.items()]
    flags += f"--tensor-parallel-size={ranks}", "--max-seq-len=1024"
    return serve(model, *flags, command=COMMAND, env=env, ready_seconds=200)


def workers_of(server):
    children = [each for each in server.process.children() if "worker" in each.cmdline()]
    return sorted(children, key=lambda each: each.environ()["NANOSERVE_RANK"])


def stream_through_a_kill(server, params):
    """The last rank is killed after the first token. Returns the answer's token ids."""
    victim = workers_of(server)[-1]
    with Client(server.address) as client:
        pieces = client.stream(PROMPT, params)
        token_ids = list(next(pieces).token_ids)
        victim.kill()
        token_ids += [token_id for piece in pieces for token_id in piece.token_ids]
    assert metrics_of(server)["nanoserve_recoveries_total"] > 0, "it ended before the kill"
    return token_ids


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stream_outlives_a_killed_worker(tiny_model, ranks):
    """Two ranks use NCCL if there are two GPUs, and otherwise gloo."""
    count = 600 if ON_GPU else 6
    with serve_on_triton(tiny_model, ranks) as server:
        survivors = workers_of(server)[:-1]
        token_ids = stream_through_a_kill(server, greedy(count))
        assert workers_of(server)[:-1] == survivors
    assert len(token_ids) == count
    assert_greedy(oracle(tiny_model), PROMPT, token_ids, tolerance=1e-3)


@pytest.fixture(scope="module")
def server_with_nccl_double(tiny_model):
    if ON_GPU:
        pytest.skip("the double stands in for two GPUs under the interpreter")
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, [IN_WORKERS, ROOT])),
        "NANOSERVE_STEP_TIMEOUT": "1000",  # so that no other watchdog ends a hang
    }
    with serve_on_triton(tiny_model, 2, env) as server:
        yield server


def test_a_rank_leaves_a_broken_group_and_keeps_its_weights(server_with_nccl_double, tiny_model):
    server = server_with_nccl_double
    survivor = workers_of(server)[0]
    token_ids = stream_through_a_kill(server, greedy(6))
    assert [token_ids] == oracle_greedy(oracle(tiny_model), [PROMPT], 6)
    assert workers_of(server)[0] == survivor, server.log


def test_a_rank_that_waits_for_a_dead_one_exits_at_once(server_with_nccl_double):
    """A grammar makes the host read the last step's token, and so wait for its collectives."""
    server = server_with_nccl_double
    params = SamplingParams(max_tokens=8, temperature=0, regex="[a-z]{20}")
    token_ids = stream_through_a_kill(server, params)
    server.wait_for_log("restarting worker 0 .* stuck in a collective of an epoch that is over")
    with Client(server.address) as client:
        assert client.generate(PROMPT, params).token_ids == token_ids


@needs_gpu
def test_nccl_can_be_left_and_joined_again():
    """The group has one rank, because one GPU allows no more."""
    kernels = TritonKernels(DEVICE, HALF)
    x = torch.ones(8, device=DEVICE)

    def step():
        dist.all_reduce(x)
        return x + 1

    for epoch in 1, 2:
        rendezvous = Rendezvous(open_store("127.0.0.1")[0], epoch, pause=lambda: None)
        rendezvous.start_process_group("127.0.0.1", 0, 1, x.device)
        assert kernels.capture(step)().tolist() == [2] * 8
        kernels.drop_captures()
        RankGroup().disconnect()
        assert not dist.is_initialized()
