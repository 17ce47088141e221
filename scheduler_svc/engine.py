"""The step loop, shared by the scheduler service and the in-process LLM."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.worker_pb2 import Capabilities, Plan, StepResult
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.scheduler import Scheduler, Updates
from nanoserve.scheduler_svc.step import Step
from nanoserve.scheduler_svc.tracing import StepProfiler


class Executor(Protocol):
    """Runs plans in the order in which they were submitted."""

    capabilities: Capabilities
    max_in_flight: int

    def submit(self, plan: Plan) -> None: ...

    def collect(self) -> StepResult:
        """Waits for the oldest plan's result."""


class Engine:
    def __init__(
        self,
        executor: Executor,
        max_waiting: float = math.inf,
        recorder: Recorder | None = None,
        max_gap_ms: float | None = None,
        policy: GuardedPolicy | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.scheduler = Scheduler(executor.capabilities, max_waiting, max_gap_ms, policy)
        self._executor, self._clock = executor, clock
        self._in_flight: deque[Step] = deque()
        self._recorder = recorder or Recorder()
        self._profiler = StepProfiler(self.scheduler, self._recorder)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._in_flight)

    def step(self) -> Updates:
        while self._may_plan() and (step := self._plan()):
            self._in_flight.append(step)
            self._executor.submit(step.plan)
        if not self._in_flight:
            return []
        result = self._executor.collect()  # if Ctrl-C interrupts this, the step stays in flight
        return self._commit(self._in_flight.popleft(), result)

    def blame(self) -> Updates:
        """After the executor is lost: ends the sequences that it was working on."""
        return self.scheduler.blame(self._in_flight)

    def _may_plan(self) -> bool:
        if not self._in_flight:
            return True
        # Drafts wait for their commit, and the other streams would become a batch of their own.
        is_pipeline = self.scheduler.limits.pipeline_parallel_size > 1
        has_drafts = bool(self._in_flight[-1].plan.draft_counts) and not is_pipeline
        # A crash with another's step still in flight would prove nothing about a suspect.
        must_wait = has_drafts or self.scheduler.has_suspects
        return not must_wait and len(self._in_flight) < self._executor.max_in_flight

    def _plan(self) -> Step | None:
        if not self.scheduler.sequences:
            return None
        with self._recorder.span("scheduler", "schedule"):
            step = self.scheduler.plan(self._clock())
        if step and self._recorder.is_on:
            self._profiler.before(step)
        return step

    def _commit(self, step: Step, result: StepResult) -> Updates:
        if step.plan.is_profiled:
            self._profiler.after(step, result)
        with self._recorder.span("scheduler", "schedule"):
            return self.scheduler.commit(step, result, self._clock())
