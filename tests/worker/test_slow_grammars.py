"""A grammar that is slow to compile or to follow delays only its own sequences."""

import gc
import random
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from unittest.mock import patch

import pytest
from llguidance import LLParserLimits

from nanoserve import LLM, GenerationError, SamplingParams
from nanoserve.common.api.request import Request
from nanoserve.worker.sampling import grammar_compiler, grammar_masker
from nanoserve.worker.sampling.grammar_compiler import GrammarCompiler
from nanoserve.worker.sampling.grammar_state import GrammarState
from tests.support.hybrid_families import save_hybrid
from tests.support.local import greedy, make_drafts_free, text_assets

LONG_PROMPT = "a long prompt " * 20
REPEATS = SamplingParams(regex="(ab[cd]){6}", n=3, seed=0, frequency_penalty=1, logprobs=1)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


def runner_of(llm):
    return llm._engine._executor._runner


def submit(llm, tenant, params):
    """Returns the list in which the request's pieces gather."""
    pieces = []
    llm._submit(llm._pipeline.prepare(Request(LONG_PROMPT, params), 1024, tenant), pieces)
    return pieces


def step_until(llm, is_done):
    deadline = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline
        llm.step()


@contextmanager
def blocked(owner, method, tenant_of):
    """Keeps a method from running for the tenant "slow" until the block ends."""
    may_run = threading.Event()
    original = getattr(owner, method)

    def wait_and_run(*arguments):
        if tenant_of(*arguments) == "slow":
            may_run.wait()
        return original(*arguments)

    with patch.object(owner, method, wait_and_run):
        try:
            yield
        finally:
            may_run.set()


@pytest.mark.parametrize(
    "slow_work",
    [
        (GrammarCompiler, "_compile", lambda _, grammar, text: grammar.tenant),
        (GrammarState, "compute", lambda state: state.grammar.tenant),
    ],
    ids=["compiling", "masking"],
)
def test_other_tenants_go_on_and_nothing_is_prefilled_again(llm, slow_work):
    runner = runner_of(llm)
    with patch.object(runner, "launch", wraps=runner.launch) as launch:
        with blocked(*slow_work):
            slow = [submit(llm, "slow", SamplingParams(regex=f"{slow_work[1]} {i}")) for i in "123"]
            plain = submit(llm, "other", greedy(20))
            quick = submit(llm, "other", SamplingParams(regex=slow_work[1]))
            step_until(llm, lambda: plain and quick)
            for _ in range(3):  # Only paused sequences are left.
                llm.step()
            assert not any(slow)
            assert not launch.call_args.args[0].slots
            admissions = [each for call in launch.mock_calls for each in call.args[0].admissions]
            counts = Counter(each.sequence_id for each in admissions if each.logits_processing_id)
            assert [counts[sequence_id] for sequence_id in sorted(counts)[:3]] == [1, 1, 1]
        step_until(llm, lambda: all(slow))
    assert [pieces[0].text for pieces in slow] == [f"{slow_work[1]} {i}" for i in "123"]
    assert quick[0].text == slow_work[1]

    llm.generate("a", greedy(1))
    processor = runner._processor
    assert processor._options == processor._states == processor._latest_states == {}


def test_a_dropped_grammar_does_not_wait_for_the_garbage_collector(llm):
    compiler = runner_of(llm)._processor._compiler
    gc.disable()
    try:
        with patch.object(grammar_compiler, "_MAX_IDLE_BYTES", 0):
            with blocked(GrammarCompiler, "_compile", lambda _, grammar, text: grammar.tenant):
                pieces = submit(llm, "slow", SamplingParams(regex="freed at once"))
                llm.step()
                grammar = weakref.ref(list(compiler._grammars.values())[-1])
            step_until(llm, lambda: pieces)
            # The next grammar's step takes the place of the last one that the masker remembers.
            llm.generate("a", SamplingParams(regex="next"))
        assert grammar() is None
    finally:
        gc.enable()


@contextmanager
def late_masks():
    """Makes about every third mask late."""
    compute = GrammarState.compute
    rng = random.Random(0)

    def compute_slowly(state):
        time.sleep(0.01 if rng.random() < 0.3 else 0)
        compute(state)

    compute_bitmasks = grammar_masker.GrammarMasker._compute_bitmasks

    def with_short_wait(masker, drafts, model_seconds):
        compute_bitmasks(masker, drafts, 0)

    with (
        patch.object(GrammarState, "compute", compute_slowly),
        patch.object(grammar_masker.GrammarMasker, "_compute_bitmasks", with_short_wait),
        patch.object(grammar_masker, "_MAX_OVERRUN_SECONDS", 0),
    ):
        yield


def content(answers):
    return [(each.token_ids, each.logprobs) for answer in answers for each in answer.choices]


@pytest.mark.parametrize("kind", ["planned ahead", "drafts", "recurrent"])
def test_late_masks_change_no_token(tiny_model, tmp_path, kind):
    model = save_hybrid(tmp_path, "qwen3.5") if kind == "recurrent" else tiny_model
    with LLM(model, speculative_model="ngram" if kind == "drafts" else "none") as llm:
        expected = content(llm.generate(LONG_PROMPT, REPEATS))
        llm._engine._executor.max_in_flight = 2
        drafted = make_drafts_free(llm) if kind == "drafts" else None
        waits = llm._engine.scheduler.grammar_waits
        with (
            late_masks(),
            patch.object(waits, "pause", wraps=waits.pause) as pause,
            patch.object(runner_of(llm), "launch", wraps=runner_of(llm).launch) as launch,
        ):
            assert content(llm.generate(LONG_PROMPT, REPEATS)) == expected
        assert pause.call_count > 3
        # The prefix cache has all but the last blocks of a paused sequence.
        plans = [call.args[0] for call in launch.mock_calls]
        starts = [start for plan in plans for start in plan.start_positions]
        assert min(starts) > len(LONG_PROMPT) - 32
        assert drafted is None or any(chunk.num_accepted for chunk in drafted)
        assert llm._engine.scheduler.blocks.num_used_blocks == 0


def test_a_lexer_that_has_grown_or_failed_is_not_kept(llm):
    compiler = runner_of(llm)._grammar_compiler

    def is_kept_after(regex):
        before = set(compiler._grammars)
        with suppress(GenerationError):
            llm.generate("a", SamplingParams(regex=regex, max_tokens=20, seed=0))
        llm.generate("a", greedy(1))  # Its plan tells the worker that the first has ended.
        return bool(set(compiler._grammars) - before)

    assert is_kept_after("[a-z]{30}")
    with patch.multiple(grammar_compiler, _GROWING_MASK_SECONDS=0, _GROWTH_BYTES_PER_SECOND=1e15):
        assert not is_kept_after("[a-z]{31}")
    with patch.object(
        grammar_compiler, "LLParserLimits", partial(LLParserLimits, max_lexer_states=9)
    ):
        assert not is_kept_after("[a-z]{32}")


def test_a_grammar_is_compiled_once_and_the_unused_ones_are_bounded_in_bytes(tiny_model):
    compiler = GrammarCompiler(text_assets(tiny_model))

    def use(letter, tenant=""):
        grammar = compiler.acquire(f'start: "a" // {letter * 200_000}', tenant)
        assert not grammar.compiled.result().is_error()
        compiler.release(grammar)
        return grammar

    first, second = use("a"), use("b")
    assert use("a") is first
    assert use("a", "another tenant") is not first
    assert use("a") is first
    assert use("b") is not second


@pytest.mark.slow
def test_a_pipelines_ranks_answer_polls(tiny_model, llm):
    """No step waits for so long a grammar, and its request is the only one."""
    params = SamplingParams(choice=[f"label {i}" for i in range(40_000)], n=3, seed=0)
    with LLM(tiny_model, pipeline_parallel_size=2) as pipeline:
        executor = pipeline._engine._executor
        with patch.object(executor, "submit", wraps=executor.submit) as submit_plan:
            assert content(pipeline.generate("a", params)) == content(llm.generate("a", params))
    assert not all(call.args[0].slots for call in submit_plan.mock_calls)
