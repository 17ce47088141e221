"""Learns from the steps that have run how long a prompt's tokens take.

It errs on the short side, since a request that is refused on its word gets no second chance.
"""

import math

from nanoserve.scheduler_svc.step import Step

_LEAST_TOKENS = 16  # a smaller step's time says little about a prompt's
_MEMORY = 0.8  # the weight that earlier steps keep
_STALE_SECONDS = 30  # else one slow step could have every request refused for ever


class Forecast:
    def __init__(self) -> None:
        self.tokens_in_flight = 0
        self._seconds = self._tokens = 0.0
        self._last_commit = self._learnt_at = 0.0
        self._shortest = math.inf  # a step's fixed cost is no more than this

    def seconds_per_token(self, now: float) -> float:
        """0 while it is not known."""
        is_known = self._tokens and now < self._learnt_at + _STALE_SECONDS
        return self._seconds / self._tokens if is_known else 0

    def learn(self, step: Step, now: float) -> float:
        """Returns the time that the step had the workers to itself."""
        seconds, self._last_commit = now - max(step.planned_at, self._last_commit), now
        self.tokens_in_flight -= step.num_tokens
        self._shortest = min(self._shortest, seconds)
        if step.num_tokens >= _LEAST_TOKENS and not step.chunks[-1].is_decoding:
            memory = _MEMORY if self.seconds_per_token(now) else 0
            self._seconds = memory * self._seconds + seconds - self._shortest
            self._tokens = memory * self._tokens + step.num_tokens
            self._learnt_at = now
        return seconds
