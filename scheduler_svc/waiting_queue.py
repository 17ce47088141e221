"""The sequences that wait to be admitted."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from sortedcontainers import SortedKeyList

from nanoserve.scheduler_svc.bookkeeping import SortKey
from nanoserve.scheduler_svc.sequence import Sequence, by_sort_key

_KEYS_REFRESHED_PER_STEP = 4


class WaitingQueue:
    """Keeps the waiting sequences in the scheduling policy's order, with the most urgent first."""

    def __init__(self, policy_key: Callable[[Sequence], tuple[float, ...]]) -> None:
        self._policy_key = policy_key
        self._sequences: SortedKeyList[Sequence, SortKey] = SortedKeyList(key=by_sort_key)
        self._oldest_key_first: OrderedDict[Sequence, None] = OrderedDict()
        # The sequences on which no work has been spent. Only these may be shed or refused.
        self.new_sequences: SortedKeyList[Sequence, SortKey] = SortedKeyList(key=by_sort_key)

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        place = sequence.place
        policy_key = self._policy_key(sequence)
        place.sort_key = SortKey(policy_key, place.arrival, place.sort_key.tie_breaker)
        self._sequences.add(sequence)
        self._oldest_key_first[sequence] = None
        if place.is_new:
            self.new_sequences.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)
        del self._oldest_key_first[sequence]
        self.new_sequences.discard(sequence)

    def refresh_oldest_keys(self) -> None:
        """Asks the policy again for a few keys, so that a long queue does not slow each step."""
        for sequence in list(islice(self._oldest_key_first, _KEYS_REFRESHED_PER_STEP)):
            self.remove(sequence)
            self.add(sequence)
