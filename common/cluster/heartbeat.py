"""The heartbeats that a service sends to its parent process (src/nanoserve/supervisor.py).

Each message is a line of JSON: a heartbeat, the service's readiness, or the error that ended it.
There are two kinds of failure. The parent kills a service whose heartbeats stop. A service whose
heartbeats go on exits by itself if its main thread misses a progress deadline, or if the parent is
gone. Neither the service nor its parent counts the time for which it was itself paused.
"""

import json
import os
import selectors
import shutil
import signal
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from nanoserve.common.cluster.awake_time import READ_INTERVAL_SECONDS, awake_time
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason

# The parent allows this many times `heartbeat_timeout` while a service loads. Importing and loading
# can hold the GIL, and so delay heartbeats, for a long time.
LOADING_TIMEOUT_FACTOR = 12
_HEARTBEATS_PER_TIMEOUT = 5


def wait_readable(sockets: Iterable[socket.socket], seconds: float) -> list[object]:
    """Waits up to `seconds` for any of the sockets to be readable, and returns those that are."""
    with selectors.PollSelector() as selector:  # select() fails on descriptors above 1,023
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


class _ProgressDeadline(NamedTuple):
    """When an activity counts as stuck. It is one object because another thread reads it."""

    expires_at: float  # in `awake_time`
    seconds: float
    activity: str


class Heartbeat:
    """A service's end of the socket to its parent, with a thread that acts as a watchdog."""

    def __init__(self, descriptor: int, settings: Settings, private_folder: str | None) -> None:
        """If the parent dies, the service removes `private_folder` for it."""
        self.is_draining = False
        self._socket = socket.socket(fileno=descriptor)
        self._settings = settings
        self.private_folder = private_folder
        self._timeout_factor = LOADING_TIMEOUT_FACTOR
        self.allow(settings.load_timeout, "starting")
        threading.Thread(target=self._run_watchdog, daemon=True).start()

    def allow(self, seconds: float, activity: str) -> None:
        """Sets the progress deadline. The process exits unless a new one is set in that time."""
        self._deadline = _ProgressDeadline(awake_time() + seconds, seconds, activity)

    @property
    def time_left(self) -> float:
        """The seconds until the progress deadline."""
        return self._deadline.expires_at - awake_time()

    def tick(self) -> None:
        """Renews the progress deadline. A main loop calls this in each iteration."""
        self.allow(self._settings.step_timeout, "its main loop")

    def started(self) -> None:
        """Ends loading. After this, heartbeats must be prompt, and SIGTERM sets `is_draining`."""
        self._timeout_factor = 1
        self._send_heartbeat()
        signal.signal(signal.SIGTERM, self._start_draining)

    @contextmanager
    def loading(self, activity: str) -> Iterator[None]:
        """Gives a slow block, such as a warm-up, the same time limits as the start."""
        self.allow(self._settings.load_timeout, activity)
        self._timeout_factor = LOADING_TIMEOUT_FACTOR
        self._send_heartbeat()
        try:
            yield
        finally:
            self.started()

    def report_ready(self, **addresses: str) -> None:
        """`addresses` are where the service can be reached, by the name of the protocol."""
        self._send(ready=addresses)

    def report_not_ready(self) -> None:
        self._send(ready=None)

    def report_error(self, error: NanoserveError) -> None:
        self._send(reason=error.reason, message=error.message, field=error.field)

    def _start_draining(self, *signal_details: object) -> None:
        self.is_draining = True

    def _send_heartbeat(self) -> None:
        self._send(timeout_factor=self._timeout_factor)

    def _send(self, **report: object) -> None:
        # A parent that is not reading must not block the service, so the report may be dropped.
        with suppress(OSError):
            self._socket.send(json.dumps(report).encode() + b"\n", socket.MSG_DONTWAIT)

    def _run_watchdog(self) -> None:
        interval = self._settings.heartbeat_timeout / _HEARTBEATS_PER_TIMEOUT
        next_heartbeat_at = 0.0
        # The parent never writes, so the socket becomes readable only when the parent is gone.
        while not wait_readable([self._socket], min(interval, READ_INTERVAL_SECONDS)):
            deadline = self._deadline
            now = awake_time()
            if now > deadline.expires_at:
                message = f"stuck in {deadline.activity} for over {deadline.seconds:.0f} s"
                self.report_error(NanoserveError(Reason.UNAVAILABLE, message))
                os._exit(1)
            if now >= next_heartbeat_at:
                next_heartbeat_at = now + interval
                self._send_heartbeat()
        if self.private_folder:
            shutil.rmtree(self.private_folder, ignore_errors=True)
        os._exit(1)
