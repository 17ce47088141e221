"""The A/B runner: gives several sides the same work in turns, and reports ratios of speeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import psutil
from tqdm import tqdm

from benchmarks.support.summaries import median_and_range, ratio_and_interval
from benchmarks.support.turns import TimedCall, seconds_in_turns

# The input of one round, which every side gets. It is usually a Workload.
Work = TypeVar("Work")


@dataclass(frozen=True)
class Side(Generic[Work]):
    """One way to do the work that a comparison measures."""

    name: str
    run: Callable[[Work], int]  # does a round's work, and returns the number of output tokens
    baseline: str | None = None  # the name of the side whose speed this side's is divided by
    # Sides with a process take short turns. The others run a whole round each, in their order.
    process: psutil.Process | None = None
    prepare: Callable[[Work], object] | None = None  # runs before each round, off the clock


def measure_round(sides: Sequence[Side[Work]], work: Work) -> dict[str, float]:
    """Returns each side's output tokens per second, prefill included, by the side's name."""
    num_tokens = {}

    def run(side: Side[Work]) -> None:
        num_tokens[side.name] = side.run(work)

    for side in sides:
        if side.prepare:
            side.prepare(work)
    times = seconds_in_turns([TimedCall(side.process, partial(run, side)) for side in sides])
    return {
        side.name: num_tokens[side.name] / seconds
        for side, seconds in zip(sides, times, strict=True)
    }


def compare(
    title: str, sides: Sequence[Side[Work]], rounds: Sequence[Work]
) -> dict[str, list[float]]:
    """Measures every round and prints a summary. Returns each side's tokens/s in each round."""
    speeds: dict[str, list[float]] = {side.name: [] for side in sides}
    for work in tqdm(rounds, title, leave=False, disable=None):
        for name, speed in measure_round(sides, work).items():
            speeds[name].append(speed)

    print(f"{title}: median (range) of {len(rounds)} round(s); ratio (95% interval)")
    width = max(len(side.name) for side in sides)
    for side in sides:
        line = f"  {side.name:{width}}  {median_and_range(speeds[side.name])} tokens/s"
        if side.baseline:
            ratio = ratio_and_interval(speeds[side.name], speeds[side.baseline], ".3f")
            line += f"; {ratio} times {side.baseline}"
        print(line, flush=True)
    return speeds
