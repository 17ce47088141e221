"""The simulator's model of a step's time. Run this to fit it, and to check the fit."""

import argparse
import math
import random
import time
from dataclasses import astuple, dataclass

from benchmarks.contenders import MODEL
from nanoserve import LLM, SamplingParams
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job
from nanoserve.protos.worker_pb2 import Plan

Sizes = tuple[int, int, int, int]


def sizes_of(plan: Plan) -> Sizes:
    """Tokens, draws, keys that are read, and products of a query and a key."""
    chunks = list(zip(plan.start_positions, plan.token_counts, strict=True))
    products = sum(count * (start + count // 2) for start, count in chunks)
    return len(plan.token_ids), sum(plan.should_sample), sum(map(sum, chunks)), products


@dataclass(frozen=True)
class StepTimings:
    """In seconds. The defaults are SmolLM2-360M's in bf16, on two Zen 3 cores."""

    weights: float = 0.0285
    token: float = 0.00409
    draw: float = 0.00052
    key: float = 3.6e-06
    product: float = 9.1e-07

    def seconds(self, sizes: Sizes) -> float:
        tokens, draws, keys, products = sizes
        multiplying = tokens * self.token + draws * self.draw  # while the weights are being read
        return math.hypot(self.weights, multiplying) + keys * self.key + products * self.product


def fit(steps: list[tuple[Sizes, float]]) -> StepTimings:
    """The least squares of the relative errors, weighted by time, by a seeded random search."""

    def error(cost: StepTimings) -> float:
        return sum((cost.seconds(sizes) - seconds) ** 2 / seconds for sizes, seconds in steps)

    rng, best = random.Random(0), (error(StepTimings()), StepTimings())
    for trial in range(4000):
        spread = 0.5 * 0.999**trial
        cost = StepTimings(*(each * rng.lognormvariate(0, spread) for each in astuple(best[1])))
        best = min(best, (error(cost), cost), key=lambda pair: pair[0])
    return best[1]


def record(llm: LLM, jobs: list[Job]) -> list[tuple[Sizes, float]]:
    executor, plans, times = llm._engine._executor, [], []
    executor.submit = lambda plan: (plans.append(plan), type(executor).submit(executor, plan))
    for job in jobs:
        params = SamplingParams(max_tokens=job.output_tokens, temperature=0, ignore_eos=True)
        llm.add_request(job.prompt, params)
    while not llm.is_finished():
        start = time.perf_counter()
        llm.step()
        times.append(time.perf_counter() - start)
    return list(zip(map(sizes_of, plans), times, strict=True))


def main() -> None:
    from benchmarks.simulator import Arrival, Simulation

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    llm, rng = LLM(parser.parse_args().model, max_num_seqs=MAX_IN_FLIGHT), random.Random(0)
    shapes = [(2000, 70), *((rng.randint(4, 100), rng.randint(2, 60)) for _ in range(31))]
    jobs = [Job(rng.choices(range(100, 9999), k=length), count) for length, count in shapes]
    print(cost := fit(record(llm, jobs[1:]) + record(llm, jobs[:1])))
    for name in "single", "mixed", "long":
        jobs = SHAPES[name].draw(0).jobs
        real = sum(seconds for _, seconds in record(llm, jobs))
        simulated = Simulation(cost=cost).run([Arrival(0, job) for job in jobs]).now
        print(f"{name}: {real:.1f} s, simulated {simulated:.1f} s ({simulated / real - 1:+.0%})")


if __name__ == "__main__":
    main()
