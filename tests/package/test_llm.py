"""Tests `LLM` and `LLMEngine`: their answers, threads, signals and failures."""

import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from nanoserve import LLM, GenerationError, LLMEngine, NanoserveError, SamplingParams
from nanoserve.router.text.choice_state import ChoiceState
from tests.support.checkpoints import oracle, oracle_greedy
from tests.support.local import ONE_TOKEN_A_STEP, greedy
from tests.support.servers import is_gone, wait_for
from tests.support.tools import PICTURE, QUESTION


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


def test_a_script_written_for_nano_vllm(tiny_model, capsys, monkeypatch):
    llm = LLM(
        tiny_model,
        enforce_eager=True,
        tensor_parallel_size=1,
        max_model_len=64,
        gpu_memory_utilization=0.8,
    )
    outputs = llm.generate(
        ["one", "two"], SamplingParams(temperature=0.6, max_tokens=5, ignore_eos=True)
    )
    assert [(o["text"], o["token_ids"]) for o in outputs] == [
        (o.text, o.token_ids) for o in outputs
    ]
    assert [len(output.token_ids) for output in outputs] == [5, 5]
    assert capsys.readouterr().err == "", "a log has no progress bar"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    llm.generate(["one", "two"], greedy(1))
    assert "2/2" in capsys.readouterr().err
    llm.generate(["one"], use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_answers_come_in_order_each_with_its_own_params(llm, tiny_model):
    prompts = [[1, 2, 3], np.array([4, 5]), (6,)]
    lengths = [9, 1, 4]
    answers = llm.generate(prompts, [greedy(length) for length in lengths])
    model = oracle(tiny_model)
    expected = [oracle_greedy(model, [p], n)[0] for p, n in zip(prompts, lengths, strict=True)]
    assert [answer.token_ids for answer in answers] == expected
    assert llm.generate([]) == []


def test_a_blocking_call_makes_one_piece_for_each_choice(llm, monkeypatch):
    take = ChoiceState.take
    taken = []
    monkeypatch.setattr(ChoiceState, "take", lambda *given: taken.append(1) or take(*given))
    [answer] = llm.generate("a", greedy(30, n=2))
    assert (len(taken), [len(each.token_ids) for each in answer.choices]) == (2, [30, 30])


def test_without_max_tokens_an_answer_fills_what_the_pool_holds(tiny_model):
    [answer] = LLM(tiny_model, num_kvcache_blocks=2).generate(
        [1, 2], SamplingParams(ignore_eos=True)
    )
    assert (len(answer.token_ids), answer.finish_reason) == (30, "length")


def test_the_reported_seed_repeats_an_answer(llm):
    [first] = llm.generate("a", SamplingParams(max_tokens=20))
    [again] = llm.generate("a", SamplingParams(max_tokens=20, seed=first.seed))
    assert again.token_ids == first.token_ids


def test_the_seed_minus_one_is_a_new_one_each_time(llm):
    answers = llm.generate(["a"] * 3, SamplingParams(max_tokens=1, seed=-1))
    assert len({answer.seed for answer in answers} - {-1}) == 3


def test_a_request_that_fails_raises_with_the_other_answers(llm):
    stuck = SamplingParams(regex=r"[^\s\S]")
    with pytest.raises(
        GenerationError, match="1 of 3 requests failed; prompt 1: the con"
    ) as caught:
        llm.generate(["a", "b", "c"], [greedy(9), stuck, greedy(2)])
    error = pickle.loads(pickle.dumps(caught.value))
    assert [each.finish_reason for each in error.answers] == ["length", "error", "length"]
    assert error.answers[0].token_ids == llm.generate("a", greedy(9))[0].token_ids
    assert (isinstance(error, NanoserveError), error.reason) == (True, "INVALID_GRAMMAR")


def test_threads_get_their_own_answers_from_shared_batches(tiny_model):
    llm = LLM(tiny_model, profile=True)
    jobs = [([1 + i % 7] * (1 + i % 40), greedy(5 + i % 50)) for i in range(160)]
    expected = [answer.token_ids for answer in llm.generate(*map(list, zip(*jobs, strict=True)))]
    llm.profiler.reset()

    def ask(job):
        return llm.generate(*job, use_tqdm=False)[0].token_ids

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, jobs)) == expected
    assert max(llm.profiler.summary().batch_sizes) > 1
    assert llm._engine.scheduler.blocks.num_used_blocks == 0


def test_one_thread_steps_while_others_add_abort_and_generate(llm):
    def add(number):
        llm.abort_request(llm.add_request([number], greedy(500)))
        [answer] = llm.generate([number], greedy(20), use_tqdm=False)
        return llm.add_request([number], greedy(20)), answer.token_ids

    pieces = []
    with ThreadPoolExecutor(4) as threads:
        adding = [threads.submit(add, number) for number in range(40)]
        while not (all(each.done() for each in adding) and llm.is_finished()):
            pieces += llm.step()
    for request_id, expected in (each.result() for each in adding):
        assert [t for p in pieces if p.request_id == request_id for t in p.token_ids] == expected


def test_closing_ends_the_calls_of_other_threads(endless_model):
    llm = LLM(endless_model, max_seq_len=100_000, max_num_seqs=3)
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(llm.generate, "a", None, False) for _ in range(3)]
        wait_for(lambda: len(llm._engine.scheduler.running) == 3)
        llm.close()
    assert [str(call.exception()) for call in calls] == ["the engine is closed"] * 3


def test_a_signal_handler_may_close_it(endless_model):
    llm = LLM(endless_model, max_seq_len=100_000, max_num_seqs=1)
    commit = llm._engine.scheduler.commit

    def commit_and_signal(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return commit(*arguments)

    llm._engine.scheduler.commit = commit_and_signal
    previous = signal.signal(signal.SIGUSR1, lambda *_: (llm.close(), sys.exit(7)))
    try:
        with pytest.raises(SystemExit, match="7"):
            llm.generate("a", use_tqdm=False)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_bad_prompt_is_named_and_nothing_is_left_queued(llm):
    with pytest.raises(NanoserveError, match=r"^prompt 1: the prompt is empty$"):
        llm.generate(["fine", ""])
    with pytest.raises(NanoserveError, match="2 prompts and 1 sampling_params"):
        llm.generate(["a", "b"], [greedy(1)])
    assert llm.is_finished()


def test_an_image_is_refused(llm):
    with pytest.raises(NanoserveError, match=r"messages\[0\].content\[1\] is an image"):
        llm.chat([QUESTION, PICTURE])
    assert llm.is_finished()


def test_an_interrupted_call_leaves_the_engine_usable(llm, monkeypatch):
    [expected] = llm.generate("abc" * 20, greedy(8))

    blocks = llm._engine.scheduler.blocks
    allocate = blocks.allocate

    def allocate_and_interrupt(*arguments):
        allocate(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(blocks, "allocate", allocate_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["abc" * 30, "other"], greedy(8))
    assert blocks.num_used_blocks == 0
    assert llm.generate("abc" * 20, greedy(8))[0].token_ids == expected.token_ids


def test_stepping_an_engine_by_hand(llm, tiny_model):
    with LLMEngine(tiny_model, **ONE_TOKEN_A_STEP) as engine:
        kept = engine.add_request("a", greedy(6))
        dropped = engine.add_request("b", greedy(99))
        pieces = engine.step()
        engine.abort_request(dropped)
        while not engine.is_finished():
            pieces += engine.step()
    assert [piece.request_id for piece in pieces] == [kept, dropped, *[kept] * 5]
    text = "".join(piece.text for piece in pieces if piece.request_id == kept)
    assert text == llm.generate("a", greedy(6))[0].text
    with pytest.raises(NanoserveError, match="closed"):
        engine.step()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_dead_or_frozen_rank_is_an_error_and_not_a_hang(tiny_model, how):
    before = set(psutil.Process().children())
    with LLM(tiny_model, tensor_parallel_size=2, heartbeat_timeout=2) as llm:
        workers = list(set(psutil.Process().children()) - before)
        assert len(workers) == 2
        workers[0].send_signal(how)
        with pytest.raises(
            NanoserveError, match=r"(rank|worker) \d (is gone|was killed|was silent)"
        ):
            llm.generate("a", greedy(4))
        assert all(map(is_gone, workers))


@pytest.mark.slow
def test_a_rank_that_cannot_start_says_why(tiny_model):
    with pytest.raises(NanoserveError, match="max_seq_len is 2,000; the model's limit is 1,024"):
        LLM(tiny_model, tensor_parallel_size=2, max_seq_len=2000)
