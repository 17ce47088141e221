"""`nanoserve serve`, and the commands for one service each."""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.setting_spec import Reader
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.local_cluster import local_cluster
from nanoserve.probes import probes
from nanoserve.router.access import access_of
from nanoserve.supervisor import Child, Supervisor

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    _outlive_hang_ups()
    access_of(settings)  # a missing key is refused before any weights load
    with local_cluster(settings) as (supervisor, router):
        name = f"ready: {settings.served_model_name or settings.model}"
        _watch_until_sigterm(supervisor, [router], name, settings)


def supervise(service: Reader, settings: Settings) -> None:
    """Platforms restart only what exits, so this parent turns a stuck service into an exit."""
    _outlive_hang_ups()
    each = _ranks_of_host(settings) if service == "worker" else [settings]
    children: list[Child] = []
    with ExitStack() as stack:
        if settings.probe_port is not None and service != "router":  # which has a server anyway

            def is_ready() -> bool:
                return bool(children) and all(child.is_ready for child in children)

            address = stack.enter_context(probes(settings.host, settings.probe_port, is_ready))
            log.info("%s answers probes on %s", service, address)
        supervisor = stack.enter_context(Supervisor())
        children += [supervisor.start(service, own) for own in each]
        _watch_until_sigterm(supervisor, children, f"{service} is ready", settings)


def _ranks_of_host(settings: Settings) -> list[Settings]:
    if settings.node_rank is None:
        return [settings]
    if settings.rank:
        raise NanoserveError(Reason.INVALID_SETTING, "give rank or node_rank, not both")
    size, per_host = settings.num_ranks, settings.local_ranks
    if not (ranks := range(size)[settings.node_rank * per_host :][:per_host]):
        message = (
            f"node_rank is {settings.node_rank}, and with ranks_per_host={per_host} the "
            f"{size} ranks of all the stages end before it"
        )
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return [replace(settings, rank=rank) for rank in ranks]


def run_as_child(service: str, settings: Settings, heartbeat: Heartbeat) -> int:
    run: Callable[[Settings, Heartbeat], None]
    # Each service imports only its own libraries.
    if service == "router":
        from nanoserve.router.service import run_router as run
    elif service == "scheduler":
        from nanoserve.scheduler_svc.server.service import run_scheduler as run
    else:
        from nanoserve.worker.server.service import run_worker as run
    try:
        run(settings, heartbeat)
    except NanoserveError as error:
        heartbeat.report_error(error)
    except MemoryError as error:
        heartbeat.report_error(NanoserveError(Reason.OUT_OF_MEMORY, f"too little memory: {error}"))
    else:
        return 0
    return 1


def _outlive_hang_ups() -> None:
    """Supervisors and log rotation send SIGHUP too. Only a closed terminal means to stop."""
    had_terminal = _has_terminal()

    def on_hang_up(*_: object) -> None:
        if had_terminal and not _has_terminal():
            signal.raise_signal(signal.SIGTERM)

    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, on_hang_up)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _watch_until_sigterm(
    supervisor: Supervisor, children: Sequence[Child], news: str, settings: Settings
) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    has_announced = False
    while not signals:
        if not has_announced and all(child.addresses for child in children):
            addresses = children[0].addresses or {}
            log.info("%s on %s", news, " and ".join(map(" ".join, addresses.items())))
            has_announced = True
        try:
            supervisor.watch()
        except NanoserveError:
            if not signals:  # else the child had the same signal, and has drained already
                raise
    supervisor.drain(children, settings.drain_timeout)
