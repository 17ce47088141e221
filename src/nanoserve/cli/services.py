"""`nanoserve serve`, and the commands `router`, `scheduler` and `worker`.

Each of these commands is a small parent process. The services run as its children, which the
supervisor starts through the same command line with a hidden `--heartbeat-fd`.
"""

import gc
import logging
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.setting_checks import Component
from nanoserve.common.config.settings import Settings
from nanoserve.common.config.several_models import settings_of_each_model
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.local_cluster import local_cluster
from nanoserve.probes import serve_probes
from nanoserve.router.auth import AccessControl, access_of
from nanoserve.supervisor import ChildService, Supervisor

_COLLECTIONS_BETWEEN_FULL_ONES = 100  # Python's default is 10.

log = logging.getLogger(__name__)


def serve(settings: Settings, may_move_grpc: bool) -> None:
    """Runs all the services, and restarts any that fails.

    With `may_move_grpc`, gRPC gets a free port if its own is taken.
    """
    _handle_sighup()
    # A missing API key or a bad keys file stops the start before any weights load.
    access_of(settings)
    AccessControl(settings)
    names = [each.model_name for each in settings_of_each_model(settings, "serve")]
    with ExitStack() as stack:
        try:
            supervisor, routers = stack.enter_context(local_cluster(settings))
        except NanoserveError as error:
            if not (may_move_grpc and error.field == "grpc_port"):
                raise
            log.warning(
                "port %d is taken, so gRPC gets a free port; nanoserve's commands reach this "
                "server only with --server, and --grpc-port chooses one that lasts",
                settings.grpc_port,
            )
            supervisor, routers = stack.enter_context(local_cluster(replace(settings, grpc_port=0)))
        _watch_until_sigterm(supervisor, routers, f"ready: {', '.join(names)}", settings)


def supervise(service: Component, settings: Settings) -> None:
    """Runs one service, and exits if it fails.

    Docker and its like restart only a process that exits, so this turns a hang into an exit.
    """
    _handle_sighup()
    child_settings = _settings_for_each_rank(settings) if service == "worker" else [settings]
    children: list[ChildService] = []

    def is_ready() -> bool:
        return bool(children) and all(child.is_ready for child in children)

    with ExitStack() as stack:
        # A router answers probes itself, with the HTTP server that it has anyway.
        if settings.probe_port is not None and service != "router":
            probes = serve_probes(settings.host, settings.probe_port, is_ready)
            address = stack.enter_context(probes)
            log.info("%s answers probes on %s", service, address)
        supervisor = stack.enter_context(Supervisor())
        children += [supervisor.start(service, each) for each in child_settings]
        _watch_until_sigterm(supervisor, children, f"{service} is ready", settings)


def _settings_for_each_rank(settings: Settings) -> list[Settings]:
    """The settings of each worker to start: the one `rank`, or all the ranks of `node_rank`."""
    if settings.node_rank is None:
        return [settings]
    if settings.rank:
        raise NanoserveError(Reason.INVALID_SETTING, "give rank or node_rank, not both")
    first_rank = settings.node_rank * settings.num_local_ranks
    if first_rank >= settings.num_ranks:
        message = (
            f"node_rank is {settings.node_rank}, "
            f"and with ranks_per_host={settings.num_local_ranks} "
            f"the hosts before this one already have all {settings.num_ranks} ranks"
        )
        raise NanoserveError(Reason.INVALID_SETTING, message)
    end_rank = min(first_rank + settings.num_local_ranks, settings.num_ranks)
    return [replace(settings, rank=rank) for rank in range(first_rank, end_rank)]


def run_as_child(
    service: str, settings: Settings, heartbeat: Heartbeat, router_index: int | None
) -> int:
    """Runs the service in this process, and returns the exit status. The parent logs an error."""
    run: Callable[[Settings, Heartbeat], None]
    # Each service imports only its own libraries.
    if service == "router":
        from nanoserve.router.service import run_router

        run = partial(run_router, index=router_index)
    elif service == "scheduler":
        from nanoserve.scheduler_svc.server.service import run_scheduler as run
    else:
        from nanoserve.worker.server.service import run_worker as run
    _make_full_collections_cheap()
    try:
        run(settings, heartbeat)
    except NanoserveError as error:
        heartbeat.report_error(error)
    except MemoryError as error:
        heartbeat.report_error(NanoserveError(Reason.OUT_OF_MEMORY, f"too little memory: {error}"))
    else:
        return 0
    return 1


def _make_full_collections_cheap() -> None:
    """A full garbage collection stalls every stream, for 0.3 s with a thousand calls open.

    So it skips the libraries' objects, and runs less often. Young garbage goes as soon as before.
    """
    gc.freeze()
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, _COLLECTIONS_BETWEEN_FULL_ONES)


def _handle_sighup() -> None:
    """Stops on SIGHUP only if the terminal closed. Init systems and log rotation send it too."""
    had_terminal = _has_terminal()

    def on_hang_up(*_: object) -> None:
        if had_terminal and not _has_terminal():
            signal.raise_signal(signal.SIGTERM)

    # Under nohup the signal is ignored already, and must stay so.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, on_hang_up)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _watch_until_sigterm(
    supervisor: Supervisor, children: Sequence[ChildService], ready_message: str, settings: Settings
) -> None:
    """Logs `ready_message` once `children` are ready, and drains them on SIGTERM."""
    is_stopping = False

    def on_sigterm(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True

    signal.signal(signal.SIGTERM, on_sigterm)
    has_announced = False
    while not is_stopping:
        if not has_announced and all(child.addresses for child in children):
            addresses = children[0].addresses or {}
            where = " and ".join(f"{protocol} {address}" for protocol, address in addresses.items())
            log.info("%s on %s", ready_message, where)
            has_announced = True
        try:
            supervisor.watch()
        except NanoserveError:
            # A child that got the same SIGTERM may have drained and exited, which is no failure.
            if not is_stopping:
                raise
    # The parent logs this, because a service that runs out of time is killed without a word.
    log.info("draining, for up to %g s", settings.drain_timeout)
    started_at = time.monotonic()
    supervisor.drain(children, settings.drain_timeout)
    seconds = time.monotonic() - started_at
    if seconds < settings.drain_timeout:
        log.info("drained in %.1f s", seconds)
    else:
        log.warning("the drain ended at drain_timeout, and what was still open is cut off")
