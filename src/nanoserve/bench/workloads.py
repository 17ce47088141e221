"""The standard workloads: prompts of random token ids, and answers of fixed lengths."""

import random
from dataclasses import dataclass

MAX_IN_FLIGHT = 32  # the default concurrency
_TOKEN_IDS = range(100, 10_000)  # these are ordinary tokens in any real model's vocabulary


@dataclass(frozen=True)
class Job:
    """One request: its prompt, and the exact number of tokens to generate."""

    prompt: list[int]
    output_tokens: int


@dataclass(frozen=True)
class Workload:
    """The requests of one run."""

    jobs: list[Job]
    # This job runs before the clock starts, to put the shared prefix into the server's cache.
    prefix_warm_up: Job | None = None

    @property
    def output_tokens(self) -> int:
        return sum(job.output_tokens for job in self.jobs)


@dataclass(frozen=True)
class Shape:
    """The sizes of a workload. Each pair is the range, inclusive, that lengths are taken from."""

    requests: int
    input_tokens: tuple[int, int]  # not counting the shared prefix
    output_tokens: tuple[int, int]
    shared_tokens: int = 0

    def make_workload(self, seed: object) -> Workload:
        """Builds a workload of this shape.

        Every seed gives the same lengths but other tokens, so no run warms another's cache.
        """
        length_generator = random.Random(0)
        token_generator = random.Random(f"{self} {seed}")
        prefix = token_generator.choices(_TOKEN_IDS, k=self.shared_tokens)

        def make_job(input_tokens: int, output_tokens: int) -> Job:
            return Job(prefix + token_generator.choices(_TOKEN_IDS, k=input_tokens), output_tokens)

        jobs = []
        for _ in range(self.requests):
            input_tokens = length_generator.randint(*self.input_tokens)
            output_tokens = length_generator.randint(*self.output_tokens)
            jobs.append(make_job(input_tokens, output_tokens))
        return Workload(jobs, prefix_warm_up=make_job(1, 1) if prefix else None)


SHAPES = {
    "single": Shape(requests=1, input_tokens=(128, 128), output_tokens=(128, 128)),
    "mixed": Shape(requests=64, input_tokens=(32, 256), output_tokens=(32, 256)),
    "prefix": Shape(requests=32, input_tokens=(32, 32), output_tokens=(32, 32), shared_tokens=1024),
    "long": Shape(requests=1, input_tokens=(4096, 4096), output_tokens=(32, 32)),
    "gpu": Shape(requests=256, input_tokens=(100, 1024), output_tokens=(100, 1024)),
}
