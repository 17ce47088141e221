"""What a long prompt costs other requests under the default settings, in simulated time."""

import math
import random
from dataclasses import astuple
from itertools import pairwise

import pytest

from benchmarks.support.simulator import Arrival, SimulatedMachine, Simulation
from nanoserve.bench.workloads import SHAPES, Job
from tests.support.harness import Harness

DECODE_SECONDS = SimulatedMachine().weight_read_seconds


def request(at, prompt_tokens, output_tokens=1, **fields):
    prompt = random.Random(f"{at} {prompt_tokens}").choices(range(9999), k=prompt_tokens)
    return Arrival(at, Job(prompt, output_tokens), **fields)


@pytest.fixture(scope="module")
def seconds_alone():
    return Simulation(max_gap_ms=math.inf).run([request(0, 8000)]).now


@pytest.mark.parametrize("slowness", [0.2, 1, 20])
def test_gaps_stay_within_a_multiple_of_a_decode_step(slowness, seconds_alone):
    machine = SimulatedMachine(*(slowness * each for each in astuple(SimulatedMachine())))
    stream = request(0, 8, 300)
    long = request(0, 8000)
    Simulation(machine=machine).run([stream, long])
    gaps = [later - earlier for earlier, later in pairwise(stream.token_seconds)]
    assert max(gaps) / slowness < 20 * DECODE_SECONDS
    assert long.first_token_seconds / slowness < 1.15 * seconds_alone


@pytest.mark.parametrize("policy", ["priority", "fcfs", "deadline", "shortest"])
def test_short_prompts_pass_a_long_one_even_on_a_new_server(policy, seconds_alone):
    long = request(0, 8000)
    shorts = [request(at, 30) for at in (0.2, 3, 10, 30, 55)]
    Simulation(policy).run([long, request(0.1, 7000), *shorts])
    assert max(short.first_token_seconds for short in shorts) < 60 * DECODE_SECONDS


def test_a_prompt_that_is_alone_loses_little(seconds_alone):
    assert Simulation().run([request(0, 8000)]).now < 1.05 * seconds_alone


def test_endless_short_prompts_do_not_starve_a_long_one(seconds_alone):
    long = request(0, 8000)
    for _ in Simulation().steps([long, *(request(1 + i / 2, 200) for i in range(500))]):
        if long.token_seconds:
            break
    assert 1.8 * seconds_alone < long.first_token_seconds < 2.2 * seconds_alone


@pytest.mark.parametrize("fields", [{"priority": -1}, {"target_seconds": 100}], ids=str)
def test_an_urgent_long_prompt_is_not_passed(fields):
    long = request(0, 2000, **fields)
    short = request(1, 30)
    Simulation().run([long, short])
    assert short.at + short.first_token_seconds >= long.first_token_seconds


def test_the_next_turn_of_a_long_chat_is_short():
    harness = Harness(num_blocks=256, budget=16, in_flight=1)
    harness.run(range(200))
    long = harness.add([7] * 300)
    harness.step()
    next_turn = harness.add([*range(200), 1, 2, 3])
    harness.step()
    assert harness.outputs[next_turn]
    assert not harness.outputs[long]
    harness.finish()


def test_one_stall_of_the_scheduler_does_not_shrink_every_later_chunk():
    class Stalling(Simulation):
        """Reads the first result after 0.2 s a second late."""

        def collect(self):
            asked_at = self.now
            result = super().collect()
            self.now = max(self.now, asked_at + 1e-4) + (asked_at < 0.2 <= self.now)
            return result

    def num_steps(simulation):
        return len(list(simulation.steps([request(0, 8, 20), request(9, 4000)])))

    assert num_steps(Stalling()) == num_steps(Simulation())


def test_mixed_keeps_its_throughput():
    jobs = SHAPES["mixed"].make_workload(0).jobs
    free, paced = (
        Simulation(max_gap_ms=gap).run(Arrival(0, job) for job in jobs).now
        for gap in (math.inf, None)
    )
    assert free / paced > 0.99


def test_a_large_fixed_cost_does_not_stop_a_prompt():
    """A mixture of experts reads all its weights for a chunk, and few of them for one token."""

    class Experts(SimulatedMachine):
        def step_seconds(self, sizes):
            return 0.01 if sizes.num_tokens <= 2 else 0.2 + 0.001 * sizes.num_tokens

    long = request(0, 2000)
    Simulation(machine=Experts()).run([request(0, 1, 100), long])
    assert long.first_token_seconds < 12
