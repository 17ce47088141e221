"""Follows the files that an operator replaces while the router runs, such as keys and certificates.

The files are polled by their paths and compared by their content. That works for every way of
replacing one: a write in place, a rename, and the swap of a link with which Kubernetes updates a
mounted Secret.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from nanoserve.common.errors import NanoserveError, first_line, invalid_setting, quote

_POLL_SECONDS = 1

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class WatchedFiles(Generic[Value]):
    """A value that is parsed from some files, and parsed again when they change.

    Files that cannot be read or parsed stop the start. Later, they leave the last good value.
    """

    def __init__(
        self,
        setting: str,
        paths: Sequence[str],
        parse: Callable[[list[bytes]], Value],
        on_change: Callable[[Value], None] = lambda value: None,
    ) -> None:
        """`setting` names the files in messages and in the metrics.

        `parse` gets each file's content, runs on a thread, and raises a NanoserveError to refuse
        them. `on_change` runs on the event loop, for each value but the first.
        """
        self.setting = setting
        self.is_stale = False  # the files were refused, so `value` is from older ones
        self._paths = paths
        self._parse = parse
        self._on_change = on_change
        contents = self._read()
        self.value = parse(contents)
        # Each is the files' contents, or else the message of the error in reading them.
        self._last_seen: list[bytes] | str = contents
        self._last_handled: list[bytes] | str = contents

    async def run(self) -> None:
        """Follows the files until it is cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.poll()

    async def poll(self) -> None:
        """Takes up a change once two polls in a row have seen it.

        So a file that is being written is left alone, as is a new certificate whose key follows.
        """
        seen: list[bytes] | str
        try:
            seen = await asyncio.to_thread(self._read)
        except NanoserveError as error:
            seen = error.message
        has_settled = seen == self._last_seen
        self._last_seen = seen
        if not has_settled or seen == self._last_handled:
            return
        self._last_handled = seen
        if isinstance(seen, str):
            self._refuse(seen)
            return
        try:
            self.value = await asyncio.to_thread(self._parse, seen)
        except NanoserveError as error:
            self._refuse(error.message)
            if error.retry_after is not None:  # such as a certificate that is not valid yet
                asyncio.get_running_loop().call_later(error.retry_after, self._handle_again)
        except Exception as error:
            # No file may end the router's streams. The error's own text could quote a secret.
            self._refuse(f"reading it failed with {type(error).__name__}")
        else:
            self.is_stale = False
            self._on_change(self.value)
            log.info("reloaded %s", self.setting)

    def _handle_again(self) -> None:
        if self.is_stale:
            self._last_handled = []

    def _refuse(self, cause: str) -> None:
        self.is_stale = True
        log.error("%s was not reloaded, so the old one stays in force: %s", self.setting, cause)

    def _read(self) -> list[bytes]:
        return [self._read_file(name) for name in self._paths]

    def _read_file(self, name: str) -> bytes:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown ~user)
        try:
            # A pipe can be read only once, and would then block.
            if path.is_file() or not path.exists():
                return path.read_bytes()
            cause = "it is not a regular file"
        except OSError as error:
            cause = error.strerror or first_line(error)
        raise invalid_setting(f"cannot read {quote(name)} for {self.setting}: {cause}")
