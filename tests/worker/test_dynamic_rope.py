"""Dynamic RoPE: unscaled within the original context, and one fixed scaling beyond it."""

import random

import pytest
from torch.testing import assert_close

from nanoserve import LLM
from tests.support.checkpoints import (
    copy_checkpoint,
    edit_json,
    oracle,
    oracle_greedy,
    oracle_logits,
)
from tests.support.local import all_logits, greedy

TOKENS = random.Random(0).choices(range(256), k=128)
ORIGINAL_LENGTH = 32
FULL_LENGTH = 128


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Its config is in the form that transformers 4 wrote."""
    folder = copy_checkpoint(tiny_model, tmp_path_factory.mktemp("dynamic"))
    edit_json(
        folder / "config.json",
        remove=["rope_parameters"],
        rope_theta=100.0,
        rope_scaling={"type": "dynamic", "factor": 4.0},
        max_position_embeddings=ORIGINAL_LENGTH,
    )
    return folder


def test_within_the_original_context_it_equals_transformers(model):
    [answer] = LLM(model).generate(TOKENS[:10], greedy(ORIGINAL_LENGTH - 10))
    assert answer.token_ids == oracle_greedy(oracle(model), [TOKENS[:10]], ORIGINAL_LENGTH - 10)[0]


@pytest.mark.parametrize("max_seq_len", [None, 50])
def test_an_answer_that_outgrows_it_goes_on_with_the_angles_of_the_full_context(model, max_seq_len):
    llm = LLM(model, max_seq_len=max_seq_len)
    assert llm.model_info().max_seq_len == (max_seq_len or FULL_LENGTH)
    tokens = TOKENS[:28] + llm.generate(TOKENS[:28], greedy(20))[0].token_ids
    # Attention is causal, so padding changes only the angles that transformers chooses.
    short = oracle_logits(oracle(model), tokens[:ORIGINAL_LENGTH])
    long = oracle_logits(oracle(model), (tokens + TOKENS)[:FULL_LENGTH])
    expected = short[27:].argmax(1).tolist() + long[ORIGINAL_LENGTH:47].argmax(1).tolist()
    assert tokens[28:] == expected


def test_neither_chunks_nor_the_cache_change_an_answer(model):
    prompts = [TOKENS[:length] for length in (20, 32, 33, 70, 31, 64)]
    params = greedy(20, logprobs=1)
    alone = [LLM(model).generate(prompt, params)[0].logprobs for prompt in prompts]
    llm = LLM(model, max_num_batched_tokens=9)
    for _ in range(2):
        answers = llm.generate(prompts, params)
        assert [answer.logprobs for answer in answers] == alone
    assert answers[3].usage.cached_tokens == 64


def test_a_factor_of_one_scales_nothing(model, tmp_path):
    folder = copy_checkpoint(model, tmp_path)
    edit_json(folder / "config.json", rope_scaling={"type": "dynamic", "factor": 1.0})
    tokens = TOKENS[:ORIGINAL_LENGTH]
    expected = oracle_logits(oracle(folder), tokens)
    assert_close(all_logits(folder, tokens), expected, rtol=0, atol=1e-3)
