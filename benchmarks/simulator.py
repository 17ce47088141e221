"""The real scheduler and step loop, on a clock that a model of the steps' cost moves."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from benchmarks.step_cost import StepTimings, sizes_of
from nanoserve.bench.workloads import MAX_IN_FLIGHT, Job
from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import Capabilities, Plan, StepResult
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.scheduler import Updates


@dataclass
class Arrival:
    at: float
    job: Job
    priority: int = 0
    target: float = 0  # seconds for the first token
    # What became of it.
    in_flight: float = 0  # seconds until the steps that were in flight as it came had ended
    first_token: float = math.inf  # seconds after it came


class Simulation:
    """It is its own executor."""

    max_in_flight = 2

    def __init__(
        self, policy: str = "priority", cost: StepTimings | None = None, **limits: int
    ) -> None:
        usual = {"max_num_seqs": MAX_IN_FLIGHT, "max_num_batched_tokens": 512, "num_blocks": 32768}
        self.capabilities = Capabilities(
            block_size=16, max_seq_len=8192, pipeline_parallel_size=1, **usual | limits
        )
        self.now = 0.0
        self.engine = Engine(self, policy=GuardedPolicy(policy), clock=lambda: self.now)
        self._cost, self._free_at = cost or StepTimings(), 0.0
        self._steps: deque[tuple[float, int]] = deque()  # when each ends, and its draws
        self._arrivals: list[Arrival] = []

    def submit(self, plan: Plan) -> None:
        self._free_at = max(self._free_at, self.now) + self._cost.seconds(sizes_of(plan))
        self._steps.append((self._free_at, sum(plan.should_sample)))

    def collect(self) -> StepResult:
        self.now, num_samples = self._steps.popleft()
        return StepResult(token_ids=[1] * num_samples)

    def run(self, arrivals: Iterable[Arrival]) -> Self:
        for _ in self.steps(arrivals):
            pass
        return self

    def steps(self, arrivals: Iterable[Arrival]) -> Iterable[None]:
        coming, scheduler = deque(arrivals), self.engine.scheduler
        while coming or self.engine.has_work:
            if not self.engine.has_work:
                self.now = max(self.now, coming[0].at)
            while coming and coming[0].at <= self.now:
                self._add(coming.popleft())
            scheduler.expire(self.now)
            self._note(self.engine.step())
            yield

    def _add(self, arrival: Arrival) -> None:
        arrival.in_flight = max(self._free_at - arrival.at, 0)
        submission = Submission(
            id=len(self._arrivals),
            token_ids=arrival.job.prompt,
            num_prompt_tokens=len(arrival.job.prompt),
            max_length=len(arrival.job.prompt) + arrival.job.output_tokens,
            priority=arrival.priority,
            first_token_seconds=arrival.target,
            age_seconds=self.now - arrival.at,
        )
        self._arrivals.append(arrival)
        self.engine.scheduler.add(None, submission, self.now)

    def _note(self, news: Updates) -> None:
        for _, update in news:
            arrival = self._arrivals[update.id]
            arrival.first_token = min(arrival.first_token, self.now - arrival.at)
