"""Compares steps with the profiler on and off, and gives both costs as shares of a real step.

The two sides run a tiny model, whose steps are short enough to show a few microseconds.
"""

import statistics
import timeit
from argparse import ArgumentParser, Namespace
from functools import partial

from benchmarks.support.comparison import Side, compare
from benchmarks.support.models import TINY_MODEL
from benchmarks.support.targets import run_on_llm
from nanoserve import LLM
from nanoserve.bench.workloads import Job, Workload
from nanoserve.common.telemetry.spans import Recorder

# One request yields one token in each step, so its tokens per second are steps per second.
_ONE_REQUEST = Workload([Job([1], 128)])
_SPANS_PER_STEP = 3  # planning, committing and detokenizing


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(rounds=100)


def run(arguments: Namespace) -> None:
    off = LLM(TINY_MODEL, load_format="dummy", speculative_model="none", profile=False)
    on = LLM(TINY_MODEL, load_format="dummy", speculative_model="none", profile=True)
    sides = [Side("off", partial(run_on_llm, off)), Side("on", partial(run_on_llm, on), "off")]
    speeds = compare("tiny model", sides, [_ONE_REQUEST] * arguments.rounds)
    added_seconds = [
        1 / speed_on - 1 / speed_off
        for speed_on, speed_off in zip(speeds["on"], speeds["off"], strict=True)
    ]
    costs = {"off": _idle_hook_seconds(), "on": statistics.median(added_seconds)}

    with LLM(arguments.model, speculative_model="none") as llm:
        side = Side("off", partial(run_on_llm, llm))
        real_speeds = compare(arguments.model, [side], [_ONE_REQUEST] * 3)
    step_seconds = 1 / statistics.median(real_speeds["off"])
    for state, seconds in costs.items():
        print(
            f"{state}: {seconds * 1e6:.1f} us a step, {seconds / step_seconds:.3%}"
            f" of this model's {step_seconds * 1e3:.1f} ms"
        )


def _idle_hook_seconds() -> float:
    """Times the calls that one step makes to a profiler that is off."""
    recorder = Recorder()

    def call_hooks() -> bool:
        for _ in range(_SPANS_PER_STEP):
            with recorder.span("scheduler", "schedule"):
                pass
        return recorder.is_on

    repeats = 100_000
    return timeit.timeit(call_hooks, number=repeats) / repeats
