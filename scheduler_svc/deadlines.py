"""Keeps track of when sequences time out, and when their first tokens are due."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Deadlines(Generic[Item]):
    """A set of items, each of which is due at some time."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Item]] = []  # may still hold discarded items
        self._items: set[Item] = set()
        self._tie_breakers = itertools.count()

    def add(self, item: Item, due: float) -> None:
        self._items.add(item)
        heapq.heappush(self._heap, (due, next(self._tie_breakers), item))

    def discard(self, item: Item) -> None:
        self._items.discard(item)
        # Discarded items with distant deadlines would pile up, so they are swept out at times.
        if len(self._heap) > 2 * len(self._items):
            self._heap = [entry for entry in self._heap if entry[2] in self._items]
            heapq.heapify(self._heap)

    def pop_due(self, now: float) -> list[Item]:
        """Removes and returns the items that are due by `now`, the earliest first."""
        due = []
        while self._heap and self._heap[0][0] <= now:
            _, _, item = heapq.heappop(self._heap)
            if item in self._items:
                self._items.remove(item)
                due.append(item)
        return due
