"""The scheduler on a simulated worker: blocks, the prefix cache, preemption and endings."""

import math
import random
from unittest.mock import patch

import pytest

from nanoserve import SchedulingPolicy
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION, pool_size
from nanoserve.common.cluster.protocol import PENDING_TOKEN
from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.deadlines import Deadlines
from nanoserve.scheduler_svc.policy.policies import BUILT_IN
from nanoserve.scheduler_svc.server.membership import group_capabilities
from tests.support.harness import B, Harness


class Erratic(SchedulingPolicy):
    """A policy that answers at random. Some of its answers are invalid, and some raise."""

    refreshes_keys = True

    def __init__(self):
        self._rng = random.Random(0)

    def key(self, request):
        return self._rng.choice([1, 2.5, (0, 1), (), math.nan, "a", None, -math.inf])

    def displaces(self, waiting, running):
        return 1 / self._rng.randrange(5)

    def victim(self, running):
        return self._rng.choice([*running, None])


TIMINGS = {"read_seconds": 1, "token_seconds": 0.01}
NGRAM = {"max_drafts": 5, "step_timings": TIMINGS, "keys_per_token_of_work": 1000}
FEATURES = [{}, NGRAM, NGRAM | {"draft_timings": {"read_seconds": 0.01}}]
SHARES = [
    {},
    {"tenant": "b", "weight": 3},
    {"tenant": "c", "weight": 0.1},
    {"tenant": "d", "may_outrank": True},
]


def random_groups(rng):
    """Any mix of the three kinds of cache group that has attention, but not a plain one."""
    windows = rng.choice([[0], [0], [0, 5], [0, 2], [3], [0, 8, 3]])
    groups = [{"window": window, "blocks_per_entry": rng.randint(1, 2)} for window in windows]
    if windows == [0] or rng.random() < 0.3:
        groups.append({"is_state": True, "blocks_per_entry": rng.choice([1, 3])})
    return Capabilities(cache_groups=groups)


def random_traffic(seed, is_hybrid):
    """Runs random requests and cancellations, under random limits, to the end."""
    rng = random.Random(seed)
    model = random_groups(rng) if is_hybrid else Capabilities(cache_groups=[FULL_ATTENTION])
    harness = Harness(
        cache_groups=model.cache_groups,
        num_blocks=pool_size(model, rng.randint(3, 12), num_states=rng.randint(2, 8)),
        block_size=rng.choice([1, 2, 4]),
        budget=rng.choice([1, 3, 8, 32]),
        slots=rng.randint(1, 6),
        in_flight=rng.randint(1, 3),
        max_waiting=rng.choice([5, math.inf]),
        policy=rng.choice([*BUILT_IN, Erratic]),
        pipeline_parallel_size=rng.choice([1, 1, 2, 3]),
        max_gap_ms=rng.choice([None, math.inf]),
        **rng.choice(FEATURES),
    )
    limit = min(harness.scheduler.limits.max_seq_len, 48)
    shares = SHARES[: rng.choice([1, 1, 2, 4])]
    prompt = []
    for _ in range(120):
        action = rng.random()
        if action < 0.3:
            shared = prompt[: rng.randint(0, limit)]
            prompt = (shared + rng.choices([0, 1], [4, 1], k=limit))[: rng.randint(1, limit - 1)]
            harness.add(
                prompt,
                max_tokens=rng.randint(1, limit - len(prompt)),
                vocab_size=2,
                seed=rng.randrange(2),
                priority=rng.choice([0, 0, 1, -1]),
                share=rng.choice(shares),
                is_suspect=rng.random() < 0.05,
                stop_token_ids=rng.choice([[], [], [1]]),
                timeout_seconds=rng.choice([None, None, None, rng.randint(1, 40)]),
            )
        elif action < 0.38 and harness.submissions:
            harness.cancel(rng.randrange(len(harness.submissions)))
        else:
            harness.step()
    harness.finish()
    return harness


@pytest.mark.parametrize("is_hybrid", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 200, 100))
def test_random_traffic_leaks_nothing_and_ends_every_request_once(first_seed, is_hybrid):
    runs = [random_traffic(seed, is_hybrid) for seed in range(first_seed, first_seed + 100)]
    # The traffic must reach the hard cases.
    assert sum(run.scheduler.num_preemptions for run in runs) > 100
    assert sum(sum(run.cached.values()) for run in runs) > 100
    plans = [plan for run in runs for plan in run.worker.plans if plan.draft_counts]
    assert 100 < sum(bool(plan.draft_pass.slots) for plan in plans) < len(plans) - 100
    assert len({ending for run in runs for ending in run.endings.values()}) == 5


@pytest.mark.parametrize(
    ("length", "cached"), [(1, 0), (B - 1, 0), (B, 0), (B + 1, B), (2 * B, B), (2 * B + 1, 2 * B)]
)
def test_a_repeated_prompt_computes_at_least_one_token(length, cached):
    harness = Harness()
    harness.run(range(length))
    assert harness.cached[harness.run(range(length))] == cached
    harness.finish()


def test_a_recycled_pool_gives_no_stale_hit():
    harness = Harness(num_blocks=3)
    rng = random.Random(0)
    for _ in range(1000):
        harness.run(rng.choices([0, 1], k=2 * B + 1), max_tokens=2)
        assert len(harness.blocks.groups[0].entry_by_hash) <= 3
    harness.finish()


def test_waiting_for_a_prefix_survives_its_cancellation():
    harness = Harness(budget=B, in_flight=1)
    first = harness.add([*range(3 * B), 40])
    second = harness.add([*range(3 * B), 41])
    harness.step()
    harness.cancel(first)
    harness.finish()
    assert harness.cached[second] == B


def test_equal_prompts_that_arrive_together_are_computed_once():
    harness = Harness()
    requests = [harness.add(range(5 * B + 1), max_tokens=1, seed=seed) for seed in range(4)]
    other = harness.add([9, 9], max_tokens=1)
    harness.step()
    assert harness.outputs[other], "it must not queue behind those that wait for the prefix"
    harness.finish()
    assert [harness.cached[each] for each in requests] == [0, 5 * B, 5 * B, 5 * B]
    assert harness.tokens_computed == 5 * B + 4 + 2


def test_choices_that_wait_for_their_prompt_are_not_looked_up_in_every_step():
    harness = Harness(budget=B, in_flight=1)
    for seed in range(5):
        harness.add(range(20 * B + 1), seed=seed, is_later_in_call=seed > 0)
    for _ in range(2):
        harness.step()
    with patch.object(harness.blocks, "cached_prefix", side_effect=AssertionError):
        for _ in range(15):
            harness.step()
    harness.finish()
    assert sorted(harness.cached.values()) == [0] + [20 * B] * 4


def test_only_equal_prompts_with_one_salt_share_their_hashes():
    harness = Harness()
    first = harness.add(range(2 * B + 1))
    same = harness.add(range(2 * B + 1), same_prompt_as=0)
    salted = harness.add(range(2 * B + 1), same_prompt_as=0, cache_salt="x")
    other = harness.add(range(1, 2 * B + 2), same_prompt_as=99, cache_salt="x")
    harness.finish()
    assert [harness.cached[each] for each in (first, same, salted, other)] == [0, 2 * B, 0, 0]


def test_tiny_requests_do_not_evict_a_cached_prompt():
    harness = Harness(num_blocks=6)
    harness.run(range(4 * B + 1), max_tokens=1)
    for token in range(40):
        harness.run([token], max_tokens=2)
    assert harness.cached[harness.run(range(4 * B + 1))] == 4 * B


def test_a_cached_prompt_is_evicted_from_its_tail():
    harness = Harness(num_blocks=6)
    harness.run(range(5 * B + 1), max_tokens=1)
    harness.run([49] * 3 * B, max_tokens=1)
    assert harness.cached[harness.run(range(5 * B + 1))] == 3 * B


def test_an_answer_is_cached_for_the_next_turn():
    harness = Harness()
    answer = harness.outputs[harness.run([1, 2], max_tokens=3 * B)]
    assert harness.cached[harness.run([1, 2, *answer, 3])] == 3 * B


def test_salts_keep_caches_apart():
    harness = Harness()
    hits = [harness.cached[harness.run(range(B + 1), cache_salt=s)] for s in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, B]


def test_a_sequence_larger_than_the_pool_is_refused_and_the_queue_moves():
    harness = Harness(num_blocks=2)
    too_long = harness.add(range(2 * B), max_tokens=1)
    whole_pool = harness.add([1], max_tokens=2 * B - 1)
    harness.finish()
    assert harness.endings == {too_long: Ending.ENDING_INVALID, whole_pool: Ending.ENDING_LENGTH}


def test_a_long_prompt_goes_in_chunks_beside_decoding():
    harness = Harness(budget=8)
    harness.add([1], max_tokens=20)
    harness.add(range(20), max_tokens=1)
    harness.finish()
    counts = [list(plan.token_counts) for plan in harness.worker.plans[:4]]
    assert counts == [[1, 7], [1, 7], [1, 6], [1]]


def test_the_next_step_is_planned_before_the_last_result_is_seen():
    harness = Harness()
    harness.add([7, 8], max_tokens=2)
    harness.step()
    assert [list(plan.token_ids) for plan in harness.worker.plans] == [[7, 8], [PENDING_TOKEN]]
    harness.finish()
    assert len(harness.worker.plans) == 2, "nothing is computed past max_tokens"


def test_blocks_are_taken_on_demand():
    harness = Harness(in_flight=1)
    harness.add([1], max_tokens=100)
    for _ in range(B + 1):
        harness.step()
    assert harness.blocks.num_used_blocks == 2


def test_a_full_pool_preempts_the_youngest():
    harness = Harness(num_blocks=4)
    oldest, youngest = (harness.add([token], max_tokens=3 * B) for token in (1, 2))
    harness.finish()
    assert harness.scheduler.num_preemptions == 1
    assert list(harness.endings) == [oldest, youngest]


@pytest.mark.parametrize("by_deadline", [False, True])
def test_a_request_can_be_ended_at_every_moment_of_its_life(by_deadline):
    """It is queued, prefilled in chunks, decoded, preempted and finished within these steps."""
    for steps in range(32):
        harness = Harness(num_blocks=5, budget=3)
        harness.add([1, 2, 3, 4], max_tokens=3 * B)
        timeout = steps + 1 if by_deadline else None
        request = harness.add(range(10, 16), max_tokens=2 * B, timeout_seconds=timeout)
        for _ in range(steps):
            harness.step()
        if by_deadline:
            harness.step()
        else:
            harness.cancel(request)
        assert ("router", request) not in harness.scheduler.sequences
        harness.cancel(request)
        harness.finish()
    assert harness.scheduler.num_preemptions
    assert harness.endings[request] == Ending.ENDING_LENGTH


def test_a_full_queue_sheds_the_least_urgent_and_never_a_retry():
    harness = Harness(slots=1, max_waiting=2)
    idle = harness.add([1], priority=9)
    usual = harness.add([2])
    retry = harness.add([3], priority=99, is_retry=True)
    urgent = harness.add([4], priority=-1)
    late = harness.add([5])
    assert harness.endings == {idle: Ending.ENDING_QUEUE_FULL, late: Ending.ENDING_QUEUE_FULL}
    harness.finish()
    assert list(harness.endings)[2:] == [urgent, usual, retry]


def test_a_retry_keeps_its_age():
    harness = Harness(slots=1)
    fresh = harness.add([1])
    old = harness.add([2], age_seconds=5, is_retry=True)
    harness.finish()
    assert list(harness.endings) == [old, fresh]


def test_a_suspect_runs_alone_until_it_samples_a_token():
    harness = Harness(in_flight=1, budget=4)
    harness.add([1], max_tokens=9)
    harness.step()
    harness.add(range(10, 18), is_suspect=True)
    harness.finish()
    counts = [list(plan.token_counts) for plan in harness.worker.plans[1:4]]
    assert counts == [[4], [4], [1, 2]]


def test_a_suspect_is_not_in_flight_beside_the_step_of_another():
    harness = Harness(in_flight=2)
    harness.add([1], max_tokens=9, is_suspect=True)
    culprit = harness.add([13] * 4, is_suspect=True)
    collect = harness.worker.collect

    def crash_once_the_culprit_is_sent():
        if any(list(plan.token_ids) == [13] * 4 for plan in harness.worker.plans):
            raise ChildProcessError
        return collect()

    harness.worker.collect = crash_once_the_culprit_is_sent
    with pytest.raises(ChildProcessError):
        harness.finish()
    blamed = [(update.id, update.ending) for _, update in harness.engine.fail_steps_in_flight()]
    assert blamed == [(culprit, Ending.ENDING_CRASHED_ALONE)]


def test_two_routers_may_use_one_id():
    scheduler = Harness().scheduler
    submission = Submission(id=1, token_ids=[1], max_length=3)
    assert scheduler.add("a", submission, 0) == scheduler.add("b", submission, 0) == []
    scheduler.cancel_all("a")
    assert list(scheduler.sequences) == [("b", 1)]


def test_a_group_has_the_lowest_limits_of_its_ranks():
    group = group_capabilities(
        [
            Capabilities(tensor_parallel_size=2, num_blocks=10, max_seq_len=100),
            Capabilities(tensor_parallel_size=2, num_blocks=7, max_seq_len=112),
        ]
    )
    assert (group.num_blocks, group.max_seq_len) == (7, 100)


def test_far_off_deadlines_do_not_pile_up():
    deadlines = Deadlines()
    deadlines.add("kept", 5)
    for item in range(1000):
        deadlines.add(item, 1e9)
        deadlines.discard(item)
    assert len(deadlines._heap) <= 2
    assert (deadlines.pop_due(4), deadlines.pop_due(1e10)) == ([], ["kept"])
