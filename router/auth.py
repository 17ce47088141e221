"""Decides who may call the router, and how often.

The command line imports this module before it starts a server, so it must stay cheap to import.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nanoserve.common.cluster.addresses import is_local, is_unix, join_address
from nanoserve.common.cluster.protocol import Access
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, overloaded, quote
from nanoserve.router.keys.call_slots import CallSlots
from nanoserve.router.keys.keyring import Keyring, asks_for_keys, bearer_key
from nanoserve.router.keys.keys_file import digest_of
from nanoserve.router.keys.rate_limit import Clock
from nanoserve.router.keys.tenant import Tenant


def access_of(settings: Settings) -> Access:
    """Returns how a router with these settings authorizes its callers.

    Raises if other hosts could reach it without a key, unless `allow_anonymous` permits that.
    """
    if asks_for_keys(settings) or settings.tls_client_ca:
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


class AccessControl:
    """Checks each call's key and rate limits, and bounds the number of open calls."""

    def __init__(self, settings: Settings, clock: Clock = time.monotonic) -> None:
        self.keyring = Keyring(settings, clock)
        self.open_calls = CallSlots(settings.max_streams)
        self._is_shutting_down = False
        self._admin_digest = digest_of(settings.admin_key) if settings.admin_key else None
        self._metrics_digest = digest_of(settings.metrics_key) if settings.metrics_key else None

    @property
    def is_shared(self) -> bool:
        """Whether there are several tenants."""
        return len(self.keyring) > 1

    def start_drain(self) -> None:
        """Refuses new calls. Paused ones go on, so that the drain's end does not cut them off."""
        self._is_shutting_down = True
        self.keyring.end_pauses()

    @contextmanager
    def admit(self, tenant: Tenant) -> Iterator[None]:
        """Checks a call against its tenant's limits. It counts as open until the block ends."""
        if self._is_shutting_down:
            raise NanoserveError(Reason.UNAVAILABLE, "this router is shutting down")
        slots = self.open_calls
        if not slots.has_room(tenant.name, self.is_shared):
            cause = f"{slots.num_open:,} calls are open"
            if slots.num_open < slots.limit:
                cause = (
                    f"this key has {slots.by_tenant[tenant.name]:,} calls open, which is its share"
                )
            raise overloaded(cause, limit=slots.limit)
        tenant.request_limit.check()
        tenant.token_limit.check()
        tenant.request_limit.spend(1)
        with slots.holding(tenant.name):
            yield

    def check_admin(self, authorization: str) -> None:
        """Raises unless the header holds the admin key."""
        if digest_of(bearer_key(authorization)) == self._admin_digest:
            return
        if self._admin_digest:
            message = "admin calls need the admin key"
        else:
            message = "admin calls are off, because admin_key is not set"
        raise NanoserveError(Reason.PERMISSION_DENIED, message)

    def may_read_metrics(self, authorization: str) -> bool:
        """Whether the header holds the metrics key, or none is needed."""
        return self._metrics_digest in (None, digest_of(bearer_key(authorization)))
