"""The step loop: plan, execute, commit. The scheduler service and the in-process LLM share it."""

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
    max_in_flight: int  # how many plans may be submitted and not yet collected

    def submit(self, plan: Plan) -> None: ...

    def collect(self) -> StepResult:
        """Waits for the oldest plan's result."""


class Engine:
    """Joins a Scheduler to an Executor, and plans ahead so that the workers do not wait."""

    def __init__(
        self,
        executor: Executor,
        max_waiting: float = math.inf,
        recorder: Recorder | None = None,
        max_gap_ms: float | None = math.inf,
        policy: GuardedPolicy | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.scheduler = Scheduler(executor.capabilities, max_waiting, max_gap_ms, policy)
        self._executor = executor
        self._clock = clock
        self._in_flight: deque[Step] = deque()
        self._recorder = recorder or Recorder()
        self._profiler = StepProfiler(
            self._recorder, self.scheduler.limits, self.scheduler.running, self.scheduler.blocks
        )

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._in_flight)

    def step(self) -> Updates:
        """Submits as many steps as may be in flight, then waits for the oldest and commits it."""
        while self._may_plan():
            step = self._plan()
            if step is None:
                break
            self._in_flight.append(step)
            self._executor.submit(step.plan)
        if not self._in_flight:
            return []
        result = self._executor.collect()  # if Ctrl-C interrupts this, the step stays in flight
        return self._commit(self._in_flight.popleft(), result)

    def fail_steps_in_flight(self) -> Updates:
        """Ends the sequences that the executor was working on when it was lost."""
        return self.scheduler.fail_crashed(self._in_flight)

    def _may_plan(self) -> bool:
        if not self.scheduler.sequences:
            return False
        if not self._in_flight:
            return True
        # A crash would prove nothing about a suspect if another's step were also in flight.
        if self.scheduler.has_suspects:
            return False
        if len(self._in_flight) >= self._executor.max_in_flight:
            return False
        if self.scheduler.limits.pipeline_parallel_size > 1:
            return True
        # Sequences with drafts must wait for their commit. Planning ahead without them would split
        # the batch in two, which only a pipeline gains from.
        latest = self._in_flight[-1]
        if latest.plan.draft_counts or latest.awaits_drafts:
            return False
        return not self.scheduler.is_slow(latest)

    def _plan(self) -> Step | None:
        with self._recorder.span("scheduler", "schedule"):
            step = self.scheduler.plan(self._clock(), may_poll=not self._in_flight)
        if step and step.chunks and self._recorder.is_on:
            self._profiler.on_planned(step)
        return step

    def _commit(self, step: Step, result: StepResult) -> Updates:
        received_at = time.monotonic()
        with self._recorder.span("scheduler", "schedule"):
            updates = self.scheduler.commit(step, result, self._clock())
        if step.plan.is_profiled:
            num_output_tokens = sum(1 for _, update in updates if update.HasField("token_id"))
            self._profiler.on_committed(step, result, received_at, num_output_tokens)
        return updates
