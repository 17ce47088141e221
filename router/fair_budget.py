"""Shares something scarce between API keys, such as the memory for buffers, or connections."""

from collections import Counter

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import overloaded

# A body or a reply of this size costs no more than the connection that carries it.
SMALL_BYTES = 64 << 10
# A request of this size is not charged once it has arrived. It is about 250,000 tokens of text.
_ORDINARY_REQUEST_BYTES = 1 << 20


class FairBudget:
    """An amount from which keys take, and to which they give back.

    A key may hold `ratio` times what is still free. So one key alone gets ratio / (ratio + 1) of
    the total, and whatever it does, there is room for the next key.
    """

    def __init__(self, total: int, ratio: int, problem: str) -> None:
        """`problem` is what a key that asks for too much is told."""
        self.total = total
        self._free = total
        self._ratio = ratio
        self._problem = problem
        self._held: Counter[str] = Counter()

    def take(self, key: str, amount: int) -> None:
        """Raises OVERLOADED if the key may not have that much more."""
        # A key that holds nothing may take all that is free, or its one large call could starve.
        held = self._held[key]
        free_after = self._free - amount
        if free_after < 0 or (held and held + amount > self._ratio * free_after):
            raise overloaded(self._problem)
        self._held[key] += amount
        self._free = free_after

    def give_back(self, key: str, amount: int) -> None:
        self._free += amount
        self._held[key] -= amount
        if not self._held[key]:
            del self._held[key]


def buffer_budget(total_mib: int = Settings.max_buffer_mib) -> FairBudget:
    problem = "this key has too many bytes in requests and unread replies"
    return FairBudget(total_mib << 20, ratio=3, problem=problem)


def connection_budget(num_connections: int) -> FairBudget:
    """The connections of one port that carry calls. One is always left for a newcomer to use."""
    return FairBudget(num_connections - 1, ratio=7, problem="this key has too many connections")


class CallBuffers:
    """What one call holds of the budget for buffers: its request, and a reply that is being sent.

    The methods that set a size raise OVERLOADED if the key has no room for it.
    """

    def __init__(self, budget: FairBudget, key: str) -> None:
        self._budget = budget
        self._key = key
        self._request_bytes = 0
        self._reply_bytes = 0

    def expect_request(self, size: int) -> None:
        """Reserves room for a request that is still arriving."""
        if size > max(SMALL_BYTES, self._request_bytes):
            self._request_bytes = self._resize(self._request_bytes, size)

    def keep_request(self, size: int) -> None:
        """Charges for a request that has arrived, and has been decompressed."""
        excess = max(0, size - _ORDINARY_REQUEST_BYTES)
        self._request_bytes = self._resize(self._request_bytes, excess)

    def hold_reply(self, size: int) -> None:
        """Charges for a reply, or for a piece of a stream in place of the piece before it.

        A reply counts for half of the budget at most, so that one of any size can be sent.
        """
        size = min(size, self._budget.total // 2)
        if size > SMALL_BYTES or self._reply_bytes:
            self._reply_bytes = self._resize(self._reply_bytes, size if size > SMALL_BYTES else 0)

    def release(self) -> None:
        self.keep_request(0)
        self.hold_reply(0)

    def _resize(self, old: int, new: int) -> int:
        if new > old:
            self._budget.take(self._key, new - old)
        elif new < old:
            self._budget.give_back(self._key, old - new)
        return new
