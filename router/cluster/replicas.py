"""Finds the schedulers that `scheduler_address` names, and keeps a link to each."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence

from nanoserve.common.cluster.addresses import is_unix, join_address, split_address
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.common.telemetry.logs import DelayedWarning
from nanoserve.router.cluster.scheduler_link import OnUpdates, SchedulerLink
from nanoserve.router.cluster.versions import ModelVersions

OnLinkChange = Callable[[SchedulerLink], None]

_RESOLVE_INTERVAL_SECONDS = 1
_MISMATCH_RETRY_SECONDS = 5
_NO_SUCH_NAME_ERRORS = socket.EAI_NONAME, socket.EAI_NODATA

log = logging.getLogger(__name__)


class Replicas:
    """Resolves the schedulers' names again and again, and adds and removes links to match."""

    def __init__(self, settings: Settings, others: Sequence[Settings]) -> None:
        """`others` are the settings of the router's other models."""
        self.links: dict[str, SchedulerLink] = {}  # by address
        self.versions = ModelVersions(settings, self.links.values(), others)
        self._settings = settings
        self._addresses_by_name: dict[str, list[str]] = {
            name: [] for name in _parse_names(settings.scheduler_address)
        }
        self._link_tasks: dict[SchedulerLink, asyncio.Task[None]] = {}
        # A mismatch ends the router only while no other model's clients depend on it.
        self._may_end_router = not others or settings.wait_for_all_models
        for other in others:
            for name in _parse_names(other.scheduler_address):
                if name in self._addresses_by_name:
                    models = f"{quote(settings.model_name)} and {quote(other.model_name)}"
                    problem = f"{models} both have the scheduler_address {quote(name)}"
                    message = f"{problem}; each model needs schedulers of its own"
                    raise NanoserveError(Reason.INVALID_SETTING, message)

    async def run(self, on_updates: OnUpdates, on_link_change: OnLinkChange) -> None:
        """Runs until it is cancelled.

        `on_link_change` is called for each link that comes up, goes down or starts to drain.
        """
        self._on_updates = on_updates
        self._on_link_change = on_link_change
        self._tasks = asyncio.TaskGroup()
        try:
            async with self._tasks:
                for name in self._addresses_by_name:
                    self._tasks.create_task(self._watch_name(name))
        except* NanoserveError as errors:
            raise errors.exceptions[0] from None

    async def _watch_name(self, name: str) -> None:
        warning = DelayedWarning(log, self._settings)
        while True:
            try:
                self._addresses_by_name[name] = await _resolve(name)
                warning.reset()
            except (OSError, UnicodeError) as error:
                # If the name server only failed to answer, the last addresses stay in use.
                if getattr(error, "errno", None) in _NO_SUCH_NAME_ERRORS:
                    self._addresses_by_name[name] = []
                advice = "start a scheduler under that name, or change scheduler_address"
                warning.note(f"cannot look up {quote(name)}: {first_line(error)}; {advice}")
            self._update_links()
            await asyncio.sleep(_RESOLVE_INTERVAL_SECONDS)

    def _update_links(self) -> None:
        """Opens a link to each new address. One whose address is gone drains, and then closes."""
        listed = []
        for addresses in self._addresses_by_name.values():
            listed += addresses
        for address in listed:
            if address not in self.links:
                link = SchedulerLink(address, self._settings, self.versions)
                self.links[address] = link
                self._link_tasks[link] = self._tasks.create_task(self._run_link(link))
        for address, link in list(self.links.items()):
            is_listed = address in listed
            if link.is_listed != is_listed:
                link.is_listed = is_listed
                self._on_link_change(link)
            if not is_listed and not link.num_streams:
                del self.links[address]
                self._link_tasks.pop(link).cancel()

    async def _run_link(self, link: SchedulerLink) -> None:
        """Keeps a link up, and keeps retrying a scheduler that does not match this router."""

        def on_change() -> None:
            self._may_end_router = False
            self._on_link_change(link)

        last_mismatch = ""
        try:
            while True:
                try:
                    await link.run(self._on_updates, on_change)
                except NanoserveError as error:
                    # If the only scheduler has never matched, the settings are surely wrong.
                    is_only_scheduler = len(self.links) == 1 and len(self._addresses_by_name) == 1
                    if is_only_scheduler and self._may_end_router:
                        raise
                    if error.message != last_mismatch:
                        last_mismatch = error.message
                        log.warning("%s", error, extra={"fields": {"model": self.versions.name}})
                await asyncio.sleep(_MISMATCH_RETRY_SECONDS)
        finally:
            await link.close()


def _parse_names(scheduler_address: str) -> list[str]:
    names = [name.strip() for name in scheduler_address.split(",") if name.strip()]
    if not names:
        raise NanoserveError(Reason.INVALID_SETTING, "scheduler_address names no scheduler")
    for name in names:
        if not is_unix(name):
            split_address(name)  # raises unless it is HOST:PORT
    return names


async def _resolve(name: str) -> list[str]:
    if is_unix(name):
        return [name]
    host, port = split_address(name)
    entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    all_hosts = set()
    ipv4_hosts = set()
    for family, _, _, _, socket_address in entries:
        all_hosts.add(str(socket_address[0]))
        if family == socket.AF_INET:
            ipv4_hosts.add(str(socket_address[0]))
    # A scheduler that has both an IPv4 and an IPv6 address must not count twice.
    hosts = ipv4_hosts or all_hosts
    return sorted(join_address(each, port) for each in hosts)
