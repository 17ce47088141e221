"""The sequences that wait, in their policy's order."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter

from sortedcontainers import SortedKeyList

from nanoserve.scheduler_svc.sequence import Rank, Sequence

_REFRESHED_AT_ONCE = 4


class WaitingQueue:
    def __init__(self, key: Callable[[Sequence], tuple[float, ...]]) -> None:
        self._key = key
        self._all: SortedKeyList[Sequence, Rank] = SortedKeyList(key=attrgetter("rank"))
        self._by_age_of_key: OrderedDict[Sequence, None] = OrderedDict()
        # Those on which no work has been spent.
        self.sheddable: SortedKeyList[Sequence, Rank] = SortedKeyList(key=attrgetter("rank"))

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._all)

    def add(self, sequence: Sequence) -> None:
        sequence.rank = self._key(sequence), *sequence.rank[1:]
        self._all.add(sequence)
        self._by_age_of_key[sequence] = None
        if sequence.is_new:
            self.sheddable.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._all.remove(sequence)
        del self._by_age_of_key[sequence]
        self.sheddable.discard(sequence)

    def refresh_some(self) -> None:
        for sequence in list(islice(self._by_age_of_key, _REFRESHED_AT_ONCE)):
            self.remove(sequence)
            self.add(sequence)
