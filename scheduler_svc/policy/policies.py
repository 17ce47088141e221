"""Who starts first, and who gives way. A policy sees copies, so it cannot touch the blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

Key = float | tuple[float, ...]


@dataclass(frozen=True)
class RequestInfo:
    """One choice of a request, at the moment `now`. Times are seconds on one clock."""

    now: float
    arrival: float
    priority: int
    first_token_due: float | None
    prompt_tokens: int
    output_tokens: int  # so far
    max_tokens: int
    uncached_tokens: int  # that it must compute before its next token
    prefill_seconds: float  # an estimate of the time for those
    busy_seconds: float  # an estimate for the steps in flight, and the streams in the next
    adapter: str


class SchedulingPolicy:
    """First come, first served. Override any of the methods."""

    refreshes_keys = False  # whether `key` is asked again, for a few waiting requests in each step

    def key(self, request: RequestInfo) -> Key:
        """The lowest goes first; equal keys go in order of arrival."""
        return 0

    def displaces(self, waiting: RequestInfo, running: RequestInfo) -> bool:
        """Whether a new request may take the place of one whose key is higher."""
        return False

    def victim(self, running: Sequence[RequestInfo]) -> RequestInfo:
        """Who gives up its blocks when the cache is full. They come in the order of their keys."""
        return running[-1]

    def refuses(self, request: RequestInfo) -> bool:
        """Asked when a request arrives, while it is next to start, and when its target passes."""
        return False


class PriorityPolicy(SchedulingPolicy):
    ageing_seconds = 60.0  # of waiting, that make up for one level of priority

    def key(self, request: RequestInfo) -> Key:
        return request.arrival + request.priority * self.ageing_seconds

    def displaces(self, waiting: RequestInfo, running: RequestInfo) -> bool:
        return waiting.priority < running.priority


class DeadlinePolicy(SchedulingPolicy):
    patience_seconds = 60.0  # stands in for a missing target, but only in the order

    def key(self, request: RequestInfo) -> Key:
        """The last moment to start. All slack shrinks at one rate, so this is its order."""
        due = request.first_token_due
        due = request.arrival + self.patience_seconds if due is None else due
        return due - request.prefill_seconds

    def refuses(self, request: RequestInfo) -> bool:
        soonest = request.now + request.busy_seconds + request.prefill_seconds
        return request.first_token_due is not None and soonest >= request.first_token_due


class ShortestPolicy(SchedulingPolicy):
    refreshes_keys = True  # the cache changes while a request waits
    tokens_per_second = 10.0  # that waiting takes off a request's length, so that none starves

    def key(self, request: RequestInfo) -> Key:
        return request.uncached_tokens + request.arrival * self.tokens_per_second


BUILT_IN = {
    "priority": PriorityPolicy,
    "fcfs": SchedulingPolicy,
    "deadline": DeadlinePolicy,
    "shortest": ShortestPolicy,
}
