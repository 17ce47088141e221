"""Runs the real scheduler and step loop on a simulated clock, with no model and no workers."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from nanoserve.bench.workloads import MAX_IN_FLIGHT, Job
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.protos.scheduler_pb2 import Share, Submission
from nanoserve.protos.worker_pb2 import Capabilities, Plan, StepResult
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.scheduler import Updates


class PlanSizes(NamedTuple):
    """The sizes of a step on which its simulated time depends."""

    num_tokens: int
    num_samples: int
    num_keys: int  # the keys that attention reads, counted once for each sequence
    num_products: int  # of a query and a key

    @classmethod
    def of(cls, plan: Plan) -> Self:
        num_keys = 0
        num_products = 0
        for start, count in zip(plan.start_positions, plan.token_counts, strict=True):
            num_keys += start + count
            num_products += count * (start + count // 2)
        return cls(len(plan.token_ids), sum(plan.should_sample), num_keys, num_products)


@dataclass(frozen=True)
class SimulatedMachine:
    """How long steps take in a simulation. benchmarks/step_cost.py fits it to real steps.

    It stands in for the hardware, and so is finer than the scheduler's own CostModel, which has to
    learn it. The defaults are for SmolLM2-360M in bf16, on two Zen 3 cores.
    """

    weight_read_seconds: float = 0.0285
    seconds_per_token: float = 0.00409
    seconds_per_sample: float = 0.00052
    seconds_per_key: float = 3.6e-06
    seconds_per_product: float = 9.1e-07

    def step_seconds(self, sizes: PlanSizes) -> float:
        multiplying = sizes.num_tokens * self.seconds_per_token
        multiplying += sizes.num_samples * self.seconds_per_sample
        attention = sizes.num_keys * self.seconds_per_key
        attention += sizes.num_products * self.seconds_per_product
        # Multiplying overlaps with reading the weights.
        return math.hypot(self.weight_read_seconds, multiplying) + attention


@dataclass
class Arrival:
    """A request in a simulation, and what became of it."""

    at: float
    job: Job
    priority: int = 0
    target_seconds: float = 0  # for its first token, or 0 for no target
    tenant: str = ""
    weight: float = 1

    # The simulation sets these. They count from `at`.
    in_flight_seconds: float = 0  # until the steps that were already in flight had ended
    token_seconds: list[float] = field(default_factory=list, init=False)  # until each token

    @property
    def first_token_seconds(self) -> float:
        """It is infinite if the request was refused."""
        return self.token_seconds[0] if self.token_seconds else math.inf


class Simulation:
    """An engine together with its Executor, whose steps only advance the clock `now`."""

    max_in_flight = 2

    def __init__(
        self,
        policy: str = "priority",
        machine: SimulatedMachine | None = None,
        max_num_seqs: int = MAX_IN_FLIGHT,
        max_num_batched_tokens: int = 512,
        num_blocks: int = 32768,
        max_gap_ms: float | None = None,
    ) -> None:
        self.capabilities = Capabilities(
            block_size=16,
            max_seq_len=8192,
            pipeline_parallel_size=1,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            num_blocks=num_blocks,
            cache_groups=[FULL_ATTENTION],
            keys_per_token_of_work=5120,  # as SmolLM2-360M's workers report
        )
        self.now = 0.0
        self.engine = Engine(
            self, max_gap_ms=max_gap_ms, policy=GuardedPolicy(policy), clock=lambda: self.now
        )
        self._machine = machine or SimulatedMachine()
        self._busy_until = 0.0
        self._in_flight: deque[tuple[float, int]] = deque()  # each step's end, and its samples
        self._arrivals: list[Arrival] = []  # by sequence id

    def submit(self, plan: Plan) -> None:
        sizes = PlanSizes.of(plan)
        self._busy_until = max(self._busy_until, self.now) + self._machine.step_seconds(sizes)
        self._in_flight.append((self._busy_until, sizes.num_samples))

    def collect(self) -> StepResult:
        self.now, num_samples = self._in_flight.popleft()
        return StepResult(token_ids=[1] * num_samples)

    def run(self, arrivals: Iterable[Arrival]) -> Self:
        """Runs until every request has ended. The arrivals must be in order of time."""
        for _ in self.steps(arrivals):
            pass
        return self

    def steps(self, arrivals: Iterable[Arrival]) -> Iterator[None]:
        """Like `run`, but yields after each step."""
        coming = deque(arrivals)
        while coming or self.engine.has_work:
            if not self.engine.has_work:
                self.now = max(self.now, coming[0].at)
            while coming and coming[0].at <= self.now:
                self._add(coming.popleft())
            self.engine.scheduler.expire(self.now)
            self._record_tokens(self.engine.step())
            yield

    def _add(self, arrival: Arrival) -> None:
        arrival.in_flight_seconds = max(self._busy_until - arrival.at, 0)
        submission = Submission(
            id=len(self._arrivals),
            token_ids=arrival.job.prompt,
            num_prompt_tokens=len(arrival.job.prompt),
            max_length=len(arrival.job.prompt) + arrival.job.output_tokens,
            priority=arrival.priority,
            first_token_seconds=arrival.target_seconds,
            age_seconds=self.now - arrival.at,
            share=Share(tenant=arrival.tenant, weight=arrival.weight),
        )
        self._arrivals.append(arrival)
        self.engine.scheduler.add(None, submission, self.now)

    def _record_tokens(self, updates: Updates) -> None:
        for _, update in updates:
            arrival = self._arrivals[update.id]
            arrival.token_seconds.append(self.now - arrival.at)
