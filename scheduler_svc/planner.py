"""Decides what runs in each step.

There are no prefill and decode phases. A sequence has tokens that are known and tokens that are
computed, and each step shares one token budget among the sequences that are behind: first those
that are one token behind, the streams, and then the prompts, in the policy's order.
"""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import islice
from operator import attrgetter

from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.policy.budget import Pacer
from nanoserve.scheduler_svc.policy.cost_model import Forecast
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.policy.policies import RequestInfo
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.speculation.speculator import Speculator
from nanoserve.scheduler_svc.step import Step
from nanoserve.scheduler_svc.waiting_queue import WaitingQueue

_LOOK_AHEAD = 256  # how far past the free slots a step looks into the queue
# A stage idles while its neighbour runs a longer step, so prompts get this part of the budget.
_PIPELINE_PROMPT_SHARE = 1 / 16

_by_rank = attrgetter("rank")


class Planner:
    def __init__(
        self, limits: Capabilities, policy: GuardedPolicy, max_gap_ms: float | None
    ) -> None:
        self.now, self.num_preemptions = 0.0, 0
        self.waiting = WaitingQueue(lambda sequence: policy.key(self._describe(sequence)))
        self._seats = RunningSet(limits)
        self.running, self.blocks = self._seats.running, self._seats.blocks
        self._policy, self._forecast = policy, Forecast()
        self._budget = limits.max_num_batched_tokens
        self._stages = limits.pipeline_parallel_size
        self._pacer = (
            Pacer(max_gap_ms / 1000, limits.keys_per_token_of_work) if max_gap_ms else None
        )
        self._may_pause = False
        is_paced = self._pacer is not None
        self._speculator = Speculator(limits, self.blocks, is_paced) if limits.max_drafts else None

    def plan(self, now: float, alone: Sequence | None) -> Step | None:
        """All preemptions come before the first chunk, so no victim is in the plan."""
        self.now, step = now, Step(now, self._budget)
        paused: set[Sequence] = set()
        if alone:
            for other in [each for each in self.running if each is not alone]:
                self._preempt(other)
            queue: Iterable[Sequence] = [] if alone in self.running else [alone]
        else:
            if self._policy.refreshes_keys:
                self.waiting.refresh_some()
            queue, paused = self.waiting, self._start_urgent()
        preemptions = self.num_preemptions
        step.add_streams(self._streams(paused))
        # After a preemption the pool is full, and a newcomer would thrash.
        self._add_prompts(step, queue if preemptions == self.num_preemptions else [])
        if not step.chunks:
            return None
        if self._speculator:
            self._speculator.add_drafts(step)
        step.write_plan()
        self._forecast.tokens_in_flight += step.num_tokens
        return step

    def learn(self, step: Step, result: StepResult, now: float) -> None:
        self.now, seconds = now, self._forecast.learn(step, now)
        if self._pacer:
            self._pacer.learn(step, seconds)
        if self._speculator:
            self._speculator.settle(step, result)

    def refuses(self, sequence: Sequence) -> bool:
        return sequence.may_be_refused and self._policy.refuses(self._describe(sequence))

    def requeue(self, sequence: Sequence) -> None:
        self._seats.leave(sequence)
        self.waiting.add(sequence)

    def forget(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._seats.leave(sequence)
        else:
            self.waiting.remove(sequence)

    def _streams(self, paused: set[Sequence]) -> list[Sequence]:
        """Each with a place for its next token. A pipeline takes them in one batch per stage."""
        streams = [
            each
            for each in self.running
            if each.num_scheduled + 1
            == len(each.token_ids) + each.num_pending_tokens
            < each.length_limit
        ]
        if paused:
            streams = [each for each in streams if each not in paused]
        if self._stages > 1:  # only the last stage knows the token that is being drawn
            streams = [each for each in streams if not each.num_pending_tokens]
        del streams[min(self._budget, -(-len(self.running) // self._stages)) :]
        size = self.blocks.block_size
        for sequence in [s for s in streams if s.num_scheduled == len(s.block_table) * size]:
            # With a draw in flight it waits: every preemption so follows some progress.
            while sequence in self.running and not (
                self.blocks.grow(sequence, sequence.num_scheduled + 1)
                or sequence.num_pending_tokens
            ):
                ordered = sorted(self.running, key=_by_rank)
                self._preempt(ordered[self._policy.victim(list(map(self._describe, ordered)))])
        return [each for each in streams if each.num_scheduled < len(each.block_table) * size]

    def _add_prompts(self, step: Step, queue: Iterable[Sequence]) -> None:
        if self._stages > 1:
            step.limit(step.num_tokens + max(int(self._budget * _PIPELINE_PROMPT_SHARE), 1))
        begun = sorted(
            (s for s in self.running if s.num_scheduled + 1 < len(s.token_ids)), key=_by_rank
        )
        admitted, leader = [], None
        for sequence in merge(begun, self._startable(queue), key=_by_rank):
            # An urgent prompt does not wait in its step for those that it could displace.
            if step.room <= 0 or (leader and self._outranks(leader, [sequence])):
                break
            if sequence not in self.running:
                self._seats.take(sequence, self.blocks.cached_prefix(sequence)[0], self.now)
                admitted.append(sequence)
            self._add_chunk(step, sequence)
            leader = leader or sequence
        for sequence in admitted:
            self.waiting.remove(sequence)

    def _startable(self, queue: Iterable[Sequence]) -> Iterator[Sequence]:
        """Up to the first without room. One that waits for another's blocks keeps its slot."""
        for sequence in islice(self._eligible(queue), len(self._seats.free_slots)):
            if (prefix := self._prefix(sequence)) is not None:
                if not self._seats.has_room(sequence, prefix):
                    return
                yield sequence

    def _eligible(self, queue: Iterable[Sequence]) -> Iterator[Sequence]:
        """Once one waits for an adapter's slot, only the base model's requests may pass it."""
        is_open = True
        for sequence in islice(queue, len(self._seats.free_slots) + _LOOK_AHEAD):
            is_open = is_open and self._seats.has_adapter_slot(sequence)
            if is_open or not sequence.variant.adapter:
                yield sequence

    def _add_chunk(self, step: Step, sequence: Sequence) -> None:
        wanted = len(sequence.token_ids) - sequence.num_scheduled
        count = min(wanted, step.room)
        if self._pacer and count > 1:
            count = self._pacer.limit(step, sequence.num_scheduled, count)
        step.add(sequence, count)
        rate, due = self._forecast.seconds_per_token(self.now), sequence.first_token_due
        if count < wanted:  # a chunk that is cut short is a step's last
            step.limit(0)
        elif rate and due is not None and len(sequence.token_ids) == sequence.num_prompt_tokens:
            # Nor may the prompts after it make it miss a target that it can meet.
            affordable = int((due - self.now) / rate) - self._forecast.tokens_in_flight
            step.limit(affordable if affordable >= step.num_tokens else self._budget)

    def _start_urgent(self) -> set[Sequence]:
        """Admits new sequences that may displace others. Returns those who sit this step out."""
        paused: set[Sequence] = set()
        while self._policy.may_displace and (sequence := next(self._eligible(self.waiting), None)):
            if not sequence.is_first_turn:
                break
            behind = [each for each in self.running if each.rank > sequence.rank]
            if not behind or (prefix := self._prefix(sequence)) is None:
                break
            victims = sorted(self._outranks(sequence, behind), key=_by_rank)
            if not (victims and self._seats.has_room(sequence, prefix, without=victims)):
                break
            while not self._seats.has_room(sequence, prefix):
                self._preempt(victims.pop())
            self.waiting.remove(sequence)
            self._seats.take(sequence, prefix, self.now)
            # Their tokens would double a short prompt's time, and they lose little by waiting.
            is_short = len(sequence.token_ids) - sequence.num_scheduled < 2 * len(victims)
            paused.update(victims if is_short and self._may_pause else ())
        self._may_pause = not (paused or self._pacer)  # never twice in a row
        return paused

    def _prefix(self, sequence: Sequence) -> list[int] | None:
        """Its cached blocks; None if it should wait for another that is computing the next."""
        blocks, promiser = self.blocks.cached_prefix(sequence)
        return None if promiser and not self._outranks(sequence, [promiser]) else blocks

    def _outranks(self, sequence: Sequence, others: list[Sequence]) -> list[Sequence]:
        if not self._policy.may_displace:
            return []
        own = self._describe(sequence)
        return [each for each in others if self._policy.displaces(own, self._describe(each))]

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        sequence.counts["num_preemptions"] += 1
        self.requeue(sequence)

    def _describe(self, sequence: Sequence) -> RequestInfo:
        ready = sequence.num_scheduled or self.blocks.num_cached(sequence)
        uncached = max(len(sequence.token_ids) - ready, 0)
        rate = self._forecast.seconds_per_token(self.now)
        return RequestInfo(
            now=self.now,
            arrival=sequence.arrival,
            priority=sequence.priority,
            first_token_due=sequence.first_token_due,
            prompt_tokens=sequence.num_prompt_tokens,
            output_tokens=len(sequence.token_ids) - sequence.num_prompt_tokens,
            max_tokens=sequence.max_length - sequence.num_prompt_tokens,
            uncached_tokens=uncached,
            prefill_seconds=uncached * rate,
            busy_seconds=(self._forecast.tokens_in_flight + len(self.running)) * rate,
            adapter=sequence.variant.adapter,
        )
