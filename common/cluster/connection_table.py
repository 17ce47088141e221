"""Accepts a port's connections, and keeps their number within a limit.

At the limit, a new connection replaces one that has no call open. To refuse it instead would let
idle connections lock every client out.
"""

import asyncio
import logging
import math
import socket
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from nanoserve.common.cluster.throttled_log import ThrottledLog

HANDSHAKE_TIMEOUT_SECONDS = 10  # for a TLS handshake, and again for a request's headers
MAX_HEADER_BYTES = 64 << 10
_BACKLOG = 4096
_ACCEPTS_IN_A_ROW = 8  # then the open connections get their turn on the event loop
# A new connection has this long to send a request before another may replace it.
_GRACE_SECONDS = 0.25
# A client's first byte follows its connection at once, however far away it is.
_SILENT_GRACE_SECONDS = 0.03
_RETRY_SECONDS = 0.02

# A connection is the task that serves it, and cancelling that task closes it.
ConnectionTask = asyncio.Task[Any]
ServeConnection = Callable[[socket.socket], Coroutine[Any, Any, None]]

log = logging.getLogger(__name__)


class ConnectionTable:
    """The open connections of one port. Each is a stranger, idle, or in a call.

    A stranger has never made an authorized call. Strangers are closed first, so a flood of them
    does not empty the connection pools of real clients.
    """

    def __init__(self, port_name: str, limit: int) -> None:
        self._port_name = port_name
        self._limit = limit
        self._all: set[ConnectionTask] = set()
        # These three hold the time at which each began to wait, the earliest first.
        self._silent: OrderedDict[ConnectionTask, float] = OrderedDict()  # a part of the strangers
        self._strangers: OrderedDict[ConnectionTask, float] = OrderedDict()
        self._idle: OrderedDict[ConnectionTask, float] = OrderedDict()
        self._log = ThrottledLog(log)

    def __len__(self) -> int:
        return len(self._all)

    async def accept_forever(self, listener: socket.socket, serve: ServeConnection) -> NoReturn:
        """Runs `serve` on each connection, and closes its socket when that ends."""
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        while True:
            for _ in range(_ACCEPTS_IN_A_ROW):
                client = await self._accept(listener)
                try:
                    await self._make_room()
                finally:
                    self._start(client, serve)
            await asyncio.sleep(0)

    def has_spoken(self, connection: ConnectionTask) -> None:
        self._silent.pop(connection, None)

    def call_started(self, connection: ConnectionTask) -> None:
        self._strangers.pop(connection, None)
        self._idle.pop(connection, None)

    def call_ended(self, connection: ConnectionTask) -> None:
        if connection in self._all:
            self._idle[connection] = time.monotonic()

    async def _accept(self, listener: socket.socket) -> socket.socket:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue  # the client left while it was in the backlog
            except OSError as error:
                self._log.warn(f"the {self._port_name} port cannot accept: {error.strerror}")
                self._close_one()
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                return client

    def _start(self, client: socket.socket, serve: ServeConnection) -> None:
        connection = asyncio.create_task(serve(client))
        self._all.add(connection)
        self._strangers[connection] = self._silent[connection] = time.monotonic()
        connection.add_done_callback(self._forget)
        connection.add_done_callback(lambda _: client.close())

    def _forget(self, connection: ConnectionTask) -> None:
        self._all.discard(connection)
        self._silent.pop(connection, None)
        self._strangers.pop(connection, None)
        self._idle.pop(connection, None)

    async def _make_room(self) -> None:
        while len(self._all) >= self._limit:
            message = f"the {self._port_name} port is full, so it closes idle connections"
            self._log.warn(message, limit=self._limit)
            if closing := self._close_one():
                await asyncio.wait([closing])
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    def _close_one(self) -> ConnectionTask | None:
        """Closes the connection that has waited longest, unless it is too new."""
        # A few strangers are normal, because every client starts as one.
        if len(self._strangers) > self._limit // 8:
            candidates = [(self._silent, _SILENT_GRACE_SECONDS), (self._strangers, _GRACE_SECONDS)]
        else:
            candidates = [(self._idle, _GRACE_SECONDS), (self._strangers, _GRACE_SECONDS)]
        for waiting, grace_seconds in candidates:
            connection, since = next(iter(waiting.items()), (None, math.inf))
            if connection and time.monotonic() > since + grace_seconds:
                del waiting[connection]
                connection.cancel()
                return connection
        return None
