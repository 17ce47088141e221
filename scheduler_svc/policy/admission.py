"""Moves sequences between the waiting queue and the running set: admission and preemption."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice

from nanoserve.scheduler_svc.block_manager import BlockManager, CachedPrefix
from nanoserve.scheduler_svc.policy.advisor import PolicyAdvisor
from nanoserve.scheduler_svc.policy.room_shares import RoomShares
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence, by_sort_key
from nanoserve.scheduler_svc.waiting_queue import WaitingQueue

# A step looks at as many waiting sequences as there are free slots, and at most this many more.
_LOOK_AHEAD = 256


class AdmissionControl:
    """Decides which waiting sequences may start, and which running ones must make room."""

    def __init__(
        self,
        waiting: WaitingQueue,
        running: RunningSet,
        blocks: BlockManager,
        advisor: PolicyAdvisor,
        shares: RoomShares,
    ) -> None:
        self.num_preemptions = 0
        self._waiting = waiting
        self._running = running
        self._blocks = blocks
        self._advisor = advisor
        self._shares = shares

    def admissible(self, queue: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yields the waiting sequences that can start, until one does not fit in the cache.

        Each is checked only when it is asked for, so the check sees the admissions before it.
        """
        # A sequence that waits for a shared prefix is skipped, but a slot stays free for it.
        for sequence in islice(self._with_room_for_adapter(queue), self._running.num_free_slots):
            prefix = self._prefix_to_start_from(sequence)
            if prefix is None:
                continue
            if not self._running.has_room(sequence, prefix):
                return
            yield sequence

    def admit(self, sequence: Sequence, now: float) -> None:
        """Starts a sequence that fits. The caller must also take it out of the waiting queue."""
        self._running.add(sequence, self._blocks.cached_prefix(sequence), now)
        self._shares.on_admitted(sequence, now)

    def admit_by_share(self, step_tokens: int, now: float) -> None:
        """Admits for the tenants with the lowest loads first, and preempts those above them.

        A tenant's admissions stop once it has `step_tokens` to compute. More would take room from
        the others long before it could be used.
        """
        tenants = [
            (self._shares.rank(tenant), sum(map(_num_uncomputed, self._running.of(tenant))), tenant)
            for tenant in self._waiting.tenants
        ]
        heapq.heapify(tenants)
        while tenants:
            _, num_tokens, tenant = heapq.heappop(tenants)
            if num_tokens < step_tokens and (head := self._make_room_by_share(tenant, now)):
                self._waiting.remove(head)
                self.admit(head, now)
                num_tokens += 1 + _num_uncomputed(head)
                heapq.heappush(tenants, (self._shares.rank(tenant), num_tokens, tenant))

    def admit_urgent(self, tenant: str, now: float) -> None:
        """Admits from the head of a tenant's queue while it may displace that tenant's others."""
        if not self._advisor.may_displace:
            return
        while True:
            head = next(self._with_room_for_adapter(self._waiting.of(tenant)), None)
            # A sequence that has been preempted displaces nobody, or two could take turns for ever.
            if head is None or head.was_ever_admitted:
                return
            if not self._make_room_by_displacing(head):
                return
            self._waiting.remove(head)
            self.admit(head, now)

    def allocate_or_preempt(self, sequence: Sequence) -> None:
        """Gets a running sequence a block for its next token, and preempts while none is free.

        The tenant with the highest load gives way. The victim may be this very sequence.
        """
        while sequence in self._running:
            if self._blocks.grow(sequence, sequence.num_scheduled + 1):
                return
            # Do not preempt for a sequence that is in a step in flight. Every preemption then
            # follows some progress, which prevents livelock.
            if sequence.num_committed < sequence.num_scheduled:
                return
            candidates = self._shares.preemptible(level=0) or self._running.of(sequence.tenant)
            self._preempt(self._advisor.choose_victim(candidates))

    def preempt_all_but(self, sequence: Sequence) -> None:
        for other in list(self._running):
            if other is not sequence:
                self._preempt(other)

    def requeue(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks, and has it wait to be recomputed."""
        self._running.remove(sequence)
        self._waiting.add(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        sequence.report.count_preemption()
        self.requeue(sequence)

    def _make_room_by_share(self, tenant: str, now: float) -> Sequence | None:
        """Returns the tenant's next sequence if there is room for it, after any preemptions."""
        queue = self._waiting.of(tenant)
        head = next(iter(queue), None)
        victims = []
        if head and not self._running.has_room_for_adapter(head):
            victims = self._shares.adapter_users_to_preempt(tenant, now)
            if not victims:
                head = next(self._with_room_for_adapter(queue), None)
        if head is None or (prefix := self._prefix_to_start_from(head)) is None:
            return None
        level = self._shares.level_to_clear(head, prefix, now)
        if level is None:
            return None

        for victim in victims:
            self._preempt(victim)
        while not self._running.has_room(head, prefix):
            candidates = self._shares.preemptible(level)
            if not candidates:  # an outranking sequence shares the blocks that were to be freed
                return None
            self._preempt(self._advisor.choose_victim(candidates))
        return head

    def _make_room_by_displacing(self, sequence: Sequence) -> bool:
        """Preempts as few sequences as it takes for this one to fit, the least urgent first.

        Returns False, and preempts nobody, if it may displace nobody or would still not fit.
        """
        sort_key = sequence.place.sort_key
        own = self._running.of(sequence.tenant)
        less_urgent = [other for other in own if other.place.sort_key > sort_key]
        if not less_urgent:
            return False
        prefix = self._prefix_to_start_from(sequence)
        if prefix is None:
            return False
        victims = sorted(self._advisor.displaced_by(sequence, less_urgent), key=by_sort_key)
        if not victims or not self._running.has_room(sequence, prefix, without=victims):
            return False
        while not self._running.has_room(sequence, prefix):
            self._preempt(victims.pop())
        return True

    def _with_room_for_adapter(self, queue: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yields the first sequences of the queue, except those that must wait for a LoRA slot.

        Once one sequence waits for a LoRA slot, only requests for the base model may pass it.
        Otherwise the loaded adapters could stay in use for ever, and it would starve.
        """
        is_adapter_waiting = False
        for sequence in islice(queue, self._running.num_free_slots + _LOOK_AHEAD):
            if not is_adapter_waiting and not self._running.has_room_for_adapter(sequence):
                is_adapter_waiting = True
            if not is_adapter_waiting or not sequence.variant.adapter:
                yield sequence

    def _prefix_to_start_from(self, sequence: Sequence) -> CachedPrefix | None:
        """The sequence's cached prefix, or None if it should wait for a longer one.

        It waits while another sequence is computing blocks that they share, unless it could
        displace that one: an urgent request must not depend on the progress of a less urgent one.
        """
        if self._blocks.is_awaiting_writer(sequence):
            return None
        prefix = self._blocks.cached_prefix(sequence)
        may_wait = prefix.writer and not self._advisor.displaces(sequence, prefix.writer)
        return None if may_wait and self._blocks.ask_writer(sequence, prefix) else prefix


def _num_uncomputed(sequence: Sequence) -> int:
    """The tokens that a running sequence has yet to prefill. It is 0 for one that decodes."""
    return max(len(sequence.token_ids) - 1 - sequence.num_scheduled, 0)
