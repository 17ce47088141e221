"""Decides who may call the router, and how often.

The command line imports this module before it starts a server, so it must stay cheap to import.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from nanoserve.common.cluster.addresses import is_local, is_unix, join_address
from nanoserve.common.cluster.protocol import Access
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, overloaded, quote

Clock = Callable[[], float]


def access_of(settings: Settings) -> Access:
    """Returns how a router with these settings authorizes its callers.

    Raises if other hosts could reach it without a key, unless `allow_anonymous` permits that.
    """
    if client_keys(settings) or settings.tls_client_ca:
        return Access.AUTHENTICATED
    if settings.allow_anonymous:
        return Access.ANONYMOUS
    if is_unix(settings.host) or is_local(join_address(settings.host, 0)):
        return Access.UNSET
    message = (
        f"other hosts could reach {quote(settings.host)}, and no key is set: "
        "set NANOSERVE_API_KEYS, or --allow-anonymous to let anyone call"
    )
    raise NanoserveError(Reason.INVALID_SETTING, message)


def client_keys(settings: Settings) -> list[str]:
    """Returns the API keys that the router accepts. With none, it does not ask for a key."""
    if not settings.api_keys:
        return [settings.api_key] if settings.api_key else []
    keys = settings.api_keys.split(",")
    # Clients read api_key too, so this one may be meant for another server. We do not guess.
    if settings.api_key and settings.api_key not in keys:
        message = "api_key is not among api_keys: add it there, or unset one of the two"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return keys


class RateLimit:
    """A token bucket that holds one minute's worth. Without `per_minute`, it limits nothing.

    The balance may go negative, because an answer's length is known only at its end.
    """

    def __init__(self, name: str, per_minute: int | None, clock: Clock) -> None:
        self._name = name
        self._per_minute = per_minute
        self._clock = clock
        self._balance = float(per_minute or 0)
        self._updated_at = clock()

    def check(self) -> None:
        """Raises if the bucket is empty."""
        self.spend(0)  # brings the balance up to date
        if self._per_minute and self._balance < 1:
            wait_seconds = (1 - self._balance) * 60 / self._per_minute
            message = f"this key has used up its {self._name}, {self._per_minute:,}"
            raise NanoserveError(
                Reason.RATE_LIMITED, message, retry_after=wait_seconds, limit=self._per_minute
            )

    def spend(self, amount: int) -> None:
        """Refills the bucket for the time that has passed, and then takes `amount` out."""
        if not self._per_minute:
            return
        now = self._clock()
        refill = (now - self._updated_at) * self._per_minute / 60
        self._balance = min(self._balance + refill, self._per_minute) - amount
        self._updated_at = now


class Tenant:
    """The holder of one API key. It has its own rate limits and its own prefix cache."""

    def __init__(self, name: str, settings: Settings, clock: Clock) -> None:
        self.name = name  # the digest of the key, or empty on a router without keys
        self.request_limit = RateLimit("requests_per_minute", settings.requests_per_minute, clock)
        self.token_limit = RateLimit("tokens_per_minute", settings.tokens_per_minute, clock)


class AccessControl:
    """Checks each call's key and rate limits, and bounds the number of open calls.

    Only digests of keys are kept. That defeats timing attacks, and lets a digest serve as the
    tenant's name in cache salts.
    """

    def __init__(self, settings: Settings, clock: Clock = time.monotonic) -> None:
        keys = client_keys(settings)
        if settings.admin_key in keys:
            raise NanoserveError(Reason.INVALID_SETTING, "admin_key must not be among api_keys")
        self.is_shutting_down = False
        self._tenants = {digest: Tenant(digest, settings, clock) for digest in map(_digest, keys)}
        self._anonymous_tenant = None if keys else Tenant("", settings, clock)
        self._admin_digest = _digest(settings.admin_key) if settings.admin_key else None
        self._max_open_calls = settings.max_streams
        self._num_open_calls = 0

    @contextmanager
    def authorize(self, headers: Mapping[str, str]) -> Iterator[Tenant]:
        """Checks the key in a call's headers. The call counts as open until the block ends."""
        tenant = self._authenticate(headers)
        if self.is_shutting_down:
            raise NanoserveError(Reason.UNAVAILABLE, "this router is shutting down")
        if self._num_open_calls >= self._max_open_calls:
            raise overloaded(f"{self._max_open_calls:,} calls are open", limit=self._max_open_calls)
        tenant.request_limit.check()
        tenant.token_limit.check()
        tenant.request_limit.spend(1)
        self._num_open_calls += 1
        try:
            yield tenant
        finally:
            self._num_open_calls -= 1

    def check_admin(self, authorization: str) -> None:
        """Raises unless the header holds the admin key."""
        if _digest(_bearer_key(authorization)) == self._admin_digest:
            return
        if self._admin_digest:
            message = "admin calls need the admin key"
        else:
            message = "admin calls are off, because admin_key is not set"
        raise NanoserveError(Reason.PERMISSION_DENIED, message)

    def _authenticate(self, headers: Mapping[str, str]) -> Tenant:
        if self._anonymous_tenant:
            return self._anonymous_tenant
        # Anthropic's clients send x-api-key. They send both headers if they have two keys.
        for key in _bearer_key(headers.get("authorization", "")), headers.get("x-api-key", ""):
            tenant = self._tenants.get(_digest(key))
            if tenant:
                return tenant
        message = "the API key is missing or wrong; send 'authorization: Bearer KEY'"
        raise NanoserveError(Reason.UNAUTHENTICATED, message)


def _bearer_key(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
