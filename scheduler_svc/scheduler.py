"""Takes sequences in, commits results, and ends sequences. Pure: no tensors, sockets or clock.

A step may be planned before the last is committed. Workers run steps in order, so a block or slot
can be handed on at once, even if a step in flight still writes to it.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from itertools import count as count_up

from nanoserve.common.cluster.protocol import GRAMMAR_PENDING
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.deadlines import Deadlines
from nanoserve.scheduler_svc.planner import Planner
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step

Updates = list[tuple[Hashable, Update]]  # each update, with the owner of its sequence


class Scheduler:
    def __init__(
        self,
        limits: Capabilities,
        max_waiting: float = math.inf,
        max_gap_ms: float | None = None,
        policy: GuardedPolicy | None = None,
    ) -> None:
        self.limits = limits
        self.sequences: dict[tuple[Hashable, int], Sequence] = {}
        self.on_finish: Callable[[Sequence], None] = lambda sequence: None
        self._planner = planner = Planner(limits, policy or GuardedPolicy(), max_gap_ms)
        self.waiting, self.running, self.blocks = planner.waiting, planner.running, planner.blocks
        self._max_waiting = max_waiting
        self._suspects: dict[Sequence, None] = {}
        self._deadlines: Deadlines[Sequence] = Deadlines()
        self._targets: Deadlines[Sequence] = Deadlines()
        self._tie_breakers = count_up()

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def num_preemptions(self) -> int:
        return self._planner.num_preemptions

    def add(self, owner: Hashable, submission: Submission, now: float) -> Updates:
        if not _is_runnable(submission, self.limits) or (owner, submission.id) in self.sequences:
            return [(owner, Update(id=submission.id, ending=Ending.ENDING_REFUSED))]
        number = next(self._tie_breakers)
        sequence = Sequence(owner, submission, number, now, self.limits.short_rope_length)
        self.sequences[owner, submission.id], self._planner.now = sequence, now
        self.waiting.add(sequence)
        if submission.HasField("timeout_seconds"):
            self._deadlines.add(sequence, now + submission.timeout_seconds)
        if sequence.first_token_due is not None:
            self._targets.add(sequence, sequence.first_token_due)
        if submission.is_suspect:
            self._suspects[sequence] = None
        if self._planner.refuses(sequence):
            return self._end([sequence], Ending.ENDING_DECLINED)
        is_over = len(self.waiting.sheddable) > self._max_waiting and not submission.is_sibling
        return self._end([self.waiting.sheddable[-1]], Ending.ENDING_SHED) if is_over else []

    def cancel(self, owner: Hashable, sequence_id: int) -> None:
        if sequence := self.sequences.get((owner, sequence_id)):
            self._finish(sequence)

    def cancel_all(self, owner: Hashable) -> None:
        for sequence in [each for each in self.sequences.values() if each.owner == owner]:
            self._finish(sequence)

    def expire(self, now: float) -> Updates:
        """Ends those past their deadline. The policy may refuse the late, and the next to start."""
        self._planner.now = now
        news = self._end(self._deadlines.pop_due(now), Ending.ENDING_DEADLINE)
        late = [each for each in self._targets.pop_due(now) if self._planner.refuses(each)]
        news += self._end(late, Ending.ENDING_DECLINED)
        while (new := self.waiting.sheddable) and self._planner.refuses(new[0]):
            news += self._end([new[0]], Ending.ENDING_DECLINED)
        return news

    def blame(self, steps: Iterable[Step]) -> Updates:
        """Ends the sequences in steps that the workers did not survive."""
        present = {chunk.sequence: None for step in steps for chunk in step.chunks}
        ending = Ending.ENDING_CRASHED_ALONE if len(present) == 1 else Ending.ENDING_CRASHED
        return self._end([s for s in present if (s.owner, s.id) in self.sequences], ending)

    def plan(self, now: float = 0) -> Step | None:
        return self._planner.plan(now, alone=next(iter(self._suspects), None))

    def commit(self, step: Step, result: StepResult, now: float = 0) -> Updates:
        news = self._end_without_adapter(step, result) if result.adapter_failures else []
        self._planner.learn(step, result, now)
        size = self.blocks.block_size
        for chunk, start, end, token_id, score in step.read(result):
            sequence = chunk.sequence
            if chunk.turn != sequence.turn:
                continue  # finished or preempted since the step was planned
            if start // size < end // size:
                self.blocks.publish(sequence, start, end)
            if token_id == GRAMMAR_PENDING:  # it tries again, and no step waits for the compiler
                self._planner.requeue(sequence)
            elif token_id is not None:
                if self._suspects:
                    self._suspects.pop(sequence, None)
                update, has_ended = sequence.accept(token_id, score, now)
                news.append((sequence.owner, update))
                if has_ended:
                    self._finish(sequence)
                elif len(sequence.token_ids) == sequence.length_limit:
                    sequence.choose_rope()
                    self._planner.requeue(sequence)
        return news

    def _end_without_adapter(self, step: Step, result: StepResult) -> Updates:
        """Before their blocks can be published."""
        news: Updates = []
        for sequence in [each.sequence for each in step.chunks if each.is_current]:
            if cause := result.adapter_failures.get(sequence.slot):
                news += self._end([sequence], Ending.ENDING_BAD_ADAPTER, cause)
        return news

    def _end(self, sequences: list[Sequence], ending: Ending.ValueType, cause: str = "") -> Updates:
        for sequence in sequences:
            self._finish(sequence)
        return [(each.owner, Update(id=each.id, ending=ending, cause=cause)) for each in sequences]

    def _finish(self, sequence: Sequence) -> None:
        del self.sequences[sequence.owner, sequence.id]
        self._deadlines.discard(sequence)
        self._targets.discard(sequence)
        self._suspects.pop(sequence, None)
        self._planner.forget(sequence)
        self.on_finish(sequence)


def _is_runnable(submission: Submission, limits: Capabilities) -> bool:
    # A sequence within max_seq_len fits the pool alone, so one can always go on.
    times = submission.age_seconds, submission.timeout_seconds, submission.first_token_seconds
    return (
        0 < len(submission.token_ids) < submission.max_length <= limits.max_seq_len
        and max(submission.token_ids) < 2**31
        and bool(submission.variant.adapter) == bool(submission.variant.adapter_digest)
        and (limits.max_loras > 0 or not submission.variant.adapter)
        and math.isfinite(sum(times))
    )
