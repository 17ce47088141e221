import math
import random
from collections import Counter, defaultdict

import pytest

from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.deadlines import Deadlines
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.membership import combine
from tests.support.simulated_worker import SimulatedWorker, expected_output

B = 4


class Harness:
    """Runs the engine on a simulated worker, and audits the blocks after every step."""

    def __init__(
        self, num_blocks=64, block_size=B, budget=64, slots=8, in_flight=2, max_waiting=math.inf
    ):
        limits = Capabilities(
            num_blocks=num_blocks,
            block_size=block_size,
            max_seq_len=num_blocks * block_size,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
        )
        self.worker = SimulatedWorker(limits, in_flight)
        self.engine = Engine(self.worker, max_waiting)
        self.scheduler = self.engine.scheduler
        self.blocks = self.scheduler.blocks
        self.submissions, self.endings, self.cached = [], {}, {}
        self.outputs = defaultdict(list)
        self.now = 0

    def add(self, prompt, max_tokens=3, vocab_size=50, seed=0, **fields):
        submission = Submission(
            id=len(self.submissions),
            token_ids=prompt,
            num_prompt_tokens=len(prompt),
            max_length=len(prompt) + max_tokens,
            sampling={"vocab_size": vocab_size, "seed": seed},
            **fields,
        )
        self.submissions.append(submission)
        self.record(self.scheduler.add("router", submission, self.now))
        return submission.id

    def cancel(self, request):
        self.scheduler.cancel("router", request)
        self.endings.setdefault(request, "cancelled")

    def record(self, news):
        for _, update in news:
            assert update.id not in self.endings, "news after the end"
            if update.HasField("token_id"):
                prompt = self.submissions[update.id].token_ids
                assert update.position == len(prompt) + len(self.outputs[update.id])
                self.outputs[update.id].append(update.token_id)
                self.cached.setdefault(update.id, update.num_cached_tokens)
            if update.ending:
                self.endings[update.id] = update.ending

    def step(self):
        self.now += 1
        self.record(self.scheduler.expire(self.now) + self.engine.step())
        self.audit()

    def audit(self):
        blocks, sequences = self.blocks, self.scheduler.sequences.values()
        held = Counter(block for sequence in sequences for block in sequence.block_table)
        assert held == {block: count for block, count in enumerate(blocks.ref_counts) if count}
        assert sorted([*held, *blocks.free]) == list(range(len(blocks.ref_counts)))
        assert len(set(blocks.block_of.values())) == len(blocks.block_of)
        assert all(promiser in self.scheduler.running for promiser in blocks.promised.values())
        for sequence in self.scheduler.running:
            writable = sequence.block_table[sequence.num_scheduled // blocks.block_size :]
            assert all(held[block] == 1 for block in writable)
            assert not set(writable) & set(blocks.block_of.values())

    def finish(self):
        for _ in range(20_000):
            if not self.engine.has_work:
                break
            self.step()
        assert sorted(self.endings) == list(range(len(self.submissions)))
        assert not any(self.blocks.ref_counts)
        for submission in self.submissions:
            output, ending = self.outputs[submission.id], self.endings[submission.id]
            if ending in (Ending.ENDING_LENGTH, Ending.ENDING_STOP_TOKEN):
                assert output == expected_output(submission)
            elif ending != Ending.ENDING_REFUSED:
                assert output == expected_output(submission)[: len(output)]

    def run(self, prompt, **options):
        request = self.add(prompt, **options)
        while self.engine.has_work:
            self.step()
        return request

    @property
    def tokens_computed(self):
        return sum(len(plan.token_ids) for plan in self.worker.plans)


def random_traffic(seed):
    rng = random.Random(seed)
    harness = Harness(
        num_blocks=rng.randint(3, 12),
        block_size=rng.choice([1, 2, 4]),
        budget=rng.choice([1, 3, 8, 32]),
        slots=rng.randint(1, 6),
        in_flight=rng.randint(1, 3),
        max_waiting=rng.choice([5, math.inf]),
    )
    limit = harness.scheduler.limits.max_seq_len
    for _ in range(120):
        action = rng.random()
        if action < 0.3:
            prompt = rng.choices([0, 1], [4, 1], k=rng.randint(1, limit - 1))
            harness.add(
                prompt,
                max_tokens=rng.randint(1, limit - len(prompt)),
                vocab_size=2,
                seed=rng.randrange(2),
                priority=rng.choice([0, 0, 1]),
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


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_traffic_leaks_nothing_and_ends_every_request_once(first_seed):
    runs = [random_traffic(seed) for seed in range(first_seed, first_seed + 100)]
    # The traffic must reach the hard cases.
    assert sum(run.scheduler.num_preemptions for run in runs) > 100
    assert sum(sum(run.cached.values()) for run in runs) > 100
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
    harness, rng = Harness(num_blocks=3), random.Random(0)
    for _ in range(1000):
        harness.run(rng.choices([0, 1], k=2 * B + 1), max_tokens=2)
        assert len(harness.blocks.block_of) <= 3
    harness.finish()


def test_waiting_for_a_prefix_survives_its_cancellation():
    harness = Harness(budget=B, in_flight=1)
    first, second = harness.add([*range(3 * B), 40]), harness.add([*range(3 * B), 41])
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
    too_long, whole_pool = harness.add(range(2 * B), 1), harness.add([1], 2 * B - 1)
    harness.finish()
    assert harness.endings == {too_long: Ending.ENDING_REFUSED, whole_pool: Ending.ENDING_LENGTH}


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
    assert [list(plan.token_ids) for plan in harness.worker.plans] == [[7, 8], [-1]]
    harness.finish()
    assert len(harness.worker.plans) == 2, "nothing is computed past max_tokens"


def test_blocks_are_taken_on_demand():
    harness = Harness(in_flight=1)
    harness.add([1], max_tokens=100)
    for _ in range(B + 1):
        harness.step()
    assert sum(harness.blocks.ref_counts) == 2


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
        harness.step() if by_deadline else harness.cancel(request)
        assert ("router", request) not in harness.scheduler.sequences
        harness.cancel(request)
        harness.finish()
    assert harness.scheduler.num_preemptions
    assert harness.endings[request] == Ending.ENDING_LENGTH


def test_a_full_queue_sheds_the_least_urgent_and_never_a_retry():
    harness = Harness(slots=1, max_waiting=2)
    idle, usual = harness.add([1], priority=9), harness.add([2])
    retry = harness.add([3], priority=99, is_retry=True)
    urgent, late = harness.add([4], priority=-1), harness.add([5])
    assert harness.endings == {idle: Ending.ENDING_SHED, late: Ending.ENDING_SHED}
    harness.finish()
    assert list(harness.endings)[2:] == [urgent, usual, retry]


def test_a_retry_keeps_its_age():
    harness = Harness(slots=1)
    fresh, old = harness.add([1]), harness.add([2], age_seconds=5, is_retry=True)
    harness.finish()
    assert list(harness.endings) == [old, fresh]


def test_a_suspect_runs_alone_until_it_draws_a_token():
    harness = Harness(in_flight=1, budget=4)
    harness.add([1], max_tokens=9)
    harness.step()
    harness.add(range(10, 18), is_suspect=True)
    harness.finish()
    counts = [list(plan.token_counts) for plan in harness.worker.plans[1:4]]
    assert counts == [[4], [4], [1, 2]]


def test_a_suspect_is_not_in_flight_beside_another_s_step():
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
    blamed = [(update.id, update.ending) for _, update in harness.engine.blame()]
    assert blamed == [(culprit, Ending.ENDING_CRASHED_ALONE)]


def test_two_routers_may_use_one_id():
    scheduler = Harness().scheduler
    submission = Submission(id=1, token_ids=[1], max_length=3)
    assert scheduler.add("a", submission, 0) == scheduler.add("b", submission, 0) == []
    scheduler.cancel_all("a")
    assert list(scheduler.sequences) == [("b", 1)]


def test_a_group_has_the_lowest_limits_of_its_ranks():
    group = combine(
        [Capabilities(num_blocks=10, max_seq_len=100), Capabilities(num_blocks=7, max_seq_len=112)]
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
