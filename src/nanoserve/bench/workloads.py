"""The standard workloads: prompts of random token ids, and answers of set lengths."""

import random
from dataclasses import dataclass

MAX_IN_FLIGHT = 32
_TOKEN_IDS = range(100, 10_000)  # ordinary tokens, in the vocabulary of any real model


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    output_tokens: int


@dataclass(frozen=True)
class Workload:
    jobs: list[Job]
    seen_before: Job | None = None  # runs first, off the clock

    @property
    def output_tokens(self) -> int:
        return sum(job.output_tokens for job in self.jobs)


@dataclass(frozen=True)
class Shape:
    requests: int
    input_tokens: tuple[int, int]  # the least and the most, after the shared ones
    output_tokens: tuple[int, int]
    shared_tokens: int = 0

    def draw(self, seed: object) -> Workload:
        """Each seed gives the same lengths and new tokens, so no run warms another's cache."""
        lengths, tokens = random.Random(0), random.Random(f"{self} {seed}")
        shared = tokens.choices(_TOKEN_IDS, k=self.shared_tokens)

        def job(inputs: int, outputs: int) -> Job:
            return Job(shared + tokens.choices(_TOKEN_IDS, k=inputs), outputs)

        jobs = [
            job(lengths.randint(*self.input_tokens), lengths.randint(*self.output_tokens))
            for _ in range(self.requests)
        ]
        return Workload(jobs, seen_before=job(1, 1) if shared else None)


SHAPES = {
    "single": Shape(1, (128, 128), (128, 128)),
    "mixed": Shape(64, (32, 256), (32, 256)),
    "prefix": Shape(32, (32, 32), (32, 32), shared_tokens=1024),
    "long": Shape(1, (4096, 4096), (32, 32)),
    "gpu": Shape(256, (100, 1024), (100, 1024)),
}
