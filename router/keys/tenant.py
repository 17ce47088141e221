"""A tenant: the callers that share one name, and so its share, rates, bill and prefix cache."""

from fnmatch import fnmatchcase

from nanoserve.protos.scheduler_pb2 import Share
from nanoserve.router.keys.keys_file import KeyEntry
from nanoserve.router.keys.rate_limit import Clock, RateLimit


class Tenant:
    """One name's limits and balances. It outlives reloads of the keys file, as its calls do."""

    def __init__(self, entry: KeyEntry, clock: Clock) -> None:
        self.name = entry.name  # empty on a router without keys
        self.request_limit = RateLimit("requests_per_minute", None, clock)
        self.token_limit = RateLimit("tokens_per_minute", None, clock)
        self.update(entry)

    def update(self, entry: KeyEntry) -> None:
        self.models = entry.models
        self.share = None
        if self.name:
            self.share = Share(tenant=self.name, weight=entry.weight, may_outrank=entry.may_outrank)
        self.request_limit.set_rate(entry.requests_per_minute)
        self.token_limit.set_rate(entry.tokens_per_minute)

    def may_use(self, name: str) -> bool:
        """Whether its `models` have this name of a model or an adapter."""
        patterns = self.models
        return patterns is None or any(matches(name, pattern) for pattern in patterns)


def matches(name: str, pattern: str) -> bool:
    """Only * is special in a pattern, because a name may hold any other sign."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
