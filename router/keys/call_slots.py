"""Divides a limit on open calls between tenants."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# One slot in this many is in the reserve. It is also how many slots a tenant may hold for each
# free one outside the reserve.
_RATIO = 32
# A tenant may take from the reserve while this many slots are free for each of its own.
_RESERVE_RATIO = 4


class CallSlots:
    """Counts open calls by tenant, and refuses the tenants that hold the most as slots run short.

    A tenant may hold only so many slots for each one that is free. So one that is alone gets about
    94% of them, and busy tenants approach equal parts as their calls end. A small reserve goes only
    to tenants that hold few, so that it takes many floods at once to shut a newcomer out.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.num_open = 0
        self.by_tenant: Counter[str] = Counter()
        self._reserve = max(limit // _RATIO, 1)

    def has_room(self, tenant: str, is_shared: bool) -> bool:
        """Without `is_shared` there is no other tenant, so nothing is held back."""
        num_free = self.limit - self.num_open
        if not is_shared:
            return num_free > 0
        num_held = self.by_tenant[tenant]
        if num_held < _RATIO * (num_free - self._reserve):
            return True
        return num_held * _RESERVE_RATIO < num_free

    @contextmanager
    def holding(self, tenant: str) -> Iterator[None]:
        self.num_open += 1
        self.by_tenant[tenant] += 1
        try:
            yield
        finally:
            self.num_open -= 1
            self.by_tenant[tenant] -= 1
