"""Runs each tenant's work apart from the others', so that nobody queues behind another's."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_MAX_THREADS = 16  # more tenants than this take turns

Work = Callable[[], None]

log = logging.getLogger(__name__)


class TenantThreads:
    """Runs one piece of work at a time for each tenant. Within a tenant, groups take turns."""

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, name)
        self._lock = threading.Lock()
        # By tenant and group. A tenant is here from its first `submit` until all its work is done.
        self._queues: dict[str, dict[Hashable, deque[Work]]] = {}

    def submit(self, tenant: str, work: Work, group: Hashable = None) -> None:
        with self._lock:
            is_idle = tenant not in self._queues
            self._queues.setdefault(tenant, {}).setdefault(group, deque()).append(work)
        if is_idle:
            self._give_turn(tenant)

    def _give_turn(self, tenant: str) -> None:
        with suppress(RuntimeError):  # the interpreter is shutting down
            self._threads.submit(self._run_next, tenant)

    def _run_next(self, tenant: str) -> None:
        with self._lock:
            groups = self._queues[tenant]
            group = next(iter(groups))
            queue = groups.pop(group)
            work = queue.popleft()
            if queue:
                groups[group] = queue  # it is now the last in turn
        try:
            work()
        except Exception:
            log.exception("work on a grammar failed")
        with self._lock:
            if not groups:
                del self._queues[tenant]
                return
        self._give_turn(tenant)
