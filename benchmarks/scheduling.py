"""What batching, paging and the policies gain in seeded simulations, and what planning costs."""

import argparse
import random
import statistics
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.support.simulator import Arrival, Simulation
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job
from nanoserve.protos.worker_pb2 import StepResult

# The bars of one chart, by their labels.
Bars = dict[str, float]

_URGENT_EVERY = 20  # requests
_NUM_DECODING = 256  # sequences in each step whose planning is timed
_STEPS_PER_ROUND = 32


def _random_prompt(rng: random.Random) -> list[int]:
    return rng.choices(range(100, 10_000), k=rng.randint(32, 256))


def _seconds_to_run(jobs: list[Job]) -> float:
    """The simulated time for jobs that all arrive at once."""
    return Simulation().run(Arrival(0, job) for job in jobs).now


def batching(num_requests: int) -> Bars:
    """Output tokens/s, for outputs of log-normal length with median 128 and sigma 1."""
    rng = random.Random(0)
    jobs = []
    for _ in range(num_requests):
        output_tokens = min(1 + int(128 * rng.lognormvariate(0, 1)), 7000)
        jobs.append(Job(_random_prompt(rng), output_tokens))

    static_seconds = 0.0
    dropping_seconds = 0.0
    for first in range(0, num_requests, MAX_IN_FLIGHT):
        batch = jobs[first : first + MAX_IN_FLIGHT]
        longest = max(job.output_tokens for job in batch)
        static_seconds += _seconds_to_run([replace(job, output_tokens=longest) for job in batch])
        dropping_seconds += _seconds_to_run(batch)

    num_tokens = sum(job.output_tokens for job in jobs)
    return {
        "static": num_tokens / static_seconds,
        "static, ended\nrows dropped": num_tokens / dropping_seconds,
        "continuous": num_tokens / _seconds_to_run(jobs),
    }


def paging(num_requests: int) -> Bars:
    """The percentage of allocated KV slots that hold a live token, averaged over time."""
    simulation = Simulation(max_num_seqs=256, max_num_batched_tokens=8192)
    running = simulation.engine.scheduler.running
    blocks = simulation.engine.scheduler.blocks
    jobs = SHAPES["gpu"].make_workload(0).jobs[:num_requests]

    # All four are in tokens times seconds.
    live = 0.0
    paged = 0.0
    own_length = 0.0
    fixed_length = 0.0
    previous_time = 0.0
    for _ in simulation.steps(Arrival(0, job) for job in jobs):
        seconds = simulation.now - previous_time
        previous_time = simulation.now
        live += seconds * sum(sequence.num_scheduled for sequence in running)
        paged += seconds * blocks.num_used_blocks * blocks.block_size
        own_length += seconds * sum(sequence.options.max_length for sequence in running)
        fixed_length += seconds * 2048 * len(running)
    return {
        "2,048\nreserved": 100 * live / fixed_length,
        "its own length\nreserved": 100 * live / own_length,
        "paged": 100 * live / paged,
    }


def poisson_traffic(num_requests: int, load: float) -> list[Arrival]:
    """Requests with the lengths of `mixed`, which arrive at `load` times the engine's capacity."""
    rng = random.Random(0)
    jobs = [Job(_random_prompt(rng), rng.randint(32, 256)) for _ in range(num_requests)]
    requests_per_second = load * num_requests / _seconds_to_run(jobs)
    arrivals = []
    at = 0.0
    for job in jobs:
        at += rng.expovariate(requests_per_second)
        arrivals.append(Arrival(at, job))
    return arrivals


def urgency(num_requests: int) -> tuple[Bars, list[float]]:
    """The median seconds to an urgent request's first token, at twice the engine's capacity.

    It also returns each urgent request's slowdown under `priority`. That is its time to the first
    token, less the steps that were already in flight, divided by its time on an idle server.
    """
    traffic = poisson_traffic(num_requests, load=2)
    for arrival in traffic[::_URGENT_EVERY]:
        arrival.priority = -100

    urgent = {"idle": [Arrival(0, arrival.job) for arrival in traffic[::_URGENT_EVERY]]}
    for arrival in urgent["idle"]:
        Simulation().run([arrival])
    for policy in "fcfs", "priority":
        arrivals = [replace(arrival) for arrival in traffic]
        Simulation(policy).run(arrivals)
        urgent[policy] = arrivals[::_URGENT_EVERY]

    medians = {}
    for name, arrivals in urgent.items():
        medians[name] = statistics.median(arrival.first_token_seconds for arrival in arrivals)
    slowdowns = []
    for busy, idle in zip(urgent["priority"], urgent["idle"], strict=True):
        own_seconds = busy.first_token_seconds - busy.in_flight_seconds
        slowdowns.append(own_seconds / idle.first_token_seconds)
    return medians, slowdowns


def targets(num_requests: int) -> Bars:
    """The percentage of first-token targets that are met. Each is 2, 5 or 20 seconds."""
    bars = {}
    for load in 0.9, 1.5:
        rng = random.Random(1)
        traffic = poisson_traffic(num_requests, load)
        for arrival in traffic:
            arrival.target_seconds = rng.choice([2, 5, 20])
        for policy in "fcfs", "deadline":
            arrivals = [replace(arrival) for arrival in traffic]
            Simulation(policy).run(arrivals)
            met = [each for each in arrivals if each.first_token_seconds <= each.target_seconds]
            bars[f"{policy}\nat {load:.0%}"] = 100 * len(met) / num_requests
    return bars


class PlanningTimer:
    """Times, in real time, a scheduler in which 256 sequences decode while others wait."""

    def __init__(self, policy: str, num_waiting: int, num_blocks: int) -> None:
        self.label = f"{policy}, {num_waiting:,} waiting, {num_blocks:,} blocks"
        self.milliseconds_per_step: list[float] = []  # one for each round
        self._simulation = Simulation(policy, max_num_seqs=_NUM_DECODING, num_blocks=num_blocks)

        rng = random.Random(0)
        jobs = [Job(_random_prompt(rng), 1000) for _ in range(_NUM_DECODING + num_waiting)]
        running = self._simulation.engine.scheduler.running
        for _ in self._simulation.steps(Arrival(0, job) for job in jobs):
            is_full = len(running) == _NUM_DECODING
            if is_full and all(sequence.report.first_token_at for sequence in running):
                break

    def run_round(self) -> None:
        scheduler = self._simulation.engine.scheduler
        now = self._simulation.now
        result = StepResult(token_ids=[1] * _NUM_DECODING)
        start = time.perf_counter()
        for _ in range(_STEPS_PER_ROUND):
            scheduler.expire(now)
            step = scheduler.plan(now)
            assert step is not None
            updates = scheduler.commit(step, result, now)
            assert len(updates) == _NUM_DECODING
        seconds = time.perf_counter() - start
        self.milliseconds_per_step.append(1000 * seconds / _STEPS_PER_ROUND)


def print_planning_times(quick: bool) -> None:
    # Each case is a number of waiting sequences, and a number of blocks.
    cases = [(100, 2**14)] if quick else [(0, 2**14), (10_000, 2**14), (10_000, 2**20)]
    timers = []
    for policy in "priority", "shortest":
        for num_waiting, num_blocks in cases:
            timers.append(PlanningTimer(policy, num_waiting, num_blocks))
    # The cases take turns, so that a drift in the machine's speed affects them all alike.
    for _ in range(2 if quick else 15):
        for timer in timers:
            timer.run_round()
    for timer in timers:
        print(f"{timer.label}: {statistics.median(timer.milliseconds_per_step):.2f} ms a step")


def plot(charts: dict[str, Bars], path: Path) -> None:
    from matplotlib import pyplot

    # Without a fixed salt and date, an SVG would change in every run.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    metadata = {"Date": None} if path.suffix == ".svg" else None
    figure, grid = pyplot.subplots(2, 2, figsize=(8, 5), layout="constrained")
    for axes, (title, bars) in zip(grid.flat, charts.items(), strict=True):
        axes.bar_label(axes.bar(list(bars), list(bars.values())), fmt="%.1f")
        axes.set(title=title, yticks=[], ylim=(0, 1.15 * max(bars.values())))
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(path, metadata=metadata)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plot", type=Path, help="default: docs/scheduling.svg, or no plot with --quick"
    )
    parser.add_argument("--quick", action="store_true", help="only check that the benchmark runs")
    arguments = parser.parse_args()
    quick = arguments.quick

    first_tokens, slowdowns = urgency(40 if quick else 1000)
    charts = {
        "Output tokens/s": batching(40 if quick else 1024),
        "KV slots that hold a live token, %": paging(8 if quick else 256),
        "Urgent first token at 200% load, s": first_tokens,
        "First-token targets met, %": targets(40 if quick else 1000),
    }
    for title, bars in charts.items():
        print(title, {label.replace("\n", " "): round(value, 2) for label, value in bars.items()})
    median = statistics.median(slowdowns)
    worst = max(slowdowns)
    print(f"urgent, less the steps in flight: {median:.2f} times idle; {worst:.2f} at worst")
    if arguments.plot or not quick:
        plot(charts, arguments.plot or Path("docs/scheduling.svg"))
    print_planning_times(quick)


if __name__ == "__main__":
    main()
