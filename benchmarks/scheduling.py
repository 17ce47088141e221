"""What batching, paging and the policies gain, in seeded simulations; and what planning costs."""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

from benchmarks.simulator import Arrival, Simulation
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job
from nanoserve.protos.worker_pb2 import StepResult

Bars = dict[str, float]


def _prompt(rng: random.Random, low: int = 32, high: int = 256) -> list[int]:
    return rng.choices(range(100, 10_000), k=rng.randint(low, high))


def batching(count: int) -> Bars:
    """Tokens/s, with outputs of a log-normal length: median 128, sigma 1."""
    rng = random.Random(0)
    lengths = (min(1 + int(128 * rng.lognormvariate(0, 1)), 7000) for _ in range(count))
    jobs = [Job(_prompt(rng), length) for length in lengths]
    batches = [jobs[first : first + MAX_IN_FLIGHT] for first in range(0, count, MAX_IN_FLIGHT)]
    padded = [
        [replace(j, output_tokens=max(k.output_tokens for k in b)) for j in b] for b in batches
    ]
    ways = {"static": padded, "static, ended\nrows dropped": batches, "continuous": [jobs]}
    tokens = sum(job.output_tokens for job in jobs)
    return {
        name: tokens / sum(Simulation().run(Arrival(0, job) for job in own).now for own in groups)
        for name, groups in ways.items()
    }


def paging(count: int) -> Bars:
    """Percent of the allocated KV slots that hold a live token, over time."""
    simulation = Simulation(max_num_seqs=256, max_num_batched_tokens=8192)
    scheduler, last = simulation.engine.scheduler, 0.0
    live = paged = exact = longest = 0.0
    for _ in simulation.steps(Arrival(0, job) for job in SHAPES["gpu"].draw(0).jobs[:count]):
        seconds, last = simulation.now - last, simulation.now
        live += seconds * sum(each.num_scheduled for each in scheduler.running)
        paged += seconds * scheduler.blocks.num_held * scheduler.blocks.block_size
        exact += seconds * sum(each.max_length for each in scheduler.running)
        longest += seconds * 2048 * len(scheduler.running)
    allocated = {"2,048\nreserved": longest, "its own length\nreserved": exact, "paged": paged}
    return {name: 100 * live / slots for name, slots in allocated.items()}


def traffic(count: int, load: float) -> list[Arrival]:
    """`mixed`'s lengths, arriving at random at `load` times what the engine can do."""
    rng = random.Random(0)
    jobs = [Job(_prompt(rng), rng.randint(32, 256)) for _ in range(count)]
    rate = load * count / Simulation().run(Arrival(0, job) for job in jobs).now
    return list(map(Arrival, accumulate(rng.expovariate(rate) for _ in jobs), jobs))


def urgency(count: int) -> tuple[Bars, list[float]]:
    """The median seconds to the first token of every 20th request, at twice the capacity.

    Also each one's time under `priority`, less the steps in flight, over its time when idle.
    """
    arrivals = traffic(count, load=2)
    idle = [Arrival(0, each.job) for each in arrivals[::20]]
    for each in idle:
        Simulation().run([each])
    urgent = {"idle": idle}
    for policy in "fcfs", "priority":
        own = [replace(each, priority=-100 * (i % 20 == 0)) for i, each in enumerate(arrivals)]
        Simulation(policy).run(own)
        urgent[policy] = own[::20]
    pairs = zip(urgent["priority"], idle, strict=True)
    ratios = [(busy.first_token - busy.in_flight) / alone.first_token for busy, alone in pairs]
    return {k: statistics.median(a.first_token for a in own) for k, own in urgent.items()}, ratios


def targets(count: int) -> Bars:
    """Percent of first-token targets met, which are 2, 5 or 20 seconds."""
    bars = {}
    for load in 0.9, 1.5:
        rng = random.Random(1)
        arrivals = [replace(each, target=rng.choice([2, 5, 20])) for each in traffic(count, load)]
        for policy in "fcfs", "deadline":
            Simulation(policy).run(own := [replace(each) for each in arrivals])
            bars[f"{policy}\nat {load:.0%}"] = (
                100 * sum(a.first_token <= a.target for a in own) / count
            )
    return bars


def planning(policy: str, num_waiting: int, num_blocks: int) -> Iterator[float]:
    """Real milliseconds to plan and commit a step of 256 decoding sequences."""
    rng, simulation = random.Random(0), Simulation(policy, max_num_seqs=256, num_blocks=num_blocks)
    scheduler, result = simulation.engine.scheduler, StepResult(token_ids=[1] * 256)
    for _ in simulation.steps(
        Arrival(0, Job(_prompt(rng), 1000)) for _ in range(256 + num_waiting)
    ):
        if (
            all(each.num_pending_tokens for each in scheduler.running)
            and len(scheduler.running) == 256
        ):
            break
    while True:
        start = time.perf_counter()
        for _ in range(32):
            scheduler.expire(simulation.now)
            news = scheduler.commit(scheduler.plan(simulation.now), result, simulation.now)
        assert len(news) == 256
        yield 1000 * (time.perf_counter() - start) / 32


def plot(panels: dict[str, Bars], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, grid = pyplot.subplots(2, 2, figsize=(8, 5), layout="constrained")
    for axes, (title, bars) in zip(grid.flat, panels.items(), strict=True):
        axes.bar_label(axes.bar(list(bars), list(bars.values())), fmt="%.1f")
        axes.set(title=title, yticks=[], ylim=(0, 1.15 * max(bars.values())))
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/scheduling.svg"))
    first_tokens, ratios = urgency(1000)
    panels = {
        "Output tokens/s": batching(1024),
        "KV slots that hold a live token, %": paging(256),
        "Urgent first token at 200% load, s": first_tokens,
        "First-token targets met, %": targets(1000),
    }
    for title, bars in panels.items():
        print(title, {" ".join(name.split()): round(value, 2) for name, value in bars.items()})
    middle, worst = statistics.median(ratios), max(ratios)
    print(f"urgent, less the steps in flight: {middle:.2f} times idle; {worst:.2f} at worst")
    plot(panels, parser.parse_args().plot)
    sizes = (0, 2**14), (10_000, 2**14), (10_000, 2**20)
    cases = [(policy, *own) for policy in ("priority", "shortest") for own in sizes]
    rounds = list(islice(zip(*(planning(*case) for case in cases), strict=True), 15))
    for case, times in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"(policy, waiting, blocks) {case}: {statistics.median(times):.2f} ms a step")


if __name__ == "__main__":
    main()
