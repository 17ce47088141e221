"""A service's line to the parent process that watches it.

The service sends a heartbeat, and says when it is ready or why it failed. The parent kills one that
falls silent; a service ends itself when it stops making progress, or when the parent is gone.
"""

import json
import os
import selectors
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason

# Importing and loading can hold the interpreter's lock, and so delay heartbeats, for a long time.
LOADING_PATIENCE = 12


def readable(sockets: Iterable[socket.socket], seconds: float) -> list[object]:
    with selectors.PollSelector() as selector:  # select() fails on descriptors above 1,023
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


class Heartbeat:
    def __init__(self, descriptor: int, settings: Settings, private_folder: str | None) -> None:
        self.is_draining = False
        self._socket = socket.socket(fileno=descriptor)
        self._settings = settings
        self._private_folder = private_folder
        self._patience = LOADING_PATIENCE
        self.allow(settings.load_timeout, "starting")
        threading.Thread(target=self._beat, daemon=True).start()

    def allow(self, seconds: float, doing: str) -> None:
        """Promises to call this again within the given time."""
        self._promise = time.monotonic() + seconds, seconds, doing

    @property
    def time_left(self) -> float:
        return self._promise[0] - time.monotonic()

    def tick(self) -> None:
        """For a loop whose every turn is short."""
        self.allow(self._settings.step_timeout, "its main loop")

    def started(self) -> None:
        """From here on heartbeats must be prompt, and SIGTERM only sets `is_draining`."""
        self._patience = 1
        self._send(patience=1)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_draining", True))

    @contextmanager
    def loading(self, doing: str) -> Iterator[None]:
        self.allow(self._settings.load_timeout, doing)
        self._patience = LOADING_PATIENCE
        self._send(patience=self._patience)
        try:
            yield
        finally:
            self.started()

    def report_ready(self, **addresses: str) -> None:
        self._send(ready=addresses)

    def report_not_ready(self) -> None:
        self._send(ready=None)

    def report_error(self, error: NanoserveError) -> None:
        self._send(reason=error.reason, message=error.message)

    def _send(self, **report: object) -> None:
        with suppress(OSError):  # a parent that is not reading must not hold us up
            self._socket.send(json.dumps(report).encode() + b"\n", socket.MSG_DONTWAIT)

    def _beat(self) -> None:
        # The parent never writes, so the socket is readable only at its end.
        while not readable([self._socket], self._settings.heartbeat_timeout / 5):
            deadline, seconds, doing = self._promise
            if time.monotonic() > deadline:
                message = f"stuck in {doing} for over {seconds:.0f} s"
                self.report_error(NanoserveError(Reason.UNAVAILABLE, message))
                os._exit(1)
            self._send(patience=self._patience)
        if self._private_folder:
            shutil.rmtree(self._private_folder, ignore_errors=True)
        os._exit(1)
