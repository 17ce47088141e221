"""The built-in policies, users' own, and the bounds that the simulator shows."""

import re

import pytest

from benchmarks import scheduling
from nanoserve import LLM, Client, LLMEngine, NanoserveError, SchedulingPolicy
from nanoserve.protos.scheduler_pb2 import Ending
from tests.support.harness import B, Harness
from tests.support.local import ROOT, answers_despite_failures, greedy
from tests.support.servers import serve

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/scheduling.md").read_text(), re.DOTALL)[1]


def started(harness, *requests, steps=3):
    """Adds the requests, each a prompt and its fields, and runs some steps."""
    for prompt, fields in requests:
        harness.add(prompt, **fields)
    for _ in range(steps):
        harness.step()
    return harness


def test_fcfs_goes_by_arrival_alone():
    harness = Harness(slots=1, policy="fcfs")
    requests = [harness.add([9 - i] * (9 - i), priority=-i) for i in range(4)]
    harness.finish()
    assert list(harness.endings) == requests


@pytest.mark.parametrize("limits", [{"slots": 2}, {"num_blocks": 6}], ids=str)
@pytest.mark.parametrize(("priority", "victims"), [(0, [1]), (1, [1]), (2, []), (3, [])])
def test_only_a_strictly_higher_priority_displaces(limits, priority, victims):
    running = [([i] * 2 * B, {"max_tokens": B + 1, "priority": i}) for i in (1, 2)]
    harness = started(Harness(in_flight=1, **limits), *running)
    newcomer = harness.add([7], priority=priority)
    harness.step()
    assert [each.id for each in harness.scheduler.waiting if each.id != newcomer] == victims
    assert bool(harness.outputs[newcomer]) == bool(victims)
    harness.finish()


def test_nobody_is_displaced_if_that_would_not_make_room():
    running = [([1] * 3 * B, {"max_tokens": B}), ([2], {"max_tokens": B, "priority": 5})]
    harness = started(Harness(num_blocks=5, in_flight=1), *running, steps=2)
    harness.add([3] * 2 * B)
    harness.finish()
    assert harness.scheduler.num_preemptions == 0


def test_a_full_pool_preempts_the_least_urgent():
    harness = started(Harness(num_blocks=4), ([1], {"max_tokens": 3 * B, "priority": 1}), steps=1)
    urgent = harness.add([2], max_tokens=3 * B)
    harness.finish()
    assert list(harness.endings) == [urgent, 0]


def test_an_urgent_prompt_passes_a_long_one_and_has_its_step_to_itself():
    harness = started(Harness(budget=8, in_flight=1), (range(100), {}))
    urgent = harness.add([1, 2, 3], priority=-1)
    harness.step()
    assert harness.outputs[urgent]
    assert list(harness.worker.plans[-1].token_counts) == [3]
    harness.finish()


@pytest.mark.parametrize("length", [3, 20])
def test_decodes_go_on_in_the_step_of_an_urgent_prompt(length):
    harness = started(Harness(in_flight=1), *[([i], {"max_tokens": 9}) for i in range(3)])
    harness.add([7] * length, priority=-1)
    harness.step()
    assert list(harness.worker.plans[-1].token_counts) == [1, 1, 1, length]
    harness.finish()


@pytest.mark.parametrize(("policy", "fields"), [("priority", {"priority": 1}), ("shortest", {})])
def test_no_request_starves(policy, fields):
    harness = Harness(slots=1, policy=policy, num_blocks=256, in_flight=1)
    patient = harness.add([1] * 600, max_tokens=9, **fields)
    while patient not in harness.endings:  # a step is a second, and brings an easier request
        harness.add([2], max_tokens=1)
        harness.step()
        assert harness.now < 100
    assert harness.now > 55


def test_shortest_goes_by_what_is_not_cached_and_follows_the_cache():
    harness = Harness(slots=1, policy="shortest")
    shared = list(range(6 * B))
    prompts = [*shared, 1, 1], [9] * (6 * B + 1), shared, [8] * B, [*shared, 2, 2, 2]
    requests = [harness.add(prompt, max_tokens=9) for prompt in prompts]
    harness.finish()
    assert list(harness.endings) == [requests[i] for i in (3, 2, 0, 4, 1)]


def test_deadline_goes_by_slack_and_refuses_before_the_target_passes():
    harness = Harness(slots=1, policy="deadline", budget=16, in_flight=1, num_blocks=128)
    collect = harness.worker.collect

    def collect_slowly():
        harness.now += len(harness.worker.plans[-1].token_ids) / 16
        return collect()

    harness.worker.collect = collect_slowly
    harness.run([1], max_tokens=1)
    harness.run(range(32), max_tokens=1)  # it learns that 16 tokens take a second
    hopeless = harness.add([1] * 160, first_token_seconds=9)
    assert harness.endings[hopeless] == Ending.ENDING_REFUSED_BY_POLICY
    free = harness.add([2], max_tokens=1)
    short = harness.add([3], max_tokens=1, first_token_seconds=45)
    long = harness.add([4] * 160, max_tokens=1, first_token_seconds=50)
    retry = harness.add([5] * 160, max_tokens=1, first_token_seconds=1, is_retry=True)
    crowded_out = harness.add([6] * 160, first_token_seconds=15)
    due = harness.now + 15
    while crowded_out not in harness.endings:
        harness.step()
    assert harness.now < due
    harness.finish()
    assert list(harness.endings)[3:] == [crowded_out, retry, long, short, free]


def test_a_target_is_not_refused_because_small_steps_have_a_fixed_cost():
    harness = Harness(policy="deadline", budget=512, in_flight=1)
    collect = harness.worker.collect

    def collect_a_second_later():  # whatever the step holds
        harness.now += 1
        return collect()

    harness.worker.collect = collect_a_second_later
    for token in range(5):
        harness.run([token] * 16, max_tokens=1)
    assert harness.outputs[harness.run([9] * 200, first_token_seconds=3)]


def test_later_prompts_do_not_make_a_request_miss_its_target():
    harness = Harness(policy="fcfs", budget=256, in_flight=1, num_blocks=256)
    collect = harness.worker.collect

    def collect_slowly():
        harness.now += len(harness.worker.plans[-1].token_ids) / 16
        return collect()

    harness.worker.collect = collect_slowly
    harness.run([1], max_tokens=1)
    harness.run(range(32), max_tokens=1)  # it learns that 16 tokens take a second
    due = harness.now + 5
    with_target = harness.add([2] * 16, first_token_seconds=5)
    harness.add([3] * 200)
    harness.step()
    assert harness.outputs[with_target]
    assert due - 0.5 < harness.now <= due, "the later prompt fills the time that is to spare"
    harness.finish()


def test_a_late_request_is_refused_even_behind_one_without_a_target():
    harness = Harness(slots=1, policy="deadline")
    started(harness, ([1], {"max_tokens": 200}), ([2], {}), steps=70)
    late = harness.add([3], first_token_seconds=2)
    assert started(harness).endings == {late: Ending.ENDING_REFUSED_BY_POLICY}


def adapter(name):
    return {"variant": {"adapter": name, "adapter_digest": name}}


@pytest.mark.parametrize(
    ("limits", "before", "just_before"),
    [
        ({"budget": 16}, [([2] * 100, {"priority": 9})], [([4] * 140, {"priority": 1})]),
        ({"budget": 2}, [([i], {"priority": 9, "max_tokens": 99}) for i in (5, 6)], []),
        (
            {"slots": 2, "max_loras": 1},
            [([i], {"priority": 9, "max_tokens": 99, **adapter("a")}) for i in (5, 6)],
            [([7], adapter("b"))],
        ),
    ],
    ids=["a-shared-prefix", "a-full-budget", "a-waiting-adapter"],
)
def test_nothing_of_lower_priority_holds_up_an_urgent_request(limits, before, just_before):
    harness = started(Harness(in_flight=1, num_blocks=128, **limits), *before, steps=1)
    started(harness, *just_before, steps=0)
    urgent = harness.add([2] * 41)
    started(harness, steps=41 // (limits.get("budget", 64) - 1) + 2)
    assert harness.outputs[urgent]
    harness.finish()


def test_short_urgent_prompts_do_not_stop_the_decodes():
    harness = started(Harness(in_flight=1), *[([i], {"max_tokens": 40}) for i in range(4)])
    for token in range(20):
        started(harness, ([token], {"priority": -1, "max_tokens": 1}), steps=1)
    assert len(harness.outputs[0]) >= 3 + 10


def test_a_pipeline_takes_decodes_in_turns_and_prompts_in_small_chunks():
    harness = Harness(in_flight=3, pipeline_parallel_size=2, budget=64)
    started(harness, *[([i], {"max_tokens": 40}) for i in range(6)], steps=6)
    harness.add(range(20))
    started(harness, steps=8)
    plans = harness.worker.plans[-6:]
    assert all(len(plan.token_ids) <= 4 + 4 for plan in plans)
    streams = [set(plan.slots) & set(range(6)) for plan in plans]
    assert all(
        len(a | b | c) == 6 for a, b, c in zip(streams, streams[1:], streams[2:], strict=False)
    )
    harness.finish()


def test_the_example_in_the_docs(tiny_model):
    names = {}
    exec(EXAMPLE.replace('"HuggingFaceTB/SmolLM2-360M-Instruct"', repr(tiny_model)), names)
    with LLMEngine(tiny_model, scheduling_policy=names["Strict"], max_num_seqs=1) as engine:
        slow = engine.add_request("a", greedy(5), priority=3)
        engine.step()
        later, urgent = (engine.add_request("b", greedy(2), priority=p) for p in (4, 1))
        pieces = [piece for _ in range(8) for piece in engine.step()]
    assert [each.request_id for each in pieces if each.finish_reason] == [urgent, slow, later]


def test_a_server_takes_a_policy_by_name_and_survives_its_faults(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from nanoserve import SchedulingPolicy\n"
        "class Picky(SchedulingPolicy):\n"
        "    def key(self, request): return 1 / request.priority\n"
        "    def refuses(self, request): return request.first_token_due is not None\n"
    )
    flags = "--scheduling-policy", "mine:Picky"
    with (
        serve(tiny_model, *flags, cwd=tmp_path) as server,
        Client(server.address) as client,
    ):
        assert len(client.generate("a", greedy(3)).token_ids) == 3
        server.wait_for_log("scheduling policy Picky.key failed")
        with pytest.raises(NanoserveError) as refusal:
            client.generate("a", greedy(3, n=3), first_token_target_ms=5)
        assert refusal.value.reason == "DECLINED"
        assert len(client.generate("a", greedy(3), priority=1).token_ids) == 3


def test_a_refusal_in_process_ends_only_its_request(tiny_model):
    class OnlyShort(SchedulingPolicy):
        def refuses(self, request):
            return request.prompt_tokens > 2

    llm = LLM(tiny_model, scheduling_policy=OnlyShort)
    refused, served = answers_despite_failures(llm.generate, [[1, 2, 3], [1]], greedy(2, n=2))
    assert (refused.error.reason, served.error, len(served.token_ids)) == ("DECLINED", None, 2)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("priorty", "did you mean priority"),
        ("no_such_module:Policy", "No module named 'no_such_module'"),
        ("json:loads", "not a subclass of SchedulingPolicy"),
        (dict, "not a subclass of SchedulingPolicy"),
    ],
)
def test_a_bad_policy_is_refused_before_the_model_is_looked_at(policy, message):
    with pytest.raises(NanoserveError, match=message):
        LLM("no such model", scheduling_policy=policy)


@pytest.mark.slow
def test_the_simulated_gains():
    batching = scheduling.batching(256)
    paging = scheduling.paging(32)
    assert batching["continuous"] > 3 * batching["static"]
    assert paging["paged"] > 95
    first_tokens, slowdowns = scheduling.urgency(200)
    assert max(slowdowns) < 2
    assert first_tokens["fcfs"] > 10 * first_tokens["priority"]
    *_, fcfs, deadline = scheduling.targets(200).values()
    assert deadline > 2 * fcfs
