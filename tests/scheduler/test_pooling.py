"""The scheduler with a model that pools: an encoder, or a decoder that pools its last token."""

import random

import pytest

from nanoserve.protos.scheduler_pb2 import Ending
from nanoserve.scheduler_svc.policy.policies import BUILT_IN
from tests.support.harness import B, Harness

ENCODER = {"pooled_size": 3, "needs_whole_prompts": True}
DECODER = {"pooled_size": 3}


@pytest.mark.parametrize("model", [ENCODER, DECODER], ids=["encoder", "decoder"])
def test_random_traffic_gets_the_right_embeddings(model):
    for seed in range(40):
        rng = random.Random(seed)
        harness = Harness(
            num_blocks=rng.randint(3, 12),
            block_size=rng.choice([1, 2, 4]),
            budget=rng.choice([1, 3, 8, 32]),
            slots=rng.randint(1, 6),
            in_flight=rng.randint(1, 3),
            policy=rng.choice(list(BUILT_IN)),
            pipeline_parallel_size=rng.choice([1, 1, 2]),
            **model,
        )
        for _ in range(60):
            action = rng.random()
            if action < 0.5:
                length = rng.randint(1, harness.scheduler.limits.max_seq_len)
                harness.add(rng.choices([1, 2], k=length), priority=rng.randrange(3))
            elif action < 0.55 and harness.submissions:
                harness.cancel(rng.choice(harness.submissions).id)
            else:
                harness.step()
        harness.finish()
        assert set(harness.endings.values()) - {"cancelled"} == {Ending.ENDING_POOLED}, seed


def test_an_encoder_gets_as_many_whole_prompts_as_fit_in_each_step():
    harness = Harness(budget=16, **ENCODER)
    for length in 5, 5, 5, 5, 16, 1, 15:
        harness.add([1] * length)
    harness.finish()
    steps = [list(plan.token_counts) for plan in harness.worker.plans]
    assert steps == [[5, 5, 5], [5], [16], [1, 15]]


@pytest.mark.parametrize(("model", "num_cached"), [(ENCODER, 0), (DECODER, 2 * B)])
def test_only_a_decoder_reuses_a_prefix(model, num_cached):
    harness = Harness(**model)
    harness.run([1] * 3 * B)
    again = harness.run([1] * 3 * B)
    assert harness.cached[again] == num_cached


def test_a_bad_input_fails_alone():
    harness = Harness(budget=16, **ENCODER)
    requests = [
        harness.add([1, 0]),
        harness.add([1] * 17),
        harness.add([1], prompt_logprobs=0),
        harness.add([1] * 16, second_segment_start=7),
    ]
    harness.finish()
    assert [harness.endings[request] for request in requests] == [
        Ending.ENDING_NOT_FINITE,
        Ending.ENDING_INVALID,
        Ending.ENDING_INVALID,
        Ending.ENDING_POOLED,
    ]
    assert harness.worker.plans[-1].admissions[0].second_segment_start == 7
