"""Keeps room on the gRPC port, by the rules that ConnectionTable has for the HTTP ports.

gRPC accepts its connections itself, and refuses new ones at its limit. It cannot list them or close
one. But they are descriptors of this process, so we find them there, and shut the idle ones down.
"""

import asyncio
import logging
import os
import socket
import stat
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn
from urllib.parse import unquote

from nanoserve.common.cluster.throttled_log import ThrottledLog
from nanoserve.router.fair_budget import connection_budget

_SWEEP_SECONDS = 0.25
_DESCRIPTORS = "/dev/fd"

Peer = tuple[str, str]  # a client's host and port

log = logging.getLogger(__name__)


class GrpcConnections:
    """Knows which connections carry calls, and closes others when the port is nearly full."""

    def __init__(self, limit: int) -> None:
        self._target = limit * 3 // 4  # the rest is for those that arrive between two sweeps
        self._budget = connection_budget(self._target)
        # Both are by gRPC's name for the peer, such as "ipv4:127.0.0.1:40000".
        self._open_calls: Counter[tuple[str, str]] = Counter()  # for each key and peer
        self._known: OrderedDict[str, None] = OrderedDict()  # the last to have called comes last
        self._seen_before: list[Peer] = []  # the connections of the last sweep, the oldest first
        self._log = ThrottledLog(log)

    @contextmanager
    def claim(self, key: str, peer: str) -> Iterator[None]:
        """Counts a connection as a key's, and keeps it from being closed, during one call."""
        if not self._open_calls[key, peer]:
            self._budget.take(key, 1)
        self._open_calls[key, peer] += 1
        try:
            yield
        finally:
            self._open_calls[key, peer] -= 1
            if not self._open_calls[key, peer]:
                del self._open_calls[key, peer]
                self._budget.give_back(key, 1)
            self._known[peer] = None
            self._known.move_to_end(peer)
            if len(self._known) > self._target:
                self._known.popitem(last=False)

    async def sweep_forever(self, port: int, count_others: Callable[[], int]) -> NoReturn:
        """`count_others` gives the number of descriptors that are known not to be this port's."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(OSError):  # this system does not list descriptors, or none is free
                if _count_descriptors() - count_others() > self._target:
                    await self._sweep(port)

    async def _sweep(self, port: int) -> None:
        descriptors = await asyncio.to_thread(_find_connections, port)
        # A connection that no earlier sweep has seen may not have had the time to make a call.
        seen_before = [peer for peer in self._seen_before if peer in descriptors]
        self._seen_before = list(dict.fromkeys([*seen_before, *descriptors]))
        excess = len(descriptors) - self._target
        if excess <= 0:
            return
        self._log.warn("the gRPC port is full, so it closes idle connections", limit=self._target)
        in_calls = {_parse_peer(name) for _, name in self._open_calls}
        known = dict.fromkeys(map(_parse_peer, self._known))
        closable = [peer for peer in seen_before if peer not in known]
        num_new = len(descriptors) - len(seen_before)
        if num_new < excess:  # otherwise the next sweep may find enough strangers among them
            closable += [peer for peer in known if peer in descriptors]
        for peer in [peer for peer in closable if peer not in in_calls][:excess]:
            with suppress(OSError), _borrow(descriptors[peer]) as connection:
                if _peer_of(connection) == peer:  # the number may have been used again since
                    connection.shutdown(socket.SHUT_RDWR)


def _count_descriptors() -> int:
    # Since Linux 6.2 the folder's size is their number, which is much cheaper than to list them.
    with suppress(FileNotFoundError):
        if count := os.stat("/proc/self/fd").st_size:  # noqa: PTH116
            return count
    return len(os.listdir(_DESCRIPTORS))  # noqa: PTH208


def _find_connections(port: int) -> dict[Peer, int]:
    """Returns the descriptor of each connection that was accepted on this port."""
    found = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):  # noqa: PTH208
        with suppress(OSError):  # it has been closed, or it listens
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with _borrow(descriptor) as connection:
                is_ip = connection.family in (socket.AF_INET, socket.AF_INET6)
                if is_ip and connection.getsockname()[1] == port:
                    found[_peer_of(connection)] = descriptor
    return found


def _borrow(descriptor: int) -> socket.socket:
    """Returns a copy of a socket, which stays the same one even if gRPC closes its own."""
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _peer_of(connection: socket.socket) -> Peer:
    host, port, *_ = connection.getpeername()
    return _normalized(host, str(port))


def _parse_peer(name: str) -> Peer:
    host, _, port = unquote(name).partition(":")[2].rpartition(":")
    return _normalized(host.strip("[]"), port)


def _normalized(host: str, port: str) -> Peer:
    """gRPC's sockets give an IPv4 client an IPv6 address, which gRPC itself maps back."""
    return host.removeprefix("::ffff:").partition("%")[0], port
