"""Refuses a flood's calls before they are tokenized, while the queue is known to be full for them.

A scheduler can shed a call only after the router has tokenized and sent it, which costs several
times as much as a refusal at the door, and more for a longer prompt.
"""

import time

from nanoserve.common.errors import overloaded
from nanoserve.router.keys.tenant import Tenant

# Other routers' calls may leave the queue unseen, so what is known of it soon goes stale.
_MEMORY_SECONDS = 0.25


class FullQueues:
    """Remembers the tenants that one model's schedulers have just shed a call of."""

    def __init__(self) -> None:
        self._last_shed: dict[Tenant, tuple[float, int]] = {}  # the time, and the call's priority

    def on_shed(self, tenant: Tenant, priority: int) -> None:
        self._last_shed[tenant] = time.monotonic(), priority

    def on_room(self, tenant: Tenant) -> None:
        """One of the tenant's sequences has left the queue, so its next call may fit."""
        self._last_shed.pop(tenant, None)

    def check(self, tenant: Tenant, priority: int) -> None:
        """A more urgent call goes on to the scheduler, where it may displace another."""
        if tenant in self._last_shed:
            shed_at, shed_priority = self._last_shed[tenant]
            if priority >= shed_priority and time.monotonic() < shed_at + _MEMORY_SECONDS:
                raise overloaded("its queue is full")
