"""The sequences that wait to be admitted."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from sortedcontainers import SortedKeyList

from nanoserve.scheduler_svc.bookkeeping import SortKey
from nanoserve.scheduler_svc.sequence import Sequence, by_sort_key

_KEYS_REFRESHED_PER_STEP = 4


class TenantQueues(dict[str, "SortedKeyList[Sequence, SortKey]"]):
    """Each tenant's sequences, with the most urgent first. No list is empty."""

    def add(self, sequence: Sequence) -> None:
        if sequence.tenant not in self:
            self[sequence.tenant] = SortedKeyList(key=by_sort_key)
        self[sequence.tenant].add(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence.tenant in self:
            self[sequence.tenant].discard(sequence)
            if not self[sequence.tenant]:
                del self[sequence.tenant]


class WaitingQueue:
    """Keeps each tenant's waiting sequences in the scheduling policy's order."""

    def __init__(self, policy_key: Callable[[Sequence], tuple[float, ...]]) -> None:
        self._policy_key = policy_key
        self._sequences = TenantQueues()
        self._oldest_key_first: OrderedDict[Sequence, None] = OrderedDict()
        # The sequences on which no work has been spent. Only these may be shed or refused.
        self.new_sequences = TenantQueues()

    def __len__(self) -> int:
        return len(self._oldest_key_first)

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._sequences.values())

    @property
    def tenants(self) -> list[str]:
        return list(self._sequences)

    def of(self, tenant: str) -> Iterable[Sequence]:
        """One tenant's sequences, with the most urgent first."""
        return self._sequences.get(tenant, ())

    def add(self, sequence: Sequence) -> None:
        place = sequence.place
        policy_key = self._policy_key(sequence)
        place.sort_key = SortKey(policy_key, place.arrival, place.sort_key.tie_breaker)
        self._sequences.add(sequence)
        self._oldest_key_first[sequence] = None
        if place.is_new:
            self.new_sequences.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.discard(sequence)
        del self._oldest_key_first[sequence]
        self.new_sequences.discard(sequence)

    def refresh_oldest_keys(self) -> None:
        """Asks the policy again for a few keys, so that a long queue does not slow each step."""
        for sequence in list(islice(self._oldest_key_first, _KEYS_REFRESHED_PER_STEP)):
            self.remove(sequence)
            self.add(sequence)
