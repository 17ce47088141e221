"""Decides what runs in each step.

There are no prefill and decode phases. A sequence has tokens that are known and tokens that are
computed, and each step shares one token budget among the sequences that are behind. Those that are
one token behind (decodes) come first. Those that are further behind (prefills) get the rest, for
which tenants take turns by weight, and the policy orders each tenant's own. A prefill is a prompt,
or a preempted sequence that is being recomputed.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from typing import Any

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.policy.admission import AdmissionControl
from nanoserve.scheduler_svc.policy.advisor import PolicyAdvisor
from nanoserve.scheduler_svc.policy.budget import TokenBudget
from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.policy.gap_limit import GapLimit
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.policy.passing import PassingRule
from nanoserve.scheduler_svc.policy.room_shares import RoomShares
from nanoserve.scheduler_svc.policy.tenants import TenantAccounts
from nanoserve.scheduler_svc.policy.time_shares import TimeShares
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence, by_sort_key
from nanoserve.scheduler_svc.speculation.speculator import Speculator
from nanoserve.scheduler_svc.step import Step
from nanoserve.scheduler_svc.waiting_queue import WaitingQueue


class Planner:
    """Builds each step from the running and the waiting sequences."""

    def __init__(
        self, limits: Capabilities, policy: GuardedPolicy, max_gap_ms: float | None
    ) -> None:
        self._limits = limits
        self.blocks = BlockManager(limits)
        self.running = RunningSet(limits, self.blocks)
        self.cost_model = CostModel(limits)
        self.advisor = PolicyAdvisor(policy, self.running, self.blocks, self.cost_model)
        self.waiting = WaitingQueue(self.advisor.key)
        self.accounts = TenantAccounts()
        self._room_shares = RoomShares(self.accounts, self.running, self.blocks)
        self.admission = AdmissionControl(
            self.waiting, self.running, self.blocks, self.advisor, self._room_shares
        )
        self._time_shares = TimeShares(self.accounts, self.cost_model)
        self._gap_limit = GapLimit(limits, self.cost_model, max_gap_ms)
        self._passing = PassingRule(limits, self.blocks, self.cost_model, self.advisor)
        self.speculator: Speculator | None = None
        if limits.max_drafts:
            has_max_gap = max_gap_ms not in (None, math.inf)
            self.speculator = Speculator(limits, self.blocks, self.cost_model, has_max_gap)

    def plan(self, now: float, suspect: Sequence | None) -> Step | None:
        """Returns the next step, or None if nothing can run until a step in flight is committed.

        A `suspect` may have crashed the workers, and runs alone. Every preemption comes before the
        step gets its first chunk, so no preempted sequence is in the plan.
        """
        # 1. If there is a suspect, preempt everything else. Otherwise admit the sequences that may
        # preempt others.
        self._room_shares.start_step(now)
        if suspect:
            self._make_room_for_suspect(suspect, now)
        else:
            self._admit_by_preempting(now)

        # 2. Each decode gets one token. If the cache is full, that preempts other sequences, and
        # then nothing is admitted, because it would only be preempted again.
        step = Step(now)
        num_preemptions = self.admission.num_preemptions
        decodes, prefills = self._sequences_behind()
        decodes = self._decodes_to_run(decodes, prefills)
        decodes, prefills = self._allocate_or_preempt(decodes, prefills)
        step.add_decodes(decodes)
        may_admit = not suspect and self.admission.num_preemptions == num_preemptions

        # 3. Prefills share the rest of the token budget, which latency targets may also cut.
        budget = TokenBudget(step, self._limits, self.cost_model, self._gap_limit)
        left_wanting = self._add_prefills_in_turn(step, budget, prefills, may_admit)
        if not step.chunks:
            return None

        # 4. Draft tokens take what is still left, where they are likely to pay.
        if self.speculator:
            self.speculator.add_drafts(step, budget.num_tokens_left)

        step.write_plan(self.blocks)
        self.cost_model.on_planned(step)
        self._time_shares.charge(step, left_wanting)
        return step

    def _make_room_for_suspect(self, suspect: Sequence, now: float) -> None:
        self.admission.preempt_all_but(suspect)
        if suspect not in self.running:
            self.waiting.remove(suspect)
            self.admission.admit(suspect, now)

    def _admit_by_preempting(self, now: float) -> None:
        if self.advisor.refreshes_keys:
            self.waiting.refresh_oldest_keys()
        if self.accounts.are_several:
            self.admission.admit_by_share(self._limits.max_num_batched_tokens, now)
        for tenant in self.waiting.tenants:
            self.admission.admit_urgent(tenant, now)

    def _sequences_behind(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the decodes, and the prefills with the most urgent first."""
        decodes = []
        prefills = []
        for sequence in self.running:
            length = len(sequence.token_ids) + sequence.num_pending_tokens
            num_behind = length - sequence.num_scheduled
            if num_behind > 1:
                prefills.append(sequence)
            elif num_behind == 1 and length < sequence.length_limit:
                decodes.append(sequence)
        return decodes, sorted(prefills, key=by_sort_key)

    def _decodes_to_run(self, decodes: list[Sequence], prefills: list[Sequence]) -> list[Sequence]:
        num_stages = self._limits.pipeline_parallel_size
        if num_stages > 1:
            # A token that a step in flight is sampling is known only to the last stage, and it is
            # the first stage that needs it.
            decodes = [sequence for sequence in decodes if not sequence.num_pending_tokens]
        decodes = self._time_shares.decodes_in_turn(decodes, prefills)
        # A pipeline splits the sequences into one batch for each stage, to keep all stages busy.
        batch_size = math.ceil(len(self.running) / num_stages)
        return decodes[: min(batch_size, self._limits.max_num_batched_tokens)]

    def _allocate_or_preempt(
        self, decodes: list[Sequence], prefills: list[Sequence]
    ) -> tuple[list[Sequence], list[Sequence]]:
        """Gives a new block to each sequence whose last one is full. Returns those that can run.

        A prefill has its blocks already, unless its sliding window could not get them all.
        """
        full = [seq for seq in decodes + prefills if seq.num_scheduled == seq.capacity]
        if not full:
            return decodes, prefills
        for sequence in full:
            self.admission.allocate_or_preempt(sequence)
        # This leaves out those that got no block, and those that were preempted and have none.
        decodes = [seq for seq in decodes if seq.num_scheduled < seq.capacity]
        prefills = [seq for seq in prefills if seq.num_scheduled < seq.capacity]
        return decodes, prefills

    def _add_prefills_in_turn(
        self, step: Step, budget: TokenBudget, prefills: list[Sequence], may_admit: bool
    ) -> str | None:
        """Serves one tenant after another. Returns the one in whose turn the budget ran out."""
        if self.accounts.are_several:
            budget.keep_short()
        for tenant in self._time_shares.in_turn():
            own_prefills = [sequence for sequence in prefills if sequence.tenant == tenant]
            queue = self.waiting.of(tenant) if may_admit else ()
            self._add_prefills(step, budget, own_prefills, queue)
            if budget.is_spent:
                return tenant
        return None

    def _add_prefills(
        self, step: Step, budget: TokenBudget, running: list[Sequence], queue: Iterable[Sequence]
    ) -> None:
        """Adds one tenant's prefills in the policy's order, but for short prompts that pass."""
        budget.start_tenant()
        # This comes first, because a waiting sequence's room is checked ahead of its turn.
        for sequence in running:
            self.blocks.grow_windows(sequence, budget.num_tokens_left)

        if (protected := self._room_shares.protected) and protected in running:
            # Other tenants may be waiting for its room, so nothing of its own tenant's delays it.
            first = [protected]
            self._add_in_order(step, budget, first, (), key=by_sort_key)
        elif first := self._passing.passers(running, queue):
            self._add_passers(step, budget, first, passed=running[0])
        rest = [sequence for sequence in running if sequence not in first]
        self._add_in_order(step, budget, rest, queue, key=by_sort_key)

    def _add_passers(
        self, step: Step, budget: TokenBudget, passers: list[Sequence], passed: Sequence
    ) -> None:
        budget.keep_short()
        work_before = self.cost_model.step_work(step)
        started = [sequence for sequence in passers if sequence in self.running]
        waiting = [sequence for sequence in passers if sequence not in self.running]
        self._add_in_order(step, budget, started, waiting, key=passers.index)
        passed.work_passed_by += self.cost_model.step_work(step) - work_before

    def _add_in_order(
        self,
        step: Step,
        budget: TokenBudget,
        running: list[Sequence],
        queue: Iterable[Sequence],
        key: Callable[[Sequence], Any],
    ) -> None:
        """Adds a chunk of each prefill, whether running or waiting, until the budget is spent."""
        most_urgent: Sequence | None = None
        admitted = []
        for sequence in heapq.merge(running, self.admission.admissible(queue), key=key):
            if not budget.has_room_for(sequence):
                budget.close()
                break
            if most_urgent is None:
                most_urgent = sequence
            elif self.advisor.displaces(most_urgent, sequence):
                # Do not batch a much less urgent prompt with the most urgent one, because the
                # longer step would delay the urgent one's first token.
                break
            if sequence not in self.running:
                self.admission.admit(sequence, step.planned_at)
                self.blocks.grow_windows(sequence, budget.num_tokens_left)
                admitted.append(sequence)
            budget.add_prefill_chunk(sequence)
        # The loop above reads the queue, which therefore must not change until it is over.
        for sequence in admitted:
            self.waiting.remove(sequence)
