"""Plans steps and commits their results. Pure: no tensors, sockets or clock.

There are no prefill and decode phases. A sequence has tokens that are known and tokens that are
computed, and each step shares one token budget among the sequences that are behind, oldest first.

A step may be planned before the last is committed. Workers run steps in order, so a block or slot
can be handed on at once, even if a step in flight still writes to it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count as count_up
from itertools import islice
from operator import attrgetter

from sortedcontainers import SortedKeyList

from nanoserve.common.terms import GRAMMAR_PENDING
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Capabilities, Scores, StepResult
from nanoserve.scheduler_svc.adapter_slots import AdapterSlots
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.deadlines import Deadlines
from nanoserve.scheduler_svc.pacer import Pacer
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step

News = list[tuple[Hashable, Update]]  # each update, with the owner of its sequence


class Scheduler:
    def __init__(
        self, limits: Capabilities, max_waiting: float = math.inf, max_gap_ms: float | None = None
    ) -> None:
        self.limits = limits
        self.blocks = BlockManager(limits.num_blocks, limits.block_size)
        self.sequences: dict[tuple[Hashable, int], Sequence] = {}
        self.waiting = _queue()
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.num_preemptions = 0
        self.on_finish: Callable[[Sequence], None] = lambda sequence: None
        self._max_waiting = max_waiting
        self._adapters = AdapterSlots(limits.max_loras)
        self._pacer = (
            Pacer(max_gap_ms / 1000, limits.keys_per_token_of_work) if max_gap_ms else None
        )
        self._sheddable = _queue()  # those of `waiting` on which no work has been spent
        self._suspects: dict[Sequence, None] = {}
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._deadlines: Deadlines[Sequence] = Deadlines()
        self._tie_breakers = count_up()

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, owner: Hashable, submission: Submission, now: float) -> News:
        if not _is_runnable(submission, self.limits) or (owner, submission.id) in self.sequences:
            return [(owner, Update(id=submission.id, ending=Ending.ENDING_REFUSED))]
        rank = submission.priority, now - submission.age_seconds, next(self._tie_breakers)
        sequence = self.sequences[owner, submission.id] = Sequence(owner, submission, rank, now)
        self.waiting.add(sequence)
        if submission.HasField("timeout_seconds"):
            self._deadlines.add(sequence, now + submission.timeout_seconds)
        if submission.is_suspect:
            self._suspects[sequence] = None
        if not submission.is_retry:
            self._sheddable.add(sequence)
        is_over = len(self._sheddable) > self._max_waiting and not submission.is_sibling
        return self._end([self._sheddable[-1]], Ending.ENDING_SHED) if is_over else []

    def cancel(self, owner: Hashable, sequence_id: int) -> None:
        if sequence := self.sequences.get((owner, sequence_id)):
            self._finish(sequence)

    def cancel_all(self, owner: Hashable) -> None:
        for sequence in [each for each in self.sequences.values() if each.owner == owner]:
            self._finish(sequence)

    def expire(self, now: float) -> News:
        return self._end(self._deadlines.pop_due(now), Ending.ENDING_DEADLINE)

    def blame(self, steps: Iterable[Step]) -> News:
        """Ends the sequences in steps that the workers did not survive."""
        present = {chunk.sequence: None for step in steps for chunk in step.chunks}
        ending = Ending.ENDING_CRASHED_ALONE if len(present) == 1 else Ending.ENDING_CRASHED
        return self._end([s for s in present if (s.owner, s.id) in self.sequences], ending)

    def plan(self, now: float = 0) -> Step | None:
        step = Step(now)
        candidates: Iterable[Sequence] = self.waiting
        if suspect := next(iter(self._suspects), None):
            for other in [each for each in self.running if each is not suspect]:
                self._preempt(other)
            candidates = [] if suspect in self.running else [suspect]
        preemptions = self.num_preemptions
        for sequence in list(self.running):
            if sequence in self.running:
                self._schedule(sequence, step)
        # After a preemption the pool is full, and a newcomer would thrash.
        if preemptions == self.num_preemptions:
            self._admit_waiting(candidates, step)
        return step if step.chunks else None

    def commit(self, step: Step, result: StepResult, now: float = 0) -> News:
        if self._pacer:
            self._pacer.learn(step, now)
        news = self._end_without_adapter(step, result) if result.adapter_failures else []
        for (sequence, turn, start, end, *_), token_id, score, prompt_scores in step.read(result):
            if turn != sequence.turn:
                continue  # finished or preempted since the step was planned
            self.blocks.publish(sequence, start, end)
            if prompt_scores and sequence.prompt_scores:
                sequence.prompt_scores.MergeFrom(prompt_scores)
            if token_id == GRAMMAR_PENDING:  # it tries again, and no step waits for the compiler
                self._requeue(sequence)
            elif token_id is not None:
                news.append((sequence.owner, self._accept(sequence, token_id, score, now)))
        return news

    def _admit_waiting(self, candidates: Iterable[Sequence], step: Step) -> None:
        admitted = []
        # One that waits for another's blocks is passed over, but a slot is kept for it.
        for sequence in islice(self._with_adapter_slot(candidates), len(self._free_slots)):
            if not self._budget(step):
                break
            if (prefix := self.blocks.cached_prefix(sequence)) is None:
                continue
            if not self.blocks.has_room(sequence, prefix):
                break
            self._admit(sequence, prefix, step)
            admitted.append(sequence)
        for sequence in admitted:
            self._dequeue(sequence)

    def _with_adapter_slot(self, candidates: Iterable[Sequence]) -> Iterator[Sequence]:
        """Once one waits for an adapter's slot, only the base model's requests may pass it."""
        is_open = True
        for sequence in candidates:
            if digest := sequence.variant.adapter_digest:
                is_open = is_open and self._adapters.has_room(digest)
            if is_open or not digest:
                yield sequence

    def _admit(self, sequence: Sequence, prefix: list[int], step: Step) -> None:
        self.blocks.admit(sequence, prefix)
        self.running[sequence] = None
        sequence.slot = self._free_slots.pop()
        if digest := sequence.variant.adapter_digest:
            sequence.adapter_slot = self._adapters.take(digest)
        sequence.num_scheduled = len(prefix) * self.blocks.block_size
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(sequence.num_scheduled, sequence.num_prompt_tokens)
            sequence.milestones.append(step.planned_at)
        step.plan.admissions.append(sequence.admission())
        step.add_blocks(sequence, first=0)
        self._schedule(sequence, step)

    def _schedule(self, sequence: Sequence, step: Step) -> None:
        if not (count := min(sequence.num_behind, self._budget(step))):
            return
        start, num_blocks = sequence.num_scheduled, len(sequence.block_table)
        if self._pacer and count > 1:
            wanted, count = count, self._pacer.limit(step, start, count)
            step.is_out_of_time = count < wanted
        while not self.blocks.grow(sequence, start + count):
            # The youngest comes last in the plan, so the victim is not in it yet.
            self._preempt(victim := next(reversed(self.running)))
            if victim is sequence:
                return
        step.add_blocks(sequence, first=num_blocks)
        step.add(sequence, count)

    def _budget(self, step: Step) -> int:
        """A chunk that is cut short is a step's last, so no stream is ever behind a prompt."""
        left = self.limits.max_num_batched_tokens - len(step.plan.token_ids)
        return 0 if step.is_out_of_time else left

    def _end_without_adapter(self, step: Step, result: StepResult) -> News:
        """Before their blocks can be published."""
        news: News = []
        for sequence, turn, *_ in step.chunks:
            if turn == sequence.turn and (cause := result.adapter_failures.get(sequence.slot)):
                news += self._end([sequence], Ending.ENDING_BAD_ADAPTER, cause)
        return news

    def _accept(
        self, sequence: Sequence, token_id: int, score: Scores | None, now: float
    ) -> Update:
        self._suspects.pop(sequence, None)
        update = sequence.update(token_id, score, now)
        if update.ending:
            self._finish(sequence)
        return update

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        sequence.num_preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting.add(sequence)

    def _end(self, sequences: list[Sequence], ending: Ending.ValueType, cause: str = "") -> News:
        for sequence in sequences:
            self._finish(sequence)
        return [(each.owner, Update(id=each.id, ending=ending, cause=cause)) for each in sequences]

    def _finish(self, sequence: Sequence) -> None:
        del self.sequences[sequence.owner, sequence.id]
        self._deadlines.discard(sequence)
        self._suspects.pop(sequence, None)
        if sequence in self.running:
            self._evict(sequence)
        else:
            self._dequeue(sequence)
        self.on_finish(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._sheddable.discard(sequence)

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.blocks.release(sequence)
        self._free_slots.append(sequence.slot)
        if digest := sequence.variant.adapter_digest:
            self._adapters.release(digest)
        sequence.end_turn()


def _queue() -> "SortedKeyList[Sequence, tuple[int, float, int]]":
    return SortedKeyList(key=attrgetter("rank"))


def _is_runnable(submission: Submission, limits: Capabilities) -> bool:
    # A sequence within max_seq_len fits the pool alone, so the oldest can always go on.
    return (
        0 < len(submission.token_ids) < submission.max_length <= limits.max_seq_len
        and max(submission.token_ids) < 2**31
        and bool(submission.variant.adapter) == bool(submission.variant.adapter_digest)
        and (limits.max_loras > 0 or not submission.variant.adapter)
        and math.isfinite(submission.age_seconds + submission.timeout_seconds)
    )
