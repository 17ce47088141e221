"""The model of a step's time: what it learns, and on which side its estimates err."""

import math

import pytest

from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step


def run_prefill(model, num_tokens, seconds, start_time):
    """Has the model see a step of one prompt. Returns the time at which the step ends."""
    submission = Submission(token_ids=[1] * num_tokens, num_prompt_tokens=num_tokens)
    step = Step(start_time)
    step.add_chunk(
        Sequence(None, submission, 0, start_time, Capabilities(), submission.token_ids[:]),
        num_tokens,
    )
    model.on_planned(step)
    assert model.work_in_flight == model.work(0, num_tokens)
    model.on_committed(step, start_time + seconds)
    assert model.work_in_flight == 0
    return start_time + seconds


def test_a_token_far_into_its_sequence_is_more_work():
    model = CostModel(Capabilities(keys_per_token_of_work=1000))
    assert model.work(0, 1) == 1
    assert model.work(3000, 1) == 4
    assert model.work(3000, 10) == pytest.approx(sum(model.work(3000 + i, 1) for i in range(10)))


def test_a_pause_teaches_it_nothing_but_a_lasting_slowdown_does():
    model = CostModel(Capabilities())
    now = run_prefill(model, 200, 0.2, run_prefill(model, 1, 0.02, 0))
    now = run_prefill(model, 200, 35, now)
    assert model.seconds(200) == pytest.approx(0.2)
    run_prefill(model, 200, 35, now)
    assert model.seconds(200) == pytest.approx(35)


def test_it_learns_both_parameters_from_steps():
    model = CostModel(Capabilities())
    assert model.max_work(1) == model.optimistic_seconds(100, now=0) == 0
    now = 0
    for num_tokens in 1, 200:
        now = run_prefill(model, num_tokens, math.hypot(0.02, 0.001 * num_tokens), now)
    for work in 1, 30, 1000:
        assert model.seconds(work) == pytest.approx(math.hypot(0.02, 0.001 * work), rel=0.01)
    assert model.seconds(model.max_work(0.1)) == pytest.approx(0.1)
    assert 0.9 < model.optimistic_seconds(1000, now) < 1


def test_short_prompts_do_not_make_a_long_one_seem_slow():
    model = CostModel(Capabilities())
    now = 0
    for num_tokens in [1, 20] * 10:
        now = run_prefill(model, num_tokens, 0.01 + 25e-6 * num_tokens, now)
    assert 0.04 < model.optimistic_seconds(2000, now) <= 2000 * 25e-6


def test_the_estimate_for_refusals_goes_stale_and_then_starts_afresh():
    model = CostModel(Capabilities())
    now = run_prefill(model, 1, 0.01, start_time=0)
    now = run_prefill(model, 100, 50, now)
    assert model.optimistic_seconds(100, now + 29) > 40
    assert model.optimistic_seconds(100, now + 31) == 0
    now = run_prefill(model, 100, 0.1, now + 31)
    assert 0 < model.optimistic_seconds(100, now) < 0.1


def test_the_next_step_shrinks_at_once_after_a_slow_one():
    model = CostModel(Capabilities())
    now = run_prefill(model, 1, 0.01, start_time=0)
    for _ in range(10):
        now = run_prefill(model, 100, 0.1, now)
    assert model.max_work(0.1) == pytest.approx(100)
    run_prefill(model, 100, 0.2, now)
    assert model.max_work(0.1) == pytest.approx(50)


def test_steps_of_one_size_do_not_make_large_steps_seem_free():
    model = CostModel(Capabilities())
    now = 0
    for _ in range(3):
        now = run_prefill(model, 16, 0.125, now)
    assert model.max_work(0.25) == pytest.approx(32)


def test_measured_timings_are_only_the_start():
    """The workers may have timed their steps while another model was loading."""
    model = CostModel(Capabilities(step_timings={"read_seconds": 0.05, "token_seconds": 0}))
    assert model.knows_decode_time
    assert model.seconds(100) == model.decode_seconds(1) == 0.05
    now = run_prefill(model, 1, 0.02, start_time=0)
    run_prefill(model, 100, math.hypot(0.02, 0.1), now)
    assert model.seconds(300) == pytest.approx(math.hypot(0.02, 0.3))
