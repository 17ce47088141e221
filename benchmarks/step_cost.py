"""Fits the simulator's step times to a real model, and checks the fit on other workloads."""

import argparse
import random
import time
from dataclasses import astuple
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.support.simulator import Arrival, PlanSizes, SimulatedMachine, Simulation
from nanoserve import LLM, SamplingParams
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # SimulatedMachine's defaults are for this one
_QUICK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TimedStep(NamedTuple):
    """A step that has really run."""

    sizes: PlanSizes
    seconds: float


def time_steps(llm: LLM, jobs: list[Job]) -> list[TimedStep]:
    """Runs the jobs together. The model must be on the CPU, where one step runs at a time."""
    for job in jobs:
        params = SamplingParams(max_tokens=job.output_tokens, temperature=0, ignore_eos=True)
        llm.add_request(job.prompt, params)
    executor = llm._engine._executor
    times = []
    with patch.object(executor, "submit", wraps=executor.submit) as submit:
        while not llm.is_finished():
            start = time.perf_counter()
            llm.step()
            times.append(time.perf_counter() - start)
    steps = []
    for call, seconds in zip(submit.call_args_list, times, strict=True):
        [plan] = call.args
        steps.append(TimedStep(PlanSizes.of(plan), seconds))
    return steps


def fit(steps: list[TimedStep]) -> SimulatedMachine:
    """Minimizes the squared relative errors, weighted by time, with a seeded random search."""

    def error_of(machine: SimulatedMachine) -> float:
        return sum((machine.step_seconds(sizes) - real) ** 2 / real for sizes, real in steps)

    rng = random.Random(0)
    best = SimulatedMachine()
    best_error = error_of(best)
    for trial in range(4000):
        spread = 0.5 * 0.999**trial
        parameters = [value * rng.lognormvariate(0, spread) for value in astuple(best)]
        candidate = SimulatedMachine(*parameters)
        error = error_of(candidate)
        if error < best_error:
            best = candidate
            best_error = error
    return best


def _batches_to_fit() -> list[list[Job]]:
    """Many short jobs give steps of many sizes, and one long job shows the cost of attention."""
    rng = random.Random(0)
    lengths = [(2000, 70)]
    for _ in range(31):
        lengths.append((rng.randint(4, 100), rng.randint(2, 60)))
    jobs = [Job(rng.choices(range(100, 9999), k=prompt), output) for prompt, output in lengths]
    return [jobs[1:], jobs[:1]]


def _tiny_batch(seed: int) -> list[Job]:
    """The token ids are small, so that a test's model can run it too."""
    rng = random.Random(seed)
    return [Job(rng.choices(range(100, 200), k=8 * size), 2 * size) for size in (1, 2, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"default: {_MODEL}, or with --quick {_QUICK_MODEL}")
    parser.add_argument("--quick", action="store_true", help="only check that the benchmark runs")
    arguments = parser.parse_args()

    if arguments.quick:
        model = arguments.model or _QUICK_MODEL
        batches = [_tiny_batch(seed=0)]
        workloads = {"tiny": _tiny_batch(seed=1)}
    else:
        model = arguments.model or _MODEL
        batches = _batches_to_fit()
        workloads = {
            name: SHAPES[name].make_workload(0).jobs for name in ("single", "mixed", "long")
        }

    with LLM(model, max_num_seqs=MAX_IN_FLIGHT, speculative_model="none") as llm:
        machine = fit([step for jobs in batches for step in time_steps(llm, jobs)])
        print(machine)
        for name, jobs in workloads.items():
            real = sum(step.seconds for step in time_steps(llm, jobs))
            simulated = Simulation(machine=machine).run(Arrival(0, job) for job in jobs).now
            error = simulated / real - 1
            print(f"{name}: {real:.1f} s, simulated {simulated:.1f} s ({error:+.0%})")


if __name__ == "__main__":
    main()
