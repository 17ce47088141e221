"""Penalties, biases, min_tokens, n and logprobs, against their definitions and transformers."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import NoBadWordsLogitsProcessor, RepetitionPenaltyLogitsProcessor

from nanoserve import LLM, SamplingParams
from nanoserve.common.api.request import ChoiceSoFar, Request
from tests.support.checkpoints import END, REAL_MODEL, VOCAB_SIZE, oracle, oracle_logits
from tests.support.local import ONE_TOKEN_A_STEP, answers_despite_failures, greedy

PROMPT = [5, 9, 5, 200, 17]
NESTED = 'root ::= item{12}\nitem ::= "(" item ")" | [a-c] item | "."'
OPTIONS = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": -1.0},
    {"repetition_penalty": 0.3},
    {"repetition_penalty": 3.0, "frequency_penalty": 0.4, "presence_penalty": -2},
    {"logit_bias": {3: 8.0, 7: -100, 9: 2.5}},
    {"min_tokens": 3, "logit_bias": {END: 9}},
    {"allowed_token_ids": range(10, 200, 2), "presence_penalty": 1},
]


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


@pytest.fixture(scope="module")
def model(tiny_model):
    return oracle(tiny_model)


def processed_logits(model, answer, options):
    """Applies the options by their definitions to transformers' logits for the next token."""
    logits = oracle_logits(model, PROMPT + answer)[-1].clone()
    penalty = RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
    logits = penalty(torch.tensor([PROMPT + answer]), logits[None])[0]
    presence = options.get("presence_penalty", 0)
    frequency = options.get("frequency_penalty", 0)
    for token, count in Counter(answer).items():
        logits[token] -= presence + count * frequency
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    if len(answer) < options.get("min_tokens", 0):
        logits[END] = -math.inf
    for token in set(range(VOCAB_SIZE)) - set(options.get("allowed_token_ids", range(VOCAB_SIZE))):
        logits[token] = -math.inf
    return logits


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_greedy_answers_follow_the_definition(llm, model, options):
    expected = []
    while len(expected) < 60 and END not in expected:
        expected.append(int(processed_logits(model, expected, options).argmax()))
    params = [SamplingParams(temperature=0, max_tokens=60, **each) for each in ({}, options)]
    plain, processed = llm.generate([PROMPT, PROMPT], params)
    assert processed.token_ids == expected != plain.token_ids


def misfit(sampled, probabilities):
    """Returns how many standard deviations the chi-square statistic lies above its mean."""
    counts = torch.tensor(sampled).bincount(minlength=VOCAB_SIZE)
    expected = probabilities * len(sampled)
    is_common = expected >= 5

    def pool_rare_tokens(values):
        return torch.cat([values[is_common], values[~is_common].sum()[None]])

    counts = pool_rare_tokens(counts)
    expected = pool_rare_tokens(expected)
    chi_square = ((counts - expected) ** 2 / expected.clamp(min=1e-9)).sum()
    degrees_of_freedom = len(counts) - 1
    return (chi_square - degrees_of_freedom) / math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_samples_follow_the_definition(llm, model, options):
    """Samples one token after a fixed output, which is given as if the stream were resumed."""
    so_far = [*range(20, 100), *range(60, 100)]
    sampled = []
    if "min_tokens" in options:
        options = options | {"min_tokens": len(so_far) + 1}
    without_first_option = dict(list(options.items())[1:])
    for seed in range(24):
        params = SamplingParams(seed=seed, n=128, max_tokens=len(so_far) + 1, **options)
        request = Request(PROMPT, params, resumed=[ChoiceSoFar(so_far)] * 128)
        llm._submit(llm._pipeline.prepare(request, 999), llm._unread)
        while not llm.is_finished():
            sampled += [piece.token_ids[0] for piece in llm.step()]
    assert misfit(sampled, processed_logits(model, so_far, options).softmax(0)) < 4
    assert misfit(sampled, processed_logits(model, so_far, without_first_option).softmax(0)) > 4


def test_min_tokens_holds_off_stop_strings_too(llm):
    [letter] = llm._pipeline.tokenizer.encode("x", add_special_tokens=False)
    [answer] = llm.generate("a", SamplingParams(logit_bias={letter: 100}, stop="x", min_tokens=4))
    assert (answer.text, answer.finish_reason, answer.stop_reason) == ("xxxx", "stop", "x")


def ids_of(llm, text):
    return llm._pipeline.tokenizer.encode(text, add_special_tokens=False)


def test_bad_words_ban_what_transformers_bans_but_not_across_the_prompts_end(llm, model):
    letters = ids_of(llm, "abc")
    words = ["aa", "bb", "cc", "abab", "cac", "bcabca"]
    ban = NoBadWordsLogitsProcessor([ids_of(llm, word) for word in words])
    expected = []
    for _ in range(60):
        logits = oracle_logits(model, PROMPT + expected)[-1:]
        logits = ban(torch.tensor([[0] * 6 + expected]), logits)[0]
        expected.append(letters[int(logits[letters].argmax())])
    [free, banned] = llm.generate(
        [PROMPT] * 2,
        [greedy(60, allowed_token_ids=letters, bad_words=each) for each in ([], words)],
    )
    assert banned.token_ids == expected != free.token_ids

    prefers_a = {letters[0]: 100, letters[1]: 50}
    assert llm.generate("a", greedy(4, logit_bias=prefers_a, bad_words=["aa"]))[0].text == "abab"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"allowed_token_ids": [END], "min_tokens": 1}, ""),
        ({"allowed_token_ids": [64], "bad_words": ["aaa"]}, "aa"),
        ({"allowed_token_ids": [64], "regex": "ab"}, "a"),
        ({"choice": ["yes"], "bad_words": ["yes"]}, "ye"),
    ],
    ids=str,
)
def test_options_that_leave_no_token_fail_their_request_as_its_own_fault(llm, options, text):
    params = [SamplingParams(max_tokens=9, **options), greedy(9, bad_words=["a"])]
    failed, neighbour = answers_despite_failures(llm.generate, [PROMPT] * 2, params)
    assert (failed.text, failed.error.reason.http_status) == (text, 400)
    assert "bad_words and allowed_token_ids leave no next token" in failed.error.message
    assert len(neighbour.token_ids) == 9


def test_choices_differ_share_the_prompt_and_begin_with_the_single_answer(llm):
    params = SamplingParams(seed=3, max_tokens=12, ignore_eos=True)
    [single], [several] = (llm.generate([8] * 40, replace(params, n=n)) for n in (1, 5))
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3, 4]
    assert len({tuple(choice.token_ids) for choice in several.choices}) == 5
    assert several.token_ids == single.token_ids
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (40, 60)


def assert_logprobs_equal(entries, logits, token_ids, num_top, tolerance):
    assert [entry.token_id for entry in entries] == list(token_ids)
    for entry, expected in zip(entries, logits.log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(float(expected[entry.token_id]), abs=tolerance)
        top_logprobs = [each.logprob for each in entry.top]
        assert top_logprobs == pytest.approx(expected.topk(num_top).values, abs=tolerance)
        of_the_same_tokens = [float(expected[each.token_id]) for each in entry.top]
        assert top_logprobs == pytest.approx(of_the_same_tokens, abs=tolerance)


def test_logprobs_agree_with_transformers_on_the_real_model():
    llm = LLM(REAL_MODEL, dtype="float32", max_num_batched_tokens=80)
    text = "Café 😀: the river rose through the night, and by morning all was water. " * 6
    params = SamplingParams(
        max_tokens=12, logprobs=5, prompt_logprobs=2, presence_penalty=2, seed=1
    )
    [answer] = llm.generate(text, params)
    prompt = [each.token_id for each in answer.prompt_logprobs]
    assert b"".join(each.token for each in answer.prompt_logprobs).decode() == text
    logits = oracle_logits(oracle(REAL_MODEL), prompt + answer.token_ids)
    assert answer.prompt_logprobs[0].logprob is None
    assert_logprobs_equal(
        answer.prompt_logprobs[1:], logits[: len(prompt) - 1], prompt[1:], 2, 1e-3
    )
    assert_logprobs_equal(answer.logprobs, logits[len(prompt) - 1 : -1], answer.token_ids, 5, 1e-3)


def test_max_tokens_0_gives_only_prompt_logprobs(llm):
    for prompt in [7], PROMPT:
        [answer] = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0, n=2))
        assert [(c.token_ids, c.finish_reason) for c in answer.choices] == [([], "length")] * 2
        assert (len(answer.prompt_logprobs), answer.usage.completion_tokens) == (len(prompt), 0)


def mixed_requests():
    """Returns prompts and parameters that put every feature into one batch."""
    with_logprobs = {"logprobs": 3, "prompt_logprobs": 1}
    options = [*OPTIONS[:5], {}, with_logprobs, {"logprobs": 0, "n": 2}, {"prompt_logprobs": 4}]
    options.append({"allowed_token_ids": [64, 65, 66], "bad_words": ["aa", "bcb", "cab"]})
    params = [replace(greedy(40, seed=1, **each), temperature=0.8) for each in options]
    params.append(SamplingParams(seed=1, max_tokens=40, grammar=NESTED, bad_words=["(("]))
    params.append(
        SamplingParams(seed=1, regex="[a-zé]{30}[0-9]", repetition_penalty=2, **with_logprobs)
    )
    return [[*[4] * 20, *range(index, 3 * index)] for index in range(len(params))], params


def logprobs_of(answer):
    return [each.logprob for each in (*answer.prompt_logprobs, *answer.logprobs)]


def contents(answer):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in answer.choices]


def test_nothing_changes_with_the_batch_the_cache_chunks_or_preemption(llm, tiny_model):
    prompts, params = mixed_requests()
    alone = [contents(llm.generate(*pair)[0]) for pair in zip(prompts, params, strict=True)]
    assert [contents(each) for each in llm.generate(prompts, params)] == alone
    tight = LLM(tiny_model, num_kvcache_blocks=9, max_num_batched_tokens=7, **ONE_TOKEN_A_STEP)
    assert [contents(each) for each in tight.generate(prompts, params)] == alone
    assert tight._engine.scheduler.num_preemptions > 3


@pytest.mark.slow
def test_two_ranks_with_two_steps_in_flight_give_the_same(llm, tiny_model):
    prompts, params = mixed_requests()
    with LLM(tiny_model, tensor_parallel_size=2, num_kvcache_blocks=12) as ranks:
        pairs = zip(ranks.generate(prompts, params), llm.generate(prompts, params), strict=True)
    for ours, expected in pairs:
        assert ours.token_ids == expected.token_ids
        assert logprobs_of(ours) == pytest.approx(logprobs_of(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"frequency_penalty": 0.05}, [5, 5, 5, 6]),
        ({"presence_penalty": 0.2}, [5, 6, 5, 5]),
        ({"presence_penalty": 0.3}, [5, 6, 7, 5]),
    ],
    ids=str,
)
def test_penalties_are_not_rounded_to_a_gpus_bfloat16_logits(tiny_model, penalty, expected):
    """Near 20, neighbouring bfloat16 numbers are 0.125 apart."""
    logits = torch.zeros(1, 259, dtype=torch.bfloat16)
    logits[0, 5:8] = torch.tensor([20, 19.875, 19.75])
    with LLM(tiny_model, cpu_kernels="reference") as llm:
        llm._engine._executor._runner._output_stage._lm_head = lambda *_: logits.clone()
        assert llm.generate([1], greedy(4, **penalty))[0].token_ids == expected
