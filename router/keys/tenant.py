"""A tenant: the callers that share one name, and so its share, rates, bill and prefix cache."""

import time
from fnmatch import fnmatchcase

from nanoserve.protos.scheduler_pb2 import Share
from nanoserve.router.keys.keys_file import KeyEntry
from nanoserve.router.keys.rate_limit import Clock, RateLimit

# A tenant's streams pause when its output alone is this far past its rate, and go on when the debt
# is down to the second figure. So an ordinary answer never pauses, and an endless one comes in
# bursts, at the tenant's rate.
_PAUSE_DEBT_SECONDS = 60
_CONTINUE_DEBT_SECONDS = 50


class Tenant:
    """One name's limits and balances. It outlives reloads of the keys file, as its calls do."""

    def __init__(self, entry: KeyEntry, clock: Clock) -> None:
        self.name = entry.name  # empty on a router without keys
        self.request_limit = RateLimit("requests_per_minute", None, clock)
        self.token_limit = RateLimit("tokens_per_minute", None, clock)
        # Prompts are left out of this one, so that a long prompt does not pause its own answer.
        self._output_limit = RateLimit("tokens_per_minute", None, clock)
        self.may_be_paused = True  # until its router drains
        self.update(entry)

    def update(self, entry: KeyEntry) -> None:
        self.models = entry.models
        self.share = None
        if self.name:
            self.share = Share(tenant=self.name, weight=entry.weight, may_outrank=entry.may_outrank)
        self.request_limit.set_rate(entry.requests_per_minute)
        self.token_limit.set_rate(entry.tokens_per_minute)
        self._output_limit.set_rate(entry.tokens_per_minute)

    def spend_output(self, num_tokens: int) -> None:
        self.token_limit.spend(num_tokens)
        self._output_limit.spend(num_tokens)

    @property
    def must_pause(self) -> bool:
        return self._debt_seconds(self._output_limit) > _PAUSE_DEBT_SECONDS

    @property
    def may_continue(self) -> bool:
        return self._debt_seconds(self._output_limit) < _CONTINUE_DEBT_SECONDS

    @property
    def input_pause_seconds(self) -> float:
        """How long a call that sends its input in batches must wait before the next one."""
        return max(self._debt_seconds(self.token_limit) - _PAUSE_DEBT_SECONDS, 0)

    def _debt_seconds(self, limit: RateLimit) -> float:
        return limit.wait_seconds if self.may_be_paused else 0

    def may_use(self, name: str) -> bool:
        """Whether its `models` have this name of a model or an adapter."""
        patterns = self.models
        return patterns is None or any(matches(name, pattern) for pattern in patterns)


# This stands for a caller whose key has not been accepted. It has no name and no limits.
UNKNOWN_TENANT = Tenant(KeyEntry(), time.monotonic)


def matches(name: str, pattern: str) -> bool:
    """Only * is special in a pattern, because a name may hold any other sign."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
