"""Who may call, and how much."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, overloaded
from nanoserve.router.access import client_keys


class Allowance:
    """A token bucket that holds one minute's worth. It may go into debt: an answer's length is
    known only at its end."""

    def __init__(self, name: str, per_minute: int | None, clock: Callable[[], float]) -> None:
        self._name, self._per_minute, self._clock = name, per_minute, clock
        self._balance, self._updated = float(per_minute or 0), clock()

    def check(self) -> None:
        self.spend(0)
        if self._per_minute and self._balance < 1:
            wait = (1 - self._balance) * 60 / self._per_minute
            message = f"this key has used up its {self._name}, {self._per_minute:,}"
            raise NanoserveError(Reason.RATE_LIMITED, message, retry_after=wait)

    def spend(self, amount: int) -> None:
        if self._per_minute:
            earned = ((now := self._clock()) - self._updated) * self._per_minute / 60
            self._balance = min(self._balance + earned, self._per_minute) - amount
            self._updated = now


class Tenant:
    """The holder of one key."""

    def __init__(self, name: str, settings: Settings, clock: Callable[[], float]) -> None:
        self.name = name
        self.requests = Allowance("requests_per_minute", settings.requests_per_minute, clock)
        self.tokens = Allowance("tokens_per_minute", settings.tokens_per_minute, clock)


class Gate:
    """Keys are kept and compared as digests, so neither timing nor a salt gives one away."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        keys = client_keys(settings)
        if settings.admin_key in keys:
            raise NanoserveError(Reason.INVALID_SETTING, "admin_key must not be among api_keys")
        self._tenants = {name: Tenant(name, settings, clock) for name in map(_digest, keys)}
        self._everyone = None if keys else Tenant("", settings, clock)
        self._admin = settings.admin_key and _digest(settings.admin_key)
        self._max_streams = settings.max_streams
        self._num_open = 0
        self.is_closed = False

    @contextmanager
    def admit(self, authorization: str) -> Iterator[Tenant]:
        tenant = self._everyone or self._tenants.get(_digest(_bearer(authorization)))
        if tenant is None:
            message = "the API key is missing or wrong; send 'authorization: Bearer KEY'"
            raise NanoserveError(Reason.UNAUTHENTICATED, message)
        if self.is_closed:
            raise NanoserveError(Reason.UNAVAILABLE, "this router is shutting down")
        if self._num_open >= self._max_streams:
            raise overloaded(f"{self._max_streams:,} calls are open")
        tenant.requests.check()
        tenant.tokens.check()
        tenant.requests.spend(1)
        self._num_open += 1
        try:
            yield tenant
        finally:
            self._num_open -= 1

    def admit_admin(self, authorization: str) -> None:
        if _digest(_bearer(authorization)) != self._admin:
            cause = "need the admin key" if self._admin else "are off, because admin_key is not set"
            raise NanoserveError(Reason.PERMISSION_DENIED, f"admin calls {cause}")


def _bearer(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
