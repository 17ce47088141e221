"""Makes a chat fit by dropping its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from nanoserve.common.api.chat import Json

_KEPT_ROLES = "system", "developer"


def fit(
    messages: Sequence[Json], encode: Callable[[Sequence[Json]], list[int]], limit: int
) -> tuple[list[int], int]:
    """The ids of the longest ending that fits, or else of the last turn; and the messages dropped.

    A turn begins with a user's message, so a tool's result never loses its call.
    """

    @cache
    def from_index(start: int) -> tuple[list[int], int]:
        kept = [m for i, m in enumerate(messages) if i >= start or m["role"] in _KEPT_ROLES]
        return encode(kept), len(messages) - len(kept)

    def fits(start: int) -> bool:
        return len(from_index(start)[0]) <= limit

    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not starts or fits(0):
        return from_index(0)
    return from_index(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
