"""Runs services as child processes, kills those whose heartbeats stop, and can restart them."""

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

from nanoserve.common.cluster.addresses import is_unix
from nanoserve.common.cluster.heartbeat import LOADING_TIMEOUT_FACTOR, wait_readable
from nanoserve.common.config.setting_checks import Component
from nanoserve.common.config.settings import Settings
from nanoserve.common.config.several_models import naming_the_model
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.models.registry import registrations_for_children

_POLL_SECONDS = 0.25
# The delay before a restart, by the number of failures since the child was last ready.
_BACKOFF_SECONDS = 0, 0.5, 1, 2, 5, 10
# The setting behind each address that a router reports.
_PORT_SETTINGS = {"gRPC": "grpc_port", "HTTP": "http_port", "probes": "probe_port"}

log = logging.getLogger(__name__)


class ChildService:
    """One service, across all its restarts. A Heartbeat writes to the other end of its socket."""

    def __init__(
        self,
        service: Component,
        settings: Settings,
        private_folder: str | None,
        model: str | None,
        router_index: int | None,
    ) -> None:
        """`model` is given if there are several models, and `router_index` if several routers."""
        self.service: Component = service
        self.model = model
        self.name = f"worker {settings.rank}" if service == "worker" else f"the {service}"
        if router_index is not None:
            self.name = f"router {router_index}"
        self.addresses: dict[str, str] | None = None  # None until it has been ready once
        self.num_failures = 0  # since it was last ready
        self.restart_at: float | None = None  # set while it is down and waits for its restart
        self._settings = settings
        self._private_folder = private_folder
        self._router_index = router_index
        self.start()

    @property
    def is_running(self) -> bool:
        return self.restart_at is None

    def start(self) -> None:
        self.socket, child_socket = socket.socketpair()
        # -P keeps a folder in the working directory from shadowing a package.
        command = [sys.executable, "-P", "-m", "nanoserve", self.service]
        if self._private_folder:
            command += ["--private-folder", self._private_folder]
        if self.model:
            command.append(f"--log-model={self.model}")
        if self._router_index is not None:
            command.append(f"--router-index={self._router_index}")
        command += ["--heartbeat-fd", str(child_socket.fileno())]
        with child_socket:
            self.process = subprocess.Popen(
                command,
                env=self._settings.environment(self.service) | registrations_for_children(),
                stdin=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                # In a process group of its own, the child does not get the terminal's Ctrl-C. And
                # if the parent dies while the child is stopped, the kernel wakes the orphaned
                # group with SIGHUP and SIGCONT, so the child can still exit.
                process_group=0,
            )
        self.restart_at = None
        self.is_ready = False
        self._partial_line = b""
        self._silent_seconds = 0.0
        self._timeout_factor = LOADING_TIMEOUT_FACTOR

    def read_reports(self) -> None:
        """Handles what has arrived on the socket. Raises if the child has failed or exited."""
        self._silent_seconds = 0
        for report in self._receive():
            if "reason" in report:
                reason = Reason(report["reason"])
                raise NanoserveError(reason, report["message"], field=report.get("field"))
            if "timeout_factor" in report:
                self._timeout_factor = report["timeout_factor"]
            if "ready" in report:
                self.is_ready = bool(report["ready"])
                if self.is_ready:
                    self._on_ready(report["ready"])

    def add_silence(self, seconds: float) -> None:
        """Counts time without a heartbeat. Raises if the child has been silent for too long."""
        self._silent_seconds += seconds
        if self._silent_seconds > self._settings.heartbeat_timeout * self._timeout_factor:
            raise self._failure(f"was silent for {self._silent_seconds:.0f} s")

    def kill(self) -> None:
        self.process.kill()  # a service has no state that needs saving
        self.process.wait()
        self.socket.close()

    def _receive(self) -> list[dict[str, Any]]:
        data = self.socket.recv(1 << 16)
        if not data:
            status = self.process.wait()
            if status < 0:
                raise self._failure(f"was killed by signal {-status}")
            raise self._failure(f"exited with status {status}")
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def _on_ready(self, addresses: dict[str, str]) -> None:
        self.addresses = addresses
        self.num_failures = 0
        # A router that restarts later must not wait for a model that is down, while others work.
        self._settings = replace(self._settings, wait_for_all_models=False)
        # A router that picked free ports must get the same ones after a restart, for its clients.
        if self.service == "router" and not is_unix(self._settings.host):
            ports: dict[str, Any] = {
                _PORT_SETTINGS[name]: int(address.rpartition(":")[2])
                for name, address in addresses.items()
            }
            self._settings = replace(self._settings, **ports)

    def _failure(self, what_happened: str) -> NanoserveError:
        return NanoserveError(Reason.UNAVAILABLE, f"{self.name} {what_happened}")


class Supervisor:
    """Starts child services and watches them. As a context manager, it kills them all on exit."""

    def __init__(self, private_folder: str | None = None) -> None:
        """Children remove `private_folder` if they outlive this process."""
        self.restarts_children = False
        self.private_folder = private_folder
        self._children: list[ChildService] = []

    def start(
        self,
        service: Component,
        settings: Settings,
        model: str | None = None,
        router_index: int | None = None,
    ) -> ChildService:
        child = ChildService(service, settings, self.private_folder, model, router_index)
        self._children.append(child)
        return child

    def watch(self, seconds: float = _POLL_SECONDS) -> None:
        """Waits up to `seconds` for the children's reports, and handles them. Call it in a loop.

        A child that has failed is restarted if `restarts_children` is set. If not, this raises.
        """
        for child in self._children:
            if child.restart_at is not None and child.restart_at <= time.monotonic():
                child.start()
        running = [child for child in self._children if child.is_running]
        start = time.monotonic()
        readable_sockets = wait_readable([child.socket for child in running], seconds)
        # If this process was itself stalled, that time does not count as a child's silence.
        waited = min(time.monotonic() - start, seconds)
        for child in running:
            if not child.is_running:  # the failure of an earlier child in this loop stopped it
                continue
            try:
                if child.socket in readable_sockets:
                    child.read_reports()
                else:
                    child.add_silence(waited)
            except NanoserveError as error:
                if not self.restarts_children:
                    with naming_the_model(child.model):
                        raise
                self._schedule_restart(child, error)
                if error.reason is Reason.MISMATCH:
                    self._restart_workers(child.model)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Runs `watch` on a thread while the caller does other work."""
        is_done = threading.Event()

        def watch_until_done() -> None:
            while not is_done.is_set():
                self.watch()

        thread = threading.Thread(target=watch_until_done)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def drain(self, children: Sequence[ChildService], seconds: float) -> None:
        """Gives these children `seconds` to finish their work, while the rest are still watched."""
        self._children = [child for child in self._children if child not in children]
        try:
            for child in children:
                child.is_ready = False
                child.process.terminate()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                if all(child.process.poll() is not None for child in children):
                    break
                self.watch(0.05)
        finally:
            for child in children:
                child.kill()

    def kill_children(self) -> None:
        # Signal them all before waiting for any, so that none logs the loss of another.
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.kill()

    def _restart_workers(self, model: str | None) -> None:
        """Makes a model's workers load it again, after two children disagreed about it.

        The children have the same settings, so they can disagree only if the files have changed.
        """
        cause = NanoserveError(Reason.MISMATCH, "the model's files have changed since it started")
        for child in self._children:
            if child.service == "worker" and child.model == model and child.is_running:
                self._schedule_restart(child, cause)

    def _schedule_restart(self, child: ChildService, error: NanoserveError) -> None:
        child.kill()
        delay = _BACKOFF_SECONDS[min(child.num_failures, len(_BACKOFF_SECONDS) - 1)]
        child.num_failures += 1
        child.restart_at = time.monotonic() + delay
        extra = {"fields": {"model": child.model}}
        log.warning("restarting %s in %g s: %s", child.name, delay, error, extra=extra)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill_children()
