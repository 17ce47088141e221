"""Reserves the ports that several routers of one server share."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from nanoserve.common.cluster.addresses import cannot_listen, is_unix, join_address
from nanoserve.common.cluster.listeners import open_listener
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import invalid_setting


@contextmanager
def reserving_ports(settings: Settings) -> Iterator[Settings]:
    """Checks that the ports are free, and gives settings in which none of them is 0.

    A router that shares a port cannot tell its siblings from another server's routers. So each port
    is also locked by name, for as long as the block lasts.
    """
    if sys.platform != "linux" or is_unix(settings.host):
        raise invalid_setting("num_routers above 1 needs Linux, and a host that is no Unix socket")
    with ExitStack() as locks:
        ports: dict[str, Any] = {}
        with ExitStack() as listeners:
            for name in "grpc_port", "http_port", "probe_port":
                if (port := getattr(settings, name)) is None:
                    continue
                listener = open_listener(join_address(settings.host, port), name)
                host, ports[name], *_ = listeners.enter_context(listener).getsockname()
                _lock(locks.enter_context(socket.socket(socket.AF_UNIX)), host, ports[name], name)
        yield replace(settings, **ports)


def _lock(lock: socket.socket, host: str, port: int, setting: str) -> None:
    """Locks a port by binding an abstract Unix socket, which Linux frees when the process ends."""
    address = join_address(host, port)
    try:
        lock.bind(f"\0nanoserve {address}")
    except OSError as error:
        raise cannot_listen(address, error, setting) from error
