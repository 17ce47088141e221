"""Shares slots, KV blocks and LoRA slots between tenants by weight.

This is dominant resource fairness. A tenant's *load* is its share of the slots or of the blocks,
whichever is larger, divided by its weight. Room that is free goes to anyone. A sequence that finds
none may preempt those of a tenant whose load is higher than its own tenant's would then be.

Under that rule a sequence that is too large for its tenant's share could wait for ever, and two
could preempt each other for ever. So one sequence at a time can be *protected*: no other tenant
takes its room. Protection goes to a tenant that has had nothing running for long, which may then
preempt anyone. It also goes to a sequence that was preempted repeatedly without getting a token.
"""

import math
from collections import defaultdict

from nanoserve.scheduler_svc.block_manager import BlockManager, CachedPrefix
from nanoserve.scheduler_svc.policy.tenants import TenantAccounts
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence

_SECONDS_UNTIL_STARVED = 30
_PREEMPTIONS_UNTIL_STUCK = 3
_PROTECTED_TOKENS = 256


class RoomShares:
    """Says whose sequences must make room. AdmissionControl preempts them."""

    def __init__(self, accounts: TenantAccounts, running: RunningSet, blocks: BlockManager) -> None:
        self._accounts = accounts
        self._running = running
        self._blocks = blocks
        self._pool = blocks.pool
        self.protected: Sequence | None = None
        self._protected_length = 0  # the protection ends when that sequence has this many tokens
        self._highest_load = 0.0  # no load is higher while a step's admissions are decided

    def load(self, tenant: str, more_slots: int = 0, more_blocks: int = 0) -> float:
        """The tenant's load, if it also held that many more slots and blocks."""
        slots = (len(self._running.of(tenant)) + more_slots) / self._running.num_slots
        blocks = (self._pool.num_held_blocks[tenant] + more_blocks) / self._pool.num_blocks
        return max(slots, blocks) / self._accounts[tenant].weight

    def rank(self, tenant: str) -> tuple[float, float]:
        """The lowest gets room first. Of tenants with nothing running, that is the longest idle."""
        return self.load(tenant), self._accounts[tenant].last_running_at

    def start_step(self, now: float) -> None:
        self._highest_load = max(map(self.load, self._accounts), default=0)
        for tenant, account in self._accounts.items():
            if self._running.of(tenant):
                account.last_running_at = now
        protected = self.protected
        has_had_its_tokens = protected and len(protected.token_ids) >= self._protected_length
        if has_had_its_tokens or (protected and protected not in self._running):
            self.protected = None

    def on_admitted(self, sequence: Sequence, now: float) -> None:
        if not self._accounts.are_several:
            return
        is_stuck = sequence.report.num_preemptions >= _PREEMPTIONS_UNTIL_STUCK
        if self._is_owed_protection(sequence.tenant, now) or (is_stuck and self.protected is None):
            self.protected = sequence
            self._protected_length = len(sequence.token_ids) + _PROTECTED_TOKENS
        account = self._accounts[sequence.tenant]
        account.last_running_at = now
        if sequence.variant.adapter_digest:
            account.adapter_wanted_at = math.inf
        self._highest_load = max(self._highest_load, self.load(sequence.tenant))

    def level_to_clear(self, sequence: Sequence, prefix: CachedPrefix, now: float) -> float | None:
        """The load above which other tenants must give way for the sequence to start.

        It is None if that might not make enough room, so that nobody is preempted in vain.
        """
        num_needed = self._blocks.blocks_to_allocate(sequence, prefix, leaving=[])
        level = self.load(sequence.tenant, 1, num_needed)
        if self._is_owed_protection(sequence.tenant, now):
            level = 0

        # A full server asks this for each tenant in each step, and nearly always nobody is above.
        givers = self._tenants_above(level) if level < self._highest_load else []
        num_given = sum(self._blocks_above(level, tenant) for tenant in givers)
        has_blocks = self._pool.num_free_blocks + num_given >= num_needed
        has_slot = bool(self._running.num_free_slots or givers)
        return level if has_slot and has_blocks else None

    def preemptible(self, level: float) -> list[Sequence]:
        """The sequences that may go, of the tenant with the highest load above `level`, if any."""
        givers = self._tenants_above(level)
        if not givers:
            return []
        richest = max(givers, key=self.load)
        return [seq for seq in self._running.of(richest) if seq is not self.protected]

    def adapter_users_to_preempt(self, tenant: str, now: float) -> list[Sequence]:
        """The fewest sequences that would free a LoRA slot which is due to the tenant, if any."""
        users: defaultdict[str, list[Sequence]] = defaultdict(list)  # by adapter
        adapters: defaultdict[str, set[str]] = defaultdict(set)  # by tenant
        for sequence in self._running:
            if digest := sequence.variant.adapter_digest:
                users[digest].append(sequence)
                adapters[sequence.tenant].add(digest)
        account = self._accounts[tenant]
        level = (len(adapters[tenant]) + 1) / account.weight
        # A tenant that keeps using the base model is never idle, so this wait is timed by itself.
        account.adapter_wanted_at = min(account.adapter_wanted_at, now)
        seconds_waited = now - account.adapter_wanted_at
        is_overdue = not adapters[tenant] and seconds_waited > _SECONDS_UNTIL_STARVED
        if is_overdue or self._is_owed_protection(tenant, now):
            level = 0

        def must_give_way(user: Sequence) -> bool:
            held = len(adapters[user.tenant]) / self._accounts[user.tenant].weight
            return held > level and user is not self.protected

        freeable = [each for each in users.values() if all(map(must_give_way, each))]
        return min(freeable, key=len, default=[])

    def _is_owed_protection(self, tenant: str, now: float) -> bool:
        idle_seconds = now - self._accounts[tenant].last_running_at
        return self.protected is None and idle_seconds > _SECONDS_UNTIL_STARVED

    def _tenants_above(self, level: float) -> list[str]:
        """The tenants with a load above `level`, and with a sequence that may be preempted."""
        return [
            tenant
            for tenant in self._accounts
            if self.load(tenant) > level
            and any(sequence is not self.protected for sequence in self._running.of(tenant))
        ]

    def _blocks_above(self, level: float, tenant: str) -> float:
        """The blocks that the tenant gives up at least, if it is preempted down to `level`."""
        num_kept = level * self._accounts[tenant].weight * self._pool.num_blocks
        if self.protected and self.protected in self._running.of(tenant):
            entries = self._blocks.held_entries(self.protected)
            num_kept += sum(len(entry.block_ids) for entry in entries)
        return max(self._pool.num_held_blocks[tenant] - num_kept, 0)
