"""Runs services as child processes, kills those that fall silent, and may start them again."""

import json
import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from nanoserve.common.cluster.heartbeat import LOADING_PATIENCE, readable
from nanoserve.common.cluster.network import is_unix
from nanoserve.common.config.setting_spec import Reader
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.models.registry import registrations_for_children

_TICK_SECONDS = 0.25
_BACKOFF_SECONDS = 0, 0.5, 1, 2, 5, 10  # by the failures since the child was last ready
_PORT_SETTINGS = {"gRPC": "grpc_port", "HTTP": "http_port", "probes": "probe_port"}

log = logging.getLogger(__name__)


class Child:
    """One service, through all its restarts. The other end of its socket is a Heartbeat."""

    def __init__(self, service: Reader, settings: Settings, private_folder: str | None) -> None:
        self.name = f"worker {settings.rank}" if service == "worker" else f"the {service}"
        self.addresses: dict[str, str] | None = None  # once it has been ready
        self.failures = 0
        self.restart_at: float | None = None
        self.service: Reader = service
        self._settings = settings
        self._flags = ["--private-folder", private_folder] if private_folder else []
        self.start()

    def start(self) -> None:
        self.socket, theirs = socket.socketpair()
        # -P: a folder in the working directory must not shadow a package.
        command = [sys.executable, "-P", "-m", "nanoserve", self.service, *self._flags]
        with theirs:
            self.process = subprocess.Popen(
                [*command, "--heartbeat-fd", str(theirs.fileno())],
                env=self._settings.environment(self.service) | registrations_for_children(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to the parent alone; and if the parent dies while this is frozen, the
                # kernel hangs up on the orphaned group.
                process_group=0,
            )
        self.restart_at, self._unread, self.is_ready = None, b"", False
        self._silence, self._patience = 0.0, LOADING_PATIENCE

    def listen(self, has_spoken: bool, seconds: float) -> None:
        """Raises if the child has failed."""
        self._silence = 0 if has_spoken else self._silence + seconds
        if self._silence > self._settings.heartbeat_timeout * self._patience:
            raise self._fault(f"was silent for {self._silence:.0f} s")
        for report in self._read() if has_spoken else ():
            self._patience = report.get("patience", self._patience)
            if "reason" in report:
                raise NanoserveError(Reason(report["reason"]), report["message"])
            self.is_ready = bool(report.get("ready", self.is_ready))
            if report.get("ready"):
                self._note_ready(report["ready"])

    def kill(self) -> None:
        self.process.kill()  # it holds nothing that needs saving
        self.process.wait()
        self.socket.close()

    def _read(self) -> Iterator[dict[str, Any]]:
        if not (data := self.socket.recv(1 << 16)):
            code = self.process.wait()
            raise self._fault(
                f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            )
        *lines, self._unread = (self._unread + data).split(b"\n")
        return map(json.loads, lines)

    def _note_ready(self, addresses: dict[str, str]) -> None:
        self.addresses, self.failures = addresses, 0
        # After a restart, clients must find a router on the same ports.
        if self.service == "router" and not is_unix(self._settings.host):
            ports: dict[str, Any] = {
                _PORT_SETTINGS[name]: int(address.rpartition(":")[2])
                for name, address in addresses.items()
            }
            self._settings = replace(self._settings, **ports)

    def _fault(self, what: str) -> NanoserveError:
        return NanoserveError(Reason.UNAVAILABLE, f"{self.name} {what}")


class Supervisor:
    def __init__(self, private_folder: str | None = None) -> None:
        """Children remove `private_folder` if they outlive this process."""
        self.restarts = False
        self.private_folder = private_folder
        self._children: list[Child] = []

    def start(self, service: Reader, settings: Settings) -> Child:
        self._children.append(Child(service, settings, self.private_folder))
        return self._children[-1]

    def watch(self, seconds: float = _TICK_SECONDS) -> None:
        """Waits that long at most for news. Without `restarts`, a child's failure is raised."""
        for child in self._children:
            if child.restart_at is not None and child.restart_at <= time.monotonic():
                child.start()
        running = [child for child in self._children if child.restart_at is None]
        start = time.monotonic()
        speakers = readable([child.socket for child in running], seconds)
        # Time for which this process was itself held up is not a child's silence.
        waited = min(time.monotonic() - start, seconds)
        for child in running:
            if child.restart_at is not None:  # along with one before it in this loop
                continue
            try:
                child.listen(child.socket in speakers, waited)
            except NanoserveError as error:
                if not self.restarts:
                    raise
                self._restart(child, error)
                if error.reason is Reason.MISMATCH:
                    self._reload_workers()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """On a thread, for a caller that has other work to do."""
        is_done = threading.Event()

        def keep_watch() -> None:
            while not is_done.is_set():
                self.watch()

        (thread := threading.Thread(target=keep_watch)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def drain(self, children: Sequence[Child], seconds: float) -> None:
        """Lets these finish their work, while the others are still looked after."""
        self._children = [child for child in self._children if child not in children]
        try:
            for child in children:
                child.is_ready = False
                child.process.terminate()
            deadline = time.monotonic() + seconds
            while any(c.process.poll() is None for c in children) and time.monotonic() < deadline:
                self.watch(0.05)
        finally:
            for child in children:
                child.kill()

    def _reload_workers(self) -> None:
        """The children share their settings, so only a change of the model's files parts them."""
        cause = NanoserveError(Reason.MISMATCH, "the model's files have changed since it started")
        for child in self._children:
            if child.service == "worker" and child.restart_at is None:
                self._restart(child, cause)

    def _restart(self, child: Child, error: NanoserveError) -> None:
        child.kill()
        delay = _BACKOFF_SECONDS[min(child.failures, len(_BACKOFF_SECONDS) - 1)]
        child.failures += 1
        child.restart_at = time.monotonic() + delay
        log.warning("restarting %s in %g s: %s", child.name, delay, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.process.kill()  # all at once, so that none reports the loss of another
        for child in self._children:
            child.kill()
