"""Qwen3.5, Qwen3-Next, Gemma 4 and gpt-oss on the Triton kernels, against transformers.

The interpreter's time grows with every head and layer, so the checkpoints have few of them.
"""

import random

import pytest
import torch

from nanoserve import LLM
from nanoserve.protos.worker_pb2 import StepTimings
from nanoserve.worker import warmup
from tests.gpu.target import FULL_SIZE, HALF, ON_GPU, SETTINGS, WORKER_SETTINGS, needs_real_kernels
from tests.support.checkpoints import assert_answers_match, assert_greedy, oracle, oracle_logits
from tests.support.hybrid_families import FULL, HYBRIDS, LINEAR, RECURRENT, save_hybrid
from tests.support.local import all_logits, greedy, make_drafts_free

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("short_warm_up", "graphs"),
]

WINDOW = 5
PROMPT = random.Random(0).choices(range(1, 256), k=36)
LIMITS = SETTINGS | {"max_num_seqs": 3, "max_num_batched_tokens": 24}
ONE_OF_EACH = ["qwen3.5", "gemma4-unified", "gpt-oss"]
HALF_NAME = str(HALF).removeprefix("torch.")


def save_small(folder, name, **overrides):
    options = {"num_attention_heads": 2, "num_key_value_heads": 1}
    if name in RECURRENT:
        options |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        options |= {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
    else:
        options |= {"sliding_window": WINDOW}
    return save_hybrid(folder, name, **options | overrides)


@pytest.mark.parametrize("name", HYBRIDS)
def test_chunks_decodes_and_a_cached_prefix_equal_transformers(tmp_path, name):
    """The long prompt takes two steps, between which its windows give up a block."""
    model = save_small(tmp_path, name)
    prompts = [PROMPT, PROMPT[-2:], [*PROMPT[:32], 7]]
    params = greedy(40 if FULL_SIZE else 2, logprobs=0)
    with LLM(model, **LIMITS) as llm:
        answers = llm.generate(prompts[:2], params) + llm.generate(prompts[2], params)
        assert llm._engine._executor._runner._forward._replays
    assert answers[2].usage.cached_tokens >= 16
    assert_answers_match(oracle(model), prompts, answers)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_preemption_in_a_pool_whose_blocks_pass_between_groups(tmp_path, name):
    """Both prompts fit, but their answers do not."""
    model = save_small(tmp_path, name)
    prompts = [PROMPT[:15], PROMPT[15:30]]
    limits = LIMITS | {"max_num_batched_tokens": 32, "max_seq_len": 32}
    with LLM(model, **limits) as llm:
        scheduler = llm._engine.scheduler
        pool = scheduler.blocks.pool
        needed = 2 * sum(group.blocks_per_entry for group in scheduler.limits.cache_groups)
        while pool.num_free_blocks > needed + 1:
            pool.take(0, 1, "")
        answers = llm.generate(prompts, greedy(3, logprobs=0))
    assert scheduler.num_preemptions > 0
    assert_answers_match(oracle(model), prompts, answers)


@needs_real_kernels  # A rehearsal does not reach into worker processes.
def test_two_ranks_share_a_delta_net(tmp_path):
    pytest.importorskip("zmq")
    model = save_small(tmp_path, "qwen3.5", linear_num_key_heads=2)
    with LLM(model, tensor_parallel_size=2, **WORKER_SETTINGS) as llm:
        answers = llm.generate(PROMPT[:10], greedy(2, logprobs=0))
    assert_answers_match(oracle(model), [PROMPT[:10]], answers)


def test_drafts_on_a_recurrent_model_change_no_token(tmp_path, monkeypatch):
    if not ON_GPU:  # Timing would take the interpreter minutes, and the times are replaced below.
        monkeypatch.setattr(warmup, "measure_step_timings", lambda *_: StepTimings())
    model = save_small(tmp_path, "qwen3.5")
    # With a bias, the first answer accepts its drafts. The second has drafts that it rejects.
    prompts = [[7, 7], [1, 2, 3, 1, 2]]
    count = 40 if FULL_SIZE else 5
    params = [greedy(count, logit_bias={7: 100}, logprobs=0), greedy(count, logprobs=0)]
    with LLM(model, speculative_model="ngram", **LIMITS) as llm:
        drafted = make_drafts_free(llm)
        answers = llm.generate(prompts, params)
    assert any(chunk.num_accepted for chunk in drafted)
    theirs = oracle(model)
    expected = oracle_logits(theirs, [7] * (count + 1))[1:].log_softmax(1)[:, 7]
    assert [each.logprob for each in answers[0].logprobs] == pytest.approx(expected, abs=1e-3)
    assert_answers_match(theirs, prompts[1:], answers[1:])


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-shared"])
def test_16_bit_logits_are_about_as_accurate_as_in_transformers(tmp_path, name):
    model = save_small(tmp_path, name)
    prompt = PROMPT if FULL_SIZE else PROMPT[:18]
    truth = oracle_logits(oracle(model), prompt)
    theirs = oracle_logits(oracle(model, HALF), prompt) - truth
    settings = SETTINGS | {"max_num_batched_tokens": len(prompt), "enforce_eager": True}
    ours = all_logits(model, prompt, dtype=HALF_NAME, **settings)
    assert (ours - truth).norm() <= 1.25 * theirs.norm()


def test_flash_attn_shares_a_model_with_triton(tmp_path, flash_attn):
    """flash-attn takes the sliding layers, and leaves the full one's heads of 512 to Triton."""
    model = save_small(tmp_path, "gemma4-unified", head_dim=16, global_head_dim=512)
    settings = LIMITS | {"attention_backend": "flash-attn", "dtype": HALF_NAME}
    # The doubles read tensors on the host, which a CUDA graph cannot hold.
    with LLM(model, enforce_eager=flash_attn != "installed", **settings) as llm:
        [answer] = llm.generate(PROMPT[:8], greedy(3))
    assert_greedy(oracle(model), PROMPT[:8], answer.token_ids, 100 * torch.finfo(HALF).eps)
