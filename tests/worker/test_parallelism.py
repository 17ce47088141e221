"""Pipeline stages, and the ranks' shared memory."""

import sys
from dataclasses import replace
from pathlib import Path
from subprocess import Popen
from unittest.mock import Mock

import pytest
import torch

from nanoserve import LLM, NanoserveError
from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.interface import RankLostError
from nanoserve.worker.distributed import rank_group
from nanoserve.worker.distributed.rank_group import Collectives, RankGroup
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import load_config
from tests.support.adapters import save_adapter
from tests.support.checkpoints import REAL_MODEL, edit_json, save_checkpoint
from tests.support.local import greedy
from tests.worker.test_families import FAMILIES
from tests.worker.test_speculation import CASES, PROMPTS, content

pytestmark = pytest.mark.skipif(not usable_instruction_sets(), reason="the kernels are not built")


@pytest.mark.parametrize(
    ("stages", "ranks", "options"),
    [
        (2, 1, {"tie_word_embeddings": True}),
        pytest.param(3, 1, FAMILIES["gemma3"] | {"layer_types": None}, marks=pytest.mark.slow),
        pytest.param(2, 2, FAMILIES["qwen3-moe"], marks=pytest.mark.slow),
    ],
    ids=["tied", "three-of-gemma", "two-by-two-of-experts"],
)
def test_output_equals_that_of_one_stage(stages, ranks, options, tmp_path):
    model = save_checkpoint(tmp_path / "model", num_hidden_layers=3, **options)
    for name in "a", "bad":
        save_adapter(tmp_path / "adapters" / name, model, target_modules=["q_proj", "o_proj"])
    edit_json(tmp_path / "adapters/bad/adapter_config.json", rank_pattern={"2.self_attn.o_proj": 9})
    settings = {"tensor_parallel_size": ranks, "lora_dir": tmp_path / "adapters"}
    adapters, results = (["", "a"] * len(CASES))[: len(CASES)], []
    for own in {}, {"pipeline_parallel_size": stages, "num_kvcache_blocks": 20}:
        with LLM(model, **settings, **own) as llm:
            with pytest.raises(NanoserveError, match="adapter 'bad'"):
                llm.generate("a", greedy(2), model="bad")
            results.append(content(llm.generate(PROMPTS, CASES, model=adapters)))
            assert bool(llm._engine.scheduler.num_preemptions) == bool(own)
    assert results[1] == results[0]
    assert not list(Path("/dev/shm").glob("nanoserve-*"))


def test_the_last_stage_has_fewer_layers_and_none_is_empty():
    config = load_config(open_checkpoint(REAL_MODEL))
    assert [len(config.stage_layers(i, 2)) for i in range(2)] == [17, 13]
    for own in config, replace(config, vocab_size=10**7):
        for count in range(1, 31):
            stages = [own.stage_layers(i, count) for i in range(count)]
            assert all(stages)
            assert [layer for stage in stages for layer in stage] == list(range(30))


@pytest.mark.slow
def test_more_stages_than_layers_are_refused_before_weights_load(model_copy):
    (model_copy / "model.safetensors").unlink()
    with pytest.raises(NanoserveError, match="pipeline_parallel_size is 3; the model has 2 layers"):
        LLM(model_copy, pipeline_parallel_size=3)


def test_each_link_between_stages_has_a_process_group_of_its_own(monkeypatch):
    """NCCL runs one group's sends and receives in order, so a shared one would stall a stage."""
    dist = Mock(
        new_group=lambda ranks, timeout: tuple(ranks), new_subgroups=lambda *_, **__: (0, 0)
    )
    monkeypatch.setattr(rank_group, "dist", dist)
    for name in "Rendezvous", "reach_store":
        monkeypatch.setattr(rank_group, name, Mock())
    group = RankGroup(rank=3, tp_size=2, num_stages=3)
    group.connect("127.0.0.1", "", 1, Collectives(None, None, 1), pause=Mock())
    group.receive_from_previous_stage(torch.zeros(1))
    group.send_to_next_stage(torch.zeros(1))
    assert dist.recv.call_args.args[1:] == (1, (1, 3))
    assert dist.isend.call_args.args[1:] == (5, (3, 5))


PEER = """
import sys, torch
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory
board = AllReduceMemory(sys.argv[1], rank := int(sys.argv[2]), 3)
print(flush=True)
terms = torch.randn(3, 100_001, generator=torch.Generator().manual_seed(0))
CpuKernels("portable", 1).all_reduce(terms[rank], board)
sys.stdin.read()
"""


def test_shared_memory_adds_in_rank_order_and_notices_a_dead_rank(tmp_path):
    kernels, board = CpuKernels("portable", 1), AllReduceMemory(tmp_path / "board", 0, 3)
    command, pipes = [sys.executable, "-c", PEER, tmp_path / "board"], {"stdin": -1, "stdout": -1}
    with Popen([*command, "1"], **pipes) as one, Popen([*command, "2"], **pipes) as two:
        assert one.stdout.readline() == two.stdout.readline() == b"\n"
        a, b, c = torch.randn(3, 100_001, generator=torch.Generator().manual_seed(0))
        assert torch.equal(kernels.all_reduce(a.clone(), board), a + b + c)
        one.kill()
        with pytest.raises(RankLostError):
            kernels.all_reduce(a, board)
    board.close()
