"""Tenants share slots, blocks, time and the queue by weight."""

import itertools
import random
from collections import Counter

import pytest

from benchmarks.support.simulator import Arrival, Simulation
from nanoserve.bench.workloads import Job
from nanoserve.protos.scheduler_pb2 import Ending
from tests.support.harness import B, Harness

LONG = 200  # tokens, which no test waits for


def key(name, weight=1, **fields):
    return {"share": {"tenant": name, "weight": weight, **fields}, "cache_salt": name}


def adapter(name):
    return {"variant": {"adapter": name, "adapter_digest": name}}


def run(harness, steps):
    for _ in range(steps):
        harness.step()


def slots_held(harness):
    return Counter(each.tenant.removeprefix("key ") for each in harness.scheduler.running)


def fill(harness, count, **fields):
    return [harness.add([i % 50], max_tokens=LONG, **fields) for i in range(count)]


@pytest.mark.parametrize("priority", [0, -(2**31)])
@pytest.mark.parametrize("policy", ["priority", "fcfs", "deadline", "shortest"])
def test_a_key_that_holds_every_slot_does_not_keep_another_waiting(policy, priority):
    harness = Harness(num_blocks=512, in_flight=1, policy=policy)
    fill(harness, 20, priority=priority, **key("a"))
    run(harness, 3)
    assert slots_held(harness) == {"a": 8}, "nothing is idle while one key has work"
    polite = harness.add([1, 2, 3], max_tokens=1, priority=5, **key("b"))
    run(harness, 1)
    assert harness.outputs[polite]
    run(harness, 1)
    assert slots_held(harness) == {"a": 8}
    assert harness.scheduler.num_preemptions == 1


def test_slots_go_by_weight_and_what_one_key_leaves_goes_to_the_others():
    harness = Harness(num_blocks=2048, slots=17)
    fill(harness, 20, **key("a"))
    run(harness, 3)
    fill(harness, 1, **key("idle", weight=100))
    fill(harness, 20, **key("b", weight=3))
    run(harness, 5)
    assert slots_held(harness) == {"a": 4, "b": 12, "idle": 1}
    run(harness, 20)
    assert harness.scheduler.num_preemptions == 13, "once it is fair, nobody is preempted"


def test_a_key_that_holds_every_block_does_not_keep_another_waiting():
    harness = Harness(num_blocks=20, in_flight=1, budget=128)
    for token in range(8):
        harness.add([token] * (4 * B + 1), max_tokens=B - 1, **key("a"))
    run(harness, 1)
    assert harness.blocks.pool.num_free_blocks == 0
    polite = harness.add([1] * 6 * B, max_tokens=1, **key("b"))
    run(harness, 1)
    assert harness.outputs[polite]
    harness.finish()


def test_a_full_cache_preempts_the_key_that_holds_most_even_if_it_came_first():
    harness = Harness(num_blocks=12, in_flight=1)
    for token in range(3):
        harness.add([token], max_tokens=5 * B, priority=-9, **key("a"))
    polite = harness.add([1], max_tokens=5 * B, **key("b"))
    run(harness, 5 * B)
    assert harness.scheduler.num_preemptions
    assert polite in harness.endings
    harness.finish()


def test_a_prompt_that_many_choices_share_counts_once():
    harness = Harness(num_blocks=40)
    for seed in range(4):
        harness.add([1] * (10 * B + 1), max_tokens=B - 1, seed=seed, **key("a"))
    run(harness, 2)
    assert harness.blocks.pool.num_held_blocks["key a"] == 10 + 4


def test_a_request_larger_than_its_share_gets_a_turn():
    harness = Harness(num_blocks=20, in_flight=1, budget=128)
    harness.add([1], max_tokens=2 * B, **key("b"))
    run(harness, 1)
    large = harness.add([2] * 18 * B, max_tokens=2 * B, **key("a"))
    while large not in harness.endings:  # a step is a second
        harness.add([3] * B, max_tokens=3, **key("b"))
        harness.step()
        assert harness.now < 45
    assert harness.now > 30
    harness.finish()


def test_with_more_keys_than_slots_each_gets_a_turn():
    harness = Harness(num_blocks=512, slots=1, in_flight=1)
    harness.add([1], max_tokens=2000, **key("a"))
    run(harness, 1)
    waiting = harness.add([2], **key("b"))
    run(harness, 40)
    assert harness.endings == {waiting: Ending.ENDING_LENGTH}


def test_a_key_that_holds_every_lora_slot_gives_one_up():
    harness = Harness(num_blocks=512, max_loras=2, in_flight=1)
    fill(harness, 3, **adapter("x"), **key("a"))
    fill(harness, 1, **adapter("y"), **key("a"))
    run(harness, 2)
    polite = harness.add([1], **adapter("z"), **key("b"))
    second = harness.add([1], **adapter("w"), **key("b"))
    run(harness, 1)
    assert harness.outputs[polite]
    assert not harness.outputs[second]
    assert harness.scheduler.num_preemptions == 1


@pytest.mark.parametrize(
    ("may_outrank", "priority", "held"),
    [(False, -1, {"a": 4, "b": 4}), (True, 0, {"a": 4, "b": 4}), (True, -1, {"outranking": 8})],
)
def test_a_priority_outranks_other_keys_only_where_that_is_allowed(may_outrank, priority, held):
    harness = Harness(num_blocks=512)
    fill(harness, 8, **key("a"))
    run(harness, 2)
    fill(harness, 8, priority=priority, **key("b", may_outrank=may_outrank))
    run(harness, 4)
    assert slots_held(harness) == held


def test_a_priority_still_displaces_within_its_key():
    harness = Harness(num_blocks=512, slots=4, in_flight=1)
    fill(harness, 2, priority=9, **key("a"))
    usual = fill(harness, 2, **key("b"))
    run(harness, 2)
    urgent = harness.add([1], priority=-1, **key("b"))
    run(harness, 1)
    assert harness.outputs[urgent]
    assert [each.id for each in harness.scheduler.waiting] == usual[-1:]


def test_a_full_queue_sheds_from_the_key_that_has_most_of_it_for_its_weight():
    harness = Harness(max_waiting=8)
    fill(harness, 20, priority=-5, **key("a"))
    fill(harness, 20, **key("b", weight=3))
    assert Counter(each.tenant for each in harness.scheduler.waiting) == {"key a": 2, "key b": 6}
    assert set(harness.endings.values()) == {Ending.ENDING_QUEUE_FULL}


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf")])
def test_an_impossible_weight_is_refused(weight):
    harness = Harness()
    request = harness.add([1], **key("a", weight))
    assert harness.endings == {request: Ending.ENDING_INVALID}


def arrivals(tenant, weight, count, prompt_tokens, output_tokens, at=0, **fields):
    rng = random.Random(f"{tenant} {at}")
    jobs = [Job(rng.choices(range(9999), k=prompt_tokens), output_tokens) for _ in range(count)]
    return [Arrival(at, job, tenant=tenant, weight=weight, **fields) for job in jobs]


def tokens_computed(simulation, traffic, num_steps, after_seconds=20):
    """The tokens of each tenant in some steps. No tenant may run out of work in them."""
    computed = Counter()
    scheduler = simulation.engine.scheduler
    plan = scheduler.plan

    def count_and_plan(now, may_poll):
        step = plan(now, may_poll)
        for chunk in step.chunks if step else ():
            computed[chunk.sequence.tenant.removeprefix("key ")] += chunk.end - chunk.start
        return step

    steps = simulation.steps(traffic)
    while simulation.now < after_seconds:
        next(steps)
    scheduler.plan = count_and_plan
    list(itertools.islice(steps, num_steps))
    assert len({each.tenant for each in scheduler.sequences.values()}) == len(computed)
    return computed


@pytest.mark.parametrize(
    ("light", "heavy", "slots"),
    [
        ((150, 8, 60), (400, 8, 60), 16),
        ((300, 200, 1), (600, 200, 1), 256),
        ((20, 2000, 1), (40, 2000, 1), 256),
        ((40, 8, 400), (40, 8, 400), 256),
        ((250, 8, 400), (600, 200, 1), 256),
    ],
    ids=["few-slots", "prompts", "long-prompts", "decodes-with-slots-to-spare", "one-of-each"],
)
def test_two_saturating_keys_get_tokens_by_weight(light, heavy, slots):
    traffic = arrivals("light", 1, *light) + arrivals("heavy", 3, *heavy)
    computed = tokens_computed(Simulation(max_num_seqs=slots), traffic, num_steps=200)
    assert computed["heavy"] / computed["light"] == pytest.approx(3, rel=0.1)


def test_a_key_saves_up_nothing_while_it_asks_for_little():
    traffic = arrivals("a", 1, 1, 8, 4000) + arrivals("b", 1, 40, 2000, 1)
    traffic += arrivals("a", 1, 10, 2000, 1, at=60)
    computed = tokens_computed(Simulation(), traffic, num_steps=100, after_seconds=60)
    assert computed["a"] / computed["b"] == pytest.approx(1, rel=0.15)


def test_a_few_streams_never_sit_out_a_step():
    [stream] = arrivals("light", 1, 1, 8, 100)
    traffic = [stream, *arrivals("light", 1, 2, 4000, 1), *arrivals("heavy", 9, 9, 4000, 1)]
    steps = Simulation().steps(traffic)
    while not stream.token_seconds:
        next(steps)
    list(itertools.islice(steps, 50))
    assert len(stream.token_seconds) == 51


def test_first_token_targets_do_not_hold_back_another_key():
    def seconds_for_a_prompt(target):
        [prompt] = arrivals("b", 1, 1, 3000, 1, at=1)
        traffic = [prompt]
        for tick in range(300):
            traffic += arrivals("a", 1, 1, 2, 1, at=tick / 10, target_seconds=target)
        Simulation().run(sorted(traffic, key=lambda each: each.at))
        return prompt.first_token_seconds

    assert seconds_for_a_prompt(0.4) < 1.05 * seconds_for_a_prompt(0)


def test_a_key_pays_for_its_prompt_logprobs():
    harness = Harness(num_blocks=1024, budget=8, in_flight=1, prompt_logprob_work=2)
    harness.add([1] * 999, prompt_logprobs=0, **key("a"))
    harness.add([2] * 999, **key("b"))
    for _ in range(40):
        harness.scheduler.plan()
    assert [each.num_scheduled for each in harness.scheduler.running] == [80, 240]


def test_a_freed_slot_goes_to_the_key_that_has_waited_longest():
    harness = Harness(slots=1, in_flight=1)
    for name in "abc":
        for _ in range(5):
            harness.add([1], max_tokens=2, **key(name))
    run(harness, 6)
    assert list(harness.endings) == [0, 5, 10]


def test_a_key_with_streams_on_the_base_model_still_gets_the_only_lora_slot():
    harness = Harness(num_blocks=512, max_loras=1, in_flight=1)
    fill(harness, 1, **adapter("x"), **key("a"))
    fill(harness, 1, **key("b"))
    run(harness, 2)
    waiting = harness.add([1], **adapter("y"), **key("b"))
    run(harness, 40)
    assert harness.endings == {waiting: Ending.ENDING_LENGTH}
    assert harness.scheduler.num_preemptions == 1


def test_small_inputs_that_fill_each_steps_rest_do_not_erase_what_a_key_is_owed():
    harness = Harness(num_blocks=512, slots=64, budget=16, pooled_size=2, needs_whole_prompts=True)
    for name, weight, length, count in ("a", 3, 12, 30), ("b", 3, 12, 30), ("c", 1, 4, 60):
        for _ in range(count):
            harness.add([1] * length, **key(name, weight))
    run(harness, 20)
    ended = Counter(harness.submissions[each].share.tenant for each in harness.endings)
    assert ended["a"] == pytest.approx(ended["b"], abs=1)


def test_a_batch_that_sits_out_leaves_a_pipelines_steps_to_the_other_streams():
    timings = {"read_seconds": 0.1, "token_seconds": 0.1}
    harness = Harness(2048, slots=32, budget=32, pipeline_parallel_size=2, step_timings=timings)
    fill(harness, 20, **key("a"))
    run(harness, 30)
    [stream] = fill(harness, 1, **key("b", weight=9))
    run(harness, 4)
    harness.add([2] * 500, **key("c", weight=9))
    num_before = len(harness.outputs[stream])
    run(harness, 40)
    assert len(harness.outputs[stream]) - num_before >= 18


def test_a_key_cannot_keep_protection_by_holding_back_the_request_that_has_it():
    harness = Harness(num_blocks=60, in_flight=1, budget=8)
    polite = harness.add([1] * 8 * B, max_tokens=LONG, **key("b"))
    run(harness, 1)
    large = harness.add([2] * 54 * B, max_tokens=1, **key("a"))
    run(harness, 32)
    assert [each.id for each in harness.scheduler.running] == [large]
    num_before = len(harness.outputs[polite])
    for token in range(40):
        harness.add([token] * B, max_tokens=1, priority=-9, **key("a"))
        harness.step()
    assert len(harness.outputs[polite]) > num_before
