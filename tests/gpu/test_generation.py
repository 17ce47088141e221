"""Whole models on the Triton kernels, through the runner's buckets, padding and static buffers."""

import json
import random
import subprocess
import sys

import pytest
import torch

from nanoserve import LLM, NanoserveError, SamplingParams
from nanoserve.worker.usage import UsageMeter
from tests.gpu.target import HALF, ON_GPU, SETTINGS, needs_gpu
from tests.support.checkpoints import oracle, oracle_greedy, oracle_logits, save_checkpoint
from tests.support.local import ROOT, all_logits, greedy

pytestmark = [] if ON_GPU else [pytest.mark.slow]  # the interpreter takes a minute

RNG = random.Random(0)
PROMPTS = [RNG.choices(range(256), k=length) for length in (3, 60, 1, 17, 5)]
HALF_NAME = str(HALF).removeprefix("torch.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return save_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", attention_bias=True, **shape)


def generate(model, **settings):
    """Greedy and sampled answers that end one by one, so that batches of 5 to 1 are padded."""
    params = [
        SamplingParams(max_tokens=4 + i, temperature=i % 2, top_k=20, seed=i, ignore_eos=True)
        for i in range(len(PROMPTS))
    ]
    with LLM(model, **settings) as llm:
        answers = llm.generate(PROMPTS, params) + llm.generate(PROMPTS[1], greedy(3))
    assert answers[-1].usage.cached_tokens == 48
    return [answer.token_ids for answer in answers]


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_fp32_tokens_equal_the_reference(model, enforce_eager):
    expected = generate(model, cpu_kernels="reference")
    assert generate(model, enforce_eager=enforce_eager, **SETTINGS) == expected


def test_graphs_equal_eager_steps_in_16_bits(model):
    """In batches that need no padding, both run the very same kernels."""
    answers = []
    for enforce_eager in False, True:
        with LLM(model, dtype=HALF_NAME, enforce_eager=enforce_eager, **SETTINGS) as llm:
            answers.append(
                [each.token_ids for each in llm.generate(PROMPTS[2:4], greedy(50 if ON_GPU else 2))]
            )
    assert answers[0] == answers[1]


def test_16_bit_logits_are_about_as_accurate_as_in_transformers(model):
    truth = oracle_logits(oracle(model), PROMPTS[1])
    theirs = oracle_logits(oracle(model, HALF), PROMPTS[1]) - truth
    ours = all_logits(
        model, PROMPTS[1], dtype=HALF_NAME, **SETTINGS | {"max_num_batched_tokens": 60}
    )
    assert (ours - truth).norm() <= 1.1 * theirs.norm()


def test_flash_attn_picks_tokens_that_transformers_finds_likeliest(model, flash_attn):
    settings = SETTINGS | {"attention_backend": "flash-attn", "dtype": HALF_NAME}
    # The doubles read tensors on the host, which a CUDA graph cannot hold.
    with LLM(model, enforce_eager=ON_GPU and flash_attn != "installed", **settings) as llm:
        answers = llm.generate(PROMPTS[:3], greedy(5))
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        logits = oracle_logits(oracle(model), prompt + answer.token_ids)[len(prompt) - 1 : -1]
        shortfall = logits.max(1).values - logits[range(5), answer.token_ids]
        assert shortfall.max() < 100 * torch.finfo(HALF).eps


def test_two_ranks_equal_transformers(model):
    """Through NCCL if there are two GPUs, and through gloo if there is one or none."""
    task = (
        json.dumps({"model": model, "tensor_parallel_size": 2, **SETTINGS}),
        json.dumps(PROMPTS[:3]),
    )

    def start(rank, rendezvous):
        command = [sys.executable, "-m", "tests.gpu.one_rank", str(rank), rendezvous, *task]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)

    ranks = [start(0, "")]
    try:
        ranks.append(start(1, ranks[0].stdout.readline().strip()))
        outputs = [json.loads(rank.stdout.readlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert outputs == [oracle_greedy(oracle(model), PROMPTS[:3], 4)] * 2


@pytest.mark.parametrize("flash_attn", ["2"], indirect=True)
def test_flash_attn_2_refuses_small_blocks(model, flash_attn):
    settings = SETTINGS | {"attention_backend": "flash-attn", "dtype": HALF_NAME}
    with pytest.raises(NanoserveError, match="kvcache_block_size is 16; this flash-attn needs 256"):
        LLM(model, kvcache_block_size=16, **settings)


def test_a_back_end_that_is_missing_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(NanoserveError, match=r"flash-attn cannot be imported.*install the"):
        LLM(model, **SETTINGS | {"attention_backend": "flash-attn", "dtype": HALF_NAME})
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(NanoserveError, match="attention_backend triton needs a GPU"):
        LLM(model, device="cpu", attention_backend="triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(NanoserveError, match="sees no GPU"):
        LLM(model, device="cuda")


def test_penalties_grammars_and_logprobs_equal_the_reference(model):
    options = [
        {"repetition_penalty": 3, "presence_penalty": 1, "logit_bias": {5: 4}, "min_tokens": 2},
        {"regex": "[a-z]{2}é", "logprobs": 2},
        {"prompt_logprobs": 1},
    ]
    params = [SamplingParams(max_tokens=5, seed=1, **each) for each in options]
    results = []
    for settings in SETTINGS, {"cpu_kernels": "reference"}:
        with LLM(model, **settings) as llm:
            llm._engine._executor.max_in_flight = 2  # as on a GPU
            answers = llm.generate([PROMPTS[0], PROMPTS[2], PROMPTS[4]], params)
        scores = [x.logprob for each in answers for x in (*each.logprobs, *each.prompt_logprobs)]
        results.append(([each.token_ids for each in answers], scores))
    assert results[0] == (results[1][0], pytest.approx(results[1][1], abs=1e-3))


def test_a_profile_times_the_device(model):
    with LLM(model, profile=True, **SETTINGS) as llm:
        llm.generate(PROMPTS[0], greedy(3))
    summary = llm.profiler.summary()
    assert all(
        0 < summary.stage_seconds[name] < summary.busy_seconds for name in ("decode", "sample")
    )
    assert summary.peak_bytes > summary.weight_bytes


@needs_gpu
def test_nvml_reports_the_devices_usage():
    pytest.importorskip("pynvml")
    held = torch.ones(1 << 28, dtype=torch.uint8, device="cuda")
    (meter := UsageMeter(0, held.device, num_threads=1)).read()
    assert held.nbytes < meter.latest.memory_bytes < meter.latest.memory_limit_bytes
    assert meter.latest.HasField("utilization")
