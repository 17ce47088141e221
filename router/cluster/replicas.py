"""A link to every scheduler that `scheduler_address` names, as the names' addresses change."""

import asyncio
import logging
import socket
from collections.abc import Callable

from nanoserve.common.cluster.network import is_unix, join_address, split_address
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.common.telemetry.logs import SlowWarning
from nanoserve.router.cluster.scheduler_link import OnUpdates, SchedulerLink
from nanoserve.router.cluster.served_models import ServedModels

OnChange = Callable[[SchedulerLink], None]

_LOOK_UP_SECONDS = 1
_MISMATCH_RETRY_SECONDS = 5
_NO_SUCH_NAME = socket.EAI_NONAME, socket.EAI_NODATA

log = logging.getLogger(__name__)


class Replicas:
    """Keeps `links` in step with the addresses that the schedulers' names have."""

    def __init__(self, settings: Settings) -> None:
        self.links: dict[str, SchedulerLink] = {}  # by address
        self.models = ServedModels(settings, self.links.values())
        self._settings = settings
        names = filter(None, map(str.strip, settings.scheduler_address.split(",")))
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        for name in self._addresses:
            if not is_unix(name):
                split_address(name)
        if not self._addresses:
            raise NanoserveError(Reason.INVALID_SETTING, "scheduler_address names no scheduler")
        self._keepers: dict[SchedulerLink, asyncio.Task[None]] = {}
        self._has_linked = False

    async def follow(self, on_updates: OnUpdates, on_change: OnChange) -> None:
        """For ever. `on_change` hears of each link that comes up, goes down or starts to drain."""
        self._on_updates, self._on_change = on_updates, on_change
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for name in self._addresses:
                    self._tasks.create_task(self._watch(name))
        except* NanoserveError as errors:
            raise errors.exceptions[0] from None

    async def _watch(self, name: str) -> None:
        missing = SlowWarning(log, self._settings)
        while True:
            try:
                self._addresses[name] = await _look_up(name)
                missing.reset()
            except (OSError, UnicodeError) as error:
                # A name server that does not answer says nothing about the schedulers.
                if getattr(error, "errno", None) in _NO_SUCH_NAME:
                    self._addresses[name] = []
                advice = "start a scheduler under that name, or change scheduler_address"
                missing.note(f"cannot look up {quote(name)}: {first_line(error)}; {advice}")
            self._reconcile()
            await asyncio.sleep(_LOOK_UP_SECONDS)

    def _reconcile(self) -> None:
        listed = [address for each in self._addresses.values() for address in each]
        for address in listed:
            if address not in self.links:
                link = self.links[address] = SchedulerLink(address, self._settings, self.models)
                self._keepers[link] = self._tasks.create_task(self._keep(link))
        for address, link in list(self.links.items()):
            if link.is_listed != (address in listed):
                link.is_listed = not link.is_listed
                self._on_change(link)
            if not link.is_listed and not link.num_streams:
                self._keepers.pop(self.links.pop(address)).cancel()

    async def _keep(self, link: SchedulerLink) -> None:
        """A lone scheduler's mismatch is fatal before any good link, as it is surely a mistake."""

        def on_change() -> None:
            self._has_linked = True
            self._on_change(link)

        last_refusal = ""
        try:
            while True:
                try:
                    await link.run(self._on_updates, on_change)
                except NanoserveError as error:
                    if not self._has_linked and len(self.links) == len(self._addresses) == 1:
                        raise
                    if last_refusal != (last_refusal := error.message):
                        log.warning("%s", error)
                await asyncio.sleep(_MISMATCH_RETRY_SECONDS)
        finally:
            await link.close()


async def _look_up(name: str) -> list[str]:
    if is_unix(name):
        return [name]
    host, port = split_address(name)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A scheduler that has both kinds of address must not count twice.
    found = [each for each in found if each[0] == socket.AF_INET] or found
    return sorted({join_address(str(each[4][0]), port) for each in found})
