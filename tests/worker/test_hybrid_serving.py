"""The families with windows or states as they are served: cached, preempted, drafted, recovered."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from nanoserve import LLM, NanoserveError, SamplingParams
from tests.support.checkpoints import assert_answers_match, oracle
from tests.support.forked import Crash, forked_cluster
from tests.support.hybrid_families import HYBRIDS, RECURRENT, save_hybrid
from tests.support.local import ONE_TOKEN_A_STEP, greedy, make_drafts_free
from tests.worker.test_families import TOKENS

PROMPTS = [TOKENS[:150], TOKENS[200:203], TOKENS[210:250], TOKENS[:100] + TOKENS[7:20]]
PARAMS = greedy(40, logprobs=1)
ONE_OF_EACH = ["gpt-oss", "gemma4-shared", "qwen3.5"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {name: save_hybrid(tmp_path_factory.mktemp("hybrid"), name) for name in HYBRIDS}


def count_zeroed_blocks(llm):
    """Returns a list that collects the blocks that pass to an attention group from another.

    They are filled with NaN first, as the other group's bytes might read.
    """
    cache = llm._engine._executor._runner._loaded.kv_cache
    zero_blocks = cache.zero_blocks
    zeroed = []

    def poison_and_zero(block_ids):
        zeroed.extend(block_ids)
        cache._pool[list(block_ids)] = 255
        zero_blocks(block_ids)

    cache.zero_blocks = poison_and_zero
    return zeroed


def content(answers):
    return [(answer.token_ids, answer.logprobs) for answer in answers]


@pytest.mark.parametrize("name", HYBRIDS)
def test_in_chunks_from_the_prefix_cache_and_in_a_small_pool(checkpoints, name):
    model = checkpoints[name]
    with LLM(model, max_num_batched_tokens=23) as llm:
        alone = [llm.generate(prompt, PARAMS)[0] for prompt in PROMPTS]
        cached = llm.generate(PROMPTS, PARAMS)
    assert_answers_match(oracle(model), PROMPTS, alone)
    assert cached[0].usage.cached_tokens == (128 if name in RECURRENT else 144)
    assert content(cached) == content(alone)

    num_blocks = 24 if name in RECURRENT else 12
    sizes = {"max_num_batched_tokens": 37, "num_kvcache_blocks": num_blocks}
    with LLM(model, **sizes, **ONE_TOKEN_A_STEP) as llm:
        zeroed = count_zeroed_blocks(llm)
        crowded = llm.generate(PROMPTS * 2, PARAMS)
        assert llm._engine.scheduler.num_preemptions > 0
    assert len(zeroed) > 10
    assert content(crowded) == content(alone * 2)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_blocks_pass_between_groups_in_bfloat16_and_int8(tmp_path, name, kv_cache_dtype):
    """One group's float32 states or scales are not finite numbers to another."""
    model = save_hybrid(tmp_path, name, dtype=torch.bfloat16)
    with LLM(model, kv_cache_dtype=kv_cache_dtype) as llm:
        roomy = llm.generate(PROMPTS, PARAMS)
    with LLM(model, kv_cache_dtype=kv_cache_dtype, num_kvcache_blocks=14) as llm:
        assert content(llm.generate(PROMPTS * 2, PARAMS)) == content(roomy * 2)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_chat_and_a_system_prompt_go_on_from_the_cache(checkpoints, name):
    system = TOKENS[:100]
    opening = [5, 6, 7]  # the template's start of the reasoning, which the next turn drops
    with LLM(checkpoints[name]) as llm:
        [first] = llm.generate(system + opening, PARAMS)
        prompts = [
            system + opening + first.token_ids + TOKENS[:9],
            system + first.token_ids[20:] + TOKENS[:9],
            system[:70] + TOKENS[150:190],
            system[:70] + TOKENS[200:240],
        ]
        answers = [llm.generate(prompt, PARAMS)[0] for prompt in prompts]
    # A state is saved where two prompts part only once they have been seen to.
    expected = [128, 80, 0, 64] if name in RECURRENT else [128, 96, 64, 64]
    assert [answer.usage.cached_tokens for answer in answers] == expected
    assert_answers_match(oracle(checkpoints[name]), prompts, answers)


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("qwen3.5", "ngram"),
        ("qwen3.5", "qwen3.5"),
        ("qwen3.5-moe", "qwen3-next"),
        ("qwen3-next", "gpt-oss"),
        ("gpt-oss", "ngram"),
        ("gemma4-shared", "gemma4-moe"),
    ],
)
def test_speculation_changes_no_token(checkpoints, name, draft):
    sampled = SamplingParams(max_tokens=60, temperature=1, seed=1, logprobs=1, ignore_eos=True)
    # With so few tokens to choose from, lookup finds drafts. With a flat choice, models agree.
    repeating = replace(sampled, logit_bias=dict.fromkeys((97, 98), 30))
    params = [repeating, repeating, replace(sampled, temperature=8), sampled]
    with LLM(checkpoints[name]) as llm:
        expected = content(llm.generate(PROMPTS, params))
    source = checkpoints.get(draft, draft)
    with LLM(checkpoints[name], speculative_model=source, num_kvcache_blocks=120) as llm:
        drafted = make_drafts_free(llm)
        assert content(llm.generate(PROMPTS, params)) == expected
        # The next turn starts from what was cached while there were drafts.
        next_turn = PROMPTS[0] + expected[0][0]
        [answer] = llm.generate(next_turn, PARAMS)
    num_accepted = sum(chunk.num_accepted for chunk in drafted)
    assert 10 < num_accepted < sum(len(chunk.drafts) for chunk in drafted)
    assert answer.usage.cached_tokens == 208
    assert_answers_match(oracle(checkpoints[name]), [next_turn], [answer])


def test_a_recurrent_model_that_drafts_for_itself_is_always_right(checkpoints):
    """This shows that the draft model's own state is right after any number of accepted drafts."""
    model = checkpoints["qwen3.5"]
    with LLM(model, speculative_model=model, max_num_batched_tokens=20) as llm:
        drafted = make_drafts_free(llm)
        llm.generate(PROMPTS[1:3], SamplingParams(max_tokens=60, temperature=1, ignore_eos=True))
    assert sum(c.num_accepted for c in drafted) == sum(len(c.drafts) for c in drafted) > 80


def test_a_recurrent_model_cannot_draft_for_a_transformer(checkpoints):
    with pytest.raises(NanoserveError, match="recurrent layers can draft only for another such"):
        LLM(checkpoints["gpt-oss"], speculative_model=checkpoints["qwen3.5"])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_cache_setting_counts_blocks_of_tokens(checkpoints, name):
    with LLM(checkpoints[name], num_kvcache_blocks=5) as llm:
        info = llm.model_info()
        [answer] = llm.generate(TOKENS[:50], greedy(30))
    assert (info.num_kvcache_blocks, info.max_seq_len, len(answer.token_ids)) == (5, 80, 30)


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS)
def test_on_ranks_and_stages_in_a_small_pool_through_a_crash(checkpoints, name, tmp_path):
    # The families take turns, so that each worker is the lost one in some test.
    crash = Crash(tmp_path, rank=list(HYBRIDS).index(name) % 4, step=40)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "num_kvcache_blocks": 20}
    sizes["max_num_batched_tokens"] = 128
    with (
        forked_cluster(checkpoints[name], crash, **sizes, **ONE_TOKEN_A_STEP) as client,
        ThreadPoolExecutor() as pool,
    ):
        answers = list(pool.map(client.generate, PROMPTS, [PARAMS] * len(PROMPTS)))
    assert crash.has_happened
    assert_answers_match(oracle(checkpoints[name]), PROMPTS, answers)


class InterpretedCrash(Crash):
    """Also speeds up Triton's interpreter in the workers, and skips their warm-up."""

    def install(self):
        from nanoserve.kernels.gpu.backend import TritonKernels
        from tests.gpu import fast_interpreter

        fast_interpreter.install()
        TritonKernels.needs_warmup = False
        super().install()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-unified", "qwen3.5"])
def test_on_interpreted_triton_ranks_and_stages_through_a_crash(name, tmp_path):
    options = {"num_attention_heads": 2, "num_key_value_heads": 1}
    if name in RECURRENT:
        options |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    else:
        options |= {"sliding_window": 5}
    model = save_hybrid(tmp_path / "model", name, **options)
    crash = InterpretedCrash(tmp_path, rank=1, step=2)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_num_seqs": 1}
    with forked_cluster(model, crash, attention_backend="triton", **sizes) as client:
        answer = client.generate(TOKENS[:19], greedy(3, logprobs=1))
    assert crash.has_happened
    assert_answers_match(oracle(model), [TOKENS[:19]], [answer])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_recurrent_draft_model_on_two_ranks(checkpoints, ranks):
    model = checkpoints["qwen3.5"]
    with LLM(model, speculative_model=model, **{ranks: 2}) as llm:
        drafted = make_drafts_free(llm)
        answers = llm.generate(PROMPTS, PARAMS)
    assert sum(chunk.num_accepted for chunk in drafted) > 20
    assert_answers_match(oracle(model), PROMPTS, answers)
