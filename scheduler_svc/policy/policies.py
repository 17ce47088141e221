"""Scheduling policies decide which request starts first, and which one is preempted or refused.

A policy sees only copies of the scheduler's data, so it cannot corrupt the queue or the blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

Key = float | tuple[float, ...]


@dataclass(frozen=True)
class RequestInfo:
    """One choice of a request, at the moment `now`. Times are seconds on one clock."""

    now: float
    arrival: float
    priority: int
    first_token_due: float | None  # None if the request has no first-token target
    prompt_tokens: int
    output_tokens: int  # generated so far
    max_tokens: int
    uncached_tokens: int  # the tokens that must be computed before its next token is sampled
    # These two estimates err on the short side, and are 0 while the model's speed is unknown.
    prefill_seconds: float  # the time to compute the uncached tokens
    busy_seconds: float  # the time for the steps in flight, and for the next step's decodes
    adapter: str


class SchedulingPolicy:
    """First come, first served. Override any of the methods to make a policy of your own."""

    # If this is true, `key` is called again for a few waiting requests in each step.
    refreshes_keys = False

    def key(self, request: RequestInfo) -> Key:
        """The request with the lowest key starts first. Equal keys go in order of arrival."""
        return 0

    def displaces(self, waiting: RequestInfo, running: RequestInfo) -> bool:
        """Whether the first request is so much more urgent that it need not wait for the second.

        If so, it may preempt the second, provided that it is new, needs room, and has the lower
        key. It also does not wait for a shared prefix that the second is computing, and their
        prompts do not share a step. For that last rule, either may be waiting or running.
        """
        return False

    def victim(self, running: Sequence[RequestInfo]) -> RequestInfo:
        """Chooses the request to preempt when the cache is full. `running` is sorted by key."""
        return running[-1]

    def refuses(self, request: RequestInfo) -> bool:
        """Whether to turn away a request that has not started.

        This is called when it arrives, while it is next to start, and when its target passes.
        """
        return False


class PriorityPolicy(SchedulingPolicy):
    """Starts the lowest `priority` first. It may preempt those behind it with a higher number."""

    # Waiting for this long makes up for one level of priority, so that no request starves.
    ageing_seconds = 60.0

    def key(self, request: RequestInfo) -> Key:
        return request.arrival + request.priority * self.ageing_seconds

    def displaces(self, waiting: RequestInfo, running: RequestInfo) -> bool:
        return waiting.priority < running.priority


class DeadlinePolicy(SchedulingPolicy):
    """Starts the request with the least slack first, and refuses those that would be late."""

    # A request without a target is ordered as if it had this one, but it is never refused.
    patience_seconds = 60.0

    def key(self, request: RequestInfo) -> Key:
        """The last moment at which it can start. That orders by slack, and never goes stale."""
        due = request.first_token_due
        if due is None:
            due = request.arrival + self.patience_seconds
        return due - request.prefill_seconds

    def refuses(self, request: RequestInfo) -> bool:
        if request.first_token_due is None:
            return False
        earliest_first_token = request.now + request.busy_seconds + request.prefill_seconds
        return earliest_first_token >= request.first_token_due


class ShortestPolicy(SchedulingPolicy):
    """Starts the request with the fewest uncached tokens first."""

    refreshes_keys = True  # because the cache changes while a request waits
    # Each second of waiting takes this many tokens off a request's length, so that none starves.
    tokens_per_second = 10.0

    def key(self, request: RequestInfo) -> Key:
        return request.uncached_tokens + request.arrival * self.tokens_per_second


BUILT_IN = {
    "priority": PriorityPolicy,
    "fcfs": SchedulingPolicy,
    "deadline": DeadlinePolicy,
    "shortest": ShortestPolicy,
}
