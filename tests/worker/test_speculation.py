"""Speculation changes no token, and stops where it does not pay."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from nanoserve import LLM, Client, NanoserveError, SamplingParams
from nanoserve.common.api.request import Request
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.scheduler_svc.speculation.acceptance import GRAMMAR_FORCED
from nanoserve.scheduler_svc.speculation.ngram import NgramProposer
from nanoserve.worker.sampling import grammar_masker, grammar_state
from nanoserve.worker.sampling.bitmasks import bitmask_of
from nanoserve.worker.sampling.grammar_drafts import draft_next_token
from nanoserve.worker.step_inputs import StepInputs
from tests.support.adapters import save_adapter
from tests.support.checkpoints import copy_checkpoint, edit_weights
from tests.support.harness import Harness
from tests.support.local import greedy, make_drafts_free
from tests.support.servers import metrics_of, serve

pytestmark = pytest.mark.skipif(not usable_instruction_sets(), reason="the kernels are not built")

ABC_BIAS = dict.fromkeys(range(64, 67), 7)  # it makes answers repeat themselves
PLAIN = SamplingParams(max_tokens=60, seed=1, temperature=1, ignore_eos=True)
SCHEMA = {"type": "array", "items": {"enum": ["ab", "abc", 1]}, "minItems": 9}
CASES = [
    greedy(60),
    PLAIN,
    replace(PLAIN, top_k=2, logprobs=2, prompt_logprobs=1),
    replace(PLAIN, logit_bias=ABC_BIAS, n=2),
    replace(PLAIN, logit_bias=ABC_BIAS, frequency_penalty=0.1, presence_penalty=0.5),
    replace(PLAIN, logit_bias=ABC_BIAS, repetition_penalty=1.3, temperature=0),
    replace(PLAIN, logit_bias=ABC_BIAS, stop_token_ids=[65], min_tokens=20),
    replace(PLAIN, logit_bias=ABC_BIAS, stop=["aba", "ccb"], min_tokens=10),
    replace(PLAIN, regex="(abc|abd){9}x", ignore_eos=False),
    replace(PLAIN, json_schema=SCHEMA, frequency_penalty=0.2, logprobs=0, ignore_eos=False),
    replace(PLAIN, max_tokens=2),
    # A draft model ignores logits processing, so it is only right under rules as loose as these.
    replace(PLAIN, regex=r"[\x00-\x7f]{50}", ignore_eos=False),
    replace(PLAIN, stop_token_ids=[65], min_tokens=50),
    replace(PLAIN, allowed_token_ids=range(64, 67), bad_words=["aa", "cbc", "abca"]),
    replace(PLAIN, allowed_token_ids=range(128), bad_words=["ab"], truncate_prompt_tokens=7),
]
PROMPTS = ["abcabdabc" * (1 + i % 4) for i in range(len(CASES))]
COSTS = {"max_drafts": 128, "keys_per_token_of_work": 10_000}
COSTS |= {"step_timings": {"read_seconds": 1, "token_seconds": 0.15}}


@pytest.fixture(scope="module")
def draft_model(tiny_model, tmp_path_factory):
    """A copy of the target model with a few weights zeroed, so that it is often right."""
    folder = copy_checkpoint(tiny_model, tmp_path_factory.mktemp("draft"))
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][:9].zero_())
    return str(folder)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return content(LLM(tiny_model, speculative_model="none").generate(PROMPTS, CASES))


def content(answers):
    names = "token_ids", "text", "logprobs", "prompt_logprobs", "finish_reason", "stop_reason"
    return [[getattr(choice, name) for name in names] for a in answers for choice in a.choices]


def ids_that_use(llm, field):
    """The ids of those cases' LogitsProcessing messages that set this field."""
    messages = [llm._pipeline.prepare(Request("a", each), 1024).logits_processing for each in CASES]
    return {
        message.id
        for message in filter(None, messages)
        if any(descriptor.name == field for descriptor, _ in message.ListFields())
    }


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_kvcache_blocks": 14, "max_num_batched_tokens": 24, "enforce_eager": True},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["plain", "preempted", "pipeline"],
)
def test_every_kind_of_answer_is_unchanged(tiny_model, draft_model, expected, drafter, settings):
    source = draft_model if drafter == "model" else drafter
    with LLM(tiny_model, speculative_model=source, **settings) as llm:
        drafted = make_drafts_free(llm)
        assert content(llm.generate(PROMPTS, CASES)) == expected
        assert bool(llm._engine.scheduler.num_preemptions) == ("enforce_eager" in settings)
        assert llm._engine.scheduler.blocks.num_used_blocks == 0
        fields = "grammar", "frequency_penalty", "min_tokens", "bans"
        ids_by_field = {field: ids_that_use(llm, field) for field in fields}
    # Drafts must have been both accepted and rejected under each kind of logits processing.
    for field, ids in ids_by_field.items():
        chunks = [chunk for chunk in drafted if chunk.sequence.options.logits_processing_id in ids]
        num_accepted = sum(chunk.num_accepted for chunk in chunks)
        assert 0 < num_accepted < sum(len(chunk.drafts) for chunk in chunks), field


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "ngram"),
        ({"speculative_model": "none"}, ""),
        ({"cpu_kernels": "reference"}, ""),
        ({"model_impl": "transformers"}, ""),
        ({"cpu_kernels": "reference", "speculative_model": "ngram"}, "ngram"),
    ],
)
def test_drafts_are_on_by_default_only_where_they_change_no_token(tiny_model, settings, method):
    with LLM(tiny_model, **settings) as llm:
        limits = llm._engine.scheduler.limits
        assert (limits.speculation, limits.max_drafts > 0) == (method, bool(method))


def test_steps_are_timed_on_varied_tokens(tiny_model):
    """Equal tokens would all go to the same experts."""
    load = StepInputs.load
    with patch.object(StepInputs, "load", autospec=True, side_effect=load) as spy:
        LLM(tiny_model).close()
    largest = max((call.args[1].token_ids for call in spy.mock_calls), key=len)
    assert len(set(largest)) > len(largest) / 2


@pytest.mark.parametrize("max_in_flight", [1, 2])
def test_text_that_a_grammar_forces_takes_few_steps(tiny_model, max_in_flight, monkeypatch):
    # A busy machine must not cut the drafts short.
    monkeypatch.setattr(grammar_state, "_MAX_DRAFTING_SECONDS", 60)
    monkeypatch.setattr(grammar_masker, "_MIN_WAIT_SECONDS", 60)
    keys = "quick", "brown", "foxes", "jumped", "over", "lazy", "dogs"
    schema = {"properties": {key: {"enum": [0, 1]} for key in keys}, "required": list(keys)}
    schema |= {"type": "object", "additionalProperties": False}
    params = SamplingParams(json_schema=schema, max_tokens=200, seed=3, logprobs=0)
    with LLM(tiny_model, speculative_model="none") as llm:
        expected = content(llm.generate("a", params))
    with LLM(tiny_model) as llm:
        executor = llm._engine._executor
        executor.max_in_flight = max_in_flight
        drafted = make_drafts_free(llm)
        with patch.object(executor, "submit", wraps=executor.submit) as submit:
            [answer] = llm.generate("a", params)
    assert content([answer]) == expected
    # The model chooses only each value and the two spaces that may go with it.
    assert submit.call_count <= 4 * len(keys) < len(answer.token_ids) / 2
    for chunk in drafted:
        kinds = chunk.draft_kinds[: len(chunk.drafts)]
        assert kinds[chunk.num_accepted : chunk.num_accepted + 1] != (GRAMMAR_FORCED,)


def test_a_grammar_drafts_the_layout_that_the_answer_has_used():
    def draft(allowed, answer):
        bitmask = np.zeros(128, np.uint8)
        bits = bitmask_of(allowed)
        bitmask[: len(bits)] = bits
        texts = {1: b"n", 2: b"name", 3: b"na"}
        return draft_next_token(bitmask, lambda each: texts.get(each, chr(each).encode()), answer)

    assert draft([7], []) == (7, True)
    assert draft([1, 2, 3], [5]) == (2, True)  # All three start the same text.
    assert draft([1, 2, 3], [3, 5]) == (3, True)
    assert draft([7, 8], []) is None
    assert draft([7, 8], [1, 7, 2, 8, 1]) == (7, False)  # It followed the same token before.
    assert draft([7, 8], [1, 7, 2, 8, 3]) == (8, False)  # It was the latest choice.
    assert draft([7, 8], [1, 7, 1, 8, 1]) is None  # The model has chosen both.
    assert draft(range(10, 20), [1, 17, 3]) is None  # These could be digits.
    assert draft(range(1000), [1, 7, 1]) is None  # This is free text.


def test_a_model_that_drafts_for_itself_is_always_right(tiny_model):
    """This shows that its KV and random numbers match the target's, at any temperature."""
    llm = LLM(tiny_model, speculative_model=tiny_model, max_num_batched_tokens=20)
    drafted = make_drafts_free(llm)
    llm.generate(["a" * 70, "b"], PLAIN)
    assert sum(c.num_accepted for c in drafted) == sum(len(c.drafts) for c in drafted) > 80


@pytest.mark.slow
def test_with_two_ranks_int8_and_an_adapter(tiny_model, draft_model, tmp_path):
    save_adapter(tmp_path / "a", tiny_model)
    settings = {"tensor_parallel_size": 2, "quantization": "int8", "lora_dir": tmp_path}
    with LLM(tiny_model, **settings) as llm:
        theirs = content(llm.generate(PROMPTS, CASES, model="a"))
    with LLM(tiny_model, speculative_model=draft_model, **settings) as llm:
        drafted = make_drafts_free(llm)
        assert content(llm.generate(PROMPTS, CASES, model="a")) == theirs
    assert any(chunk.num_accepted for chunk in drafted)


def test_through_a_server(tiny_model, expected):
    with (
        serve(tiny_model, "--speculative-model", "ngram") as server,
        Client(server.address) as client,
    ):
        assert content(map(client.generate, PROMPTS, CASES)) == expected
        counts = metrics_of(server)
    assert (
        0 < counts["nanoserve_accepted_draft_tokens_total"] < counts["nanoserve_draft_tokens_total"]
    )


def drafts_by_step(harness):
    """Runs to the end, and returns the number of draft tokens in each step."""
    harness.finish()
    return [sum(plan.draft_counts) for plan in harness.worker.plans]


def test_drafts_grow_with_acceptance_and_vanish_under_load():
    harness = Harness(num_blocks=400, slots=32, budget=512, **COSTS)
    harness.add([0] * 30, max_tokens=200, vocab_size=1)
    drafts = drafts_by_step(harness)
    assert drafts[1] < max(drafts) >= 12
    for _ in range(32):
        harness.add([0] * 3, max_tokens=20, vocab_size=1)
    assert not any(drafts_by_step(harness)[len(drafts) :])


def test_a_draft_model_that_is_wrong_or_slow_is_not_used():
    for cost, is_used in (0.1, True), (0.9, False):
        harness = Harness(num_blocks=400, draft_timings={"read_seconds": cost}, **COSTS)
        harness.add([1] * 30, max_tokens=200)
        assert (sum(drafts_by_step(harness)) > 100) == is_used
        assert any(plan.draft_pass.slots for plan in harness.worker.plans) == is_used

    harness = Harness(num_blocks=400, draft_timings={"read_seconds": 0.4}, **COSTS)
    collect = harness.worker.collect

    def all_wrong():
        result = collect()
        result.draft_token_ids[:] = [999] * len(result.draft_token_ids)
        return result

    harness.worker.collect = all_wrong
    harness.add([1] * 30, max_tokens=600)
    assert 0 < sum(drafts_by_step(harness)) < 0.06 * 600  # each costs 0.4 of a step


def test_a_stall_is_paid_only_for_drafts_that_outweigh_it():
    def drafts(stall_seconds):
        costs = COSTS | {"step_timings": COSTS["step_timings"] | {"stall_seconds": stall_seconds}}
        harness = Harness(num_blocks=400, **costs)
        harness.add([0] * 30, max_tokens=200, vocab_size=1)
        return [count for count in drafts_by_step(harness) if count]

    assert min(drafts(stall_seconds=1.5)) >= 3  # no single draft can pay for it
    assert not drafts(stall_seconds=20)


def test_ngram_lookup_follows_the_longest_match_and_repeats_a_cycle():
    assert NgramProposer().propose([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], 2) == ([4, 9], 3)
    assert NgramProposer().propose([7, 0xD800, 2**30, 0xD800], 3) == ([2**30, 0xD800, 2**30], 1)
    assert NgramProposer().propose([1, 2, 3], 5) == ([], 0)


def test_a_draft_with_another_vocabulary_is_refused_before_weights_load(model_copy, tmp_path):
    other = copy_checkpoint(model_copy, tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(NanoserveError, match="other/model' has another vocabulary"):
        LLM(model_copy, speculative_model=other, tensor_parallel_size=2)
    (model_copy / "model.safetensors").unlink()
    with pytest.raises(NanoserveError, match="other/model' has another vocabulary"):
        LLM(model_copy, speculative_model=other)
