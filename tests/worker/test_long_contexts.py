"""Long prompts: max_token_gap_ms protects other streams, and the logits stay right."""

import math
import random
from itertools import pairwise
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from nanoserve import LLM
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.scheduler import Scheduler
from tests.support.checkpoints import REAL_MODEL, oracle, save_checkpoint
from tests.support.local import greedy


def run_beside_a_prompt(max_gap_ms, num_streams=2, token_ms=1.0, **reported):
    """Runs streams beside a prompt of 32,000 tokens, in simulated time.

    Attention costs twice what the scheduler is told. Returns the streams' longest gap, and how
    long the prompt took, both in milliseconds.
    """
    limits = Capabilities(
        pipeline_parallel_size=1,
        block_size=256,
        num_blocks=2000,
        cache_groups=[FULL_ATTENTION],
        max_seq_len=40_000,
        max_num_seqs=256,
        max_num_batched_tokens=512,
        keys_per_token_of_work=4000,
        **reported,
    )
    scheduler = Scheduler(limits, max_gap_ms=max_gap_ms)
    now = 0.0
    for number in range(num_streams):
        stream = Submission(id=number, token_ids=[1], num_prompt_tokens=1, max_length=40_000)
        scheduler.add("stream", stream, now)
    long = Submission(token_ids=[2] * 32_000, num_prompt_tokens=32_000, max_length=32_001)
    scheduler.add("prompt", long, now)

    rng = random.Random(0)
    token_times = []
    while ("prompt", 0) in scheduler.sequences:
        step = scheduler.plan(now)
        work = sum((chunk.end - chunk.start) * (1 + chunk.start / 2000) for chunk in step.chunks)
        now += (20 + work * token_ms) * rng.uniform(0.9, 1.1) / 1000
        result = StepResult(token_ids=[3] * sum(step.plan.should_sample))
        updates = scheduler.commit(step, result, now)
        if any(owner == "stream" for owner, _ in updates):
            token_times.append(now)
    gaps = [later - earlier for earlier, later in pairwise(token_times)]
    return 1000 * max(gaps, default=0), 1000 * now


@pytest.mark.parametrize(
    "reported",
    [{}, {"step_timings": {"read_seconds": 0.02, "token_seconds": 0.0005}}],
    ids=["unmeasured", "measured-too-fast"],
)
def test_streams_keep_within_the_gap_and_the_prompt_pays_little_for_it(reported):
    free_gap, free_time = run_beside_a_prompt(math.inf)
    gap, time = run_beside_a_prompt(200, **reported)
    assert gap < 200 < 5000 < free_gap
    assert time < 1.5 * free_time


def test_a_prompt_that_is_alone_is_not_held_back():
    _, paced_time = run_beside_a_prompt(200, num_streams=0)
    _, free_time = run_beside_a_prompt(math.inf, num_streams=0)
    assert paced_time < 1.05 * free_time


def test_a_gap_that_cannot_be_kept_still_lets_the_prompt_through():
    assert run_beside_a_prompt(1, num_streams=1)[0] < 100


def test_max_token_gap_ms_changes_no_token(tiny_model):
    prompts = [[1], [2] * 700, [3] * 5, [4] * 300]
    free, paced = (LLM(tiny_model, max_token_gap_ms=gap) for gap in (None, 1))
    answers = [[a.token_ids for a in llm.generate(prompts, greedy(40))] for llm in (free, paced)]
    assert answers[0] == answers[1]


def assert_last_logprobs_match(model, prompt, tolerance):
    with LLM(model, dtype="float32") as llm:
        [answer] = llm.generate(prompt, greedy(8, logprobs=5))
    with torch.inference_mode():
        tokens = torch.tensor([prompt + answer.token_ids[:-1]])
        theirs = oracle(model)(tokens, logits_to_keep=8).logits[0].log_softmax(1)
    assert answer.token_ids == theirs.argmax(1).tolist()
    for ours, row in zip(answer.logprobs, theirs, strict=True):
        expected = [row[each.token_id].item() for each in ours.top]
        assert [each.logprob for each in ours.top] == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
def test_32000_tokens_match_transformers(tmp_path):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = save_checkpoint(tmp_path, max_position_embeddings=32_768, **shape)
    assert_last_logprobs_match(model, random.Random(0).choices(range(256), k=32_000), 1e-3)


@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_8000_tokens_of_real_text_match_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    prompt = tokenizer(topics["compound"], truncation=True, max_length=8000).input_ids
    assert len(prompt) == 8000
    assert_last_logprobs_match(REAL_MODEL, prompt, 2e-3)
