"""Serves one HTTP port of the router. It accepts the connections, and uvicorn speaks on them."""

import asyncio
import math
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from nanoserve.common.cluster.addresses import join_address
from nanoserve.common.cluster.connection_table import (
    HANDSHAKE_TIMEOUT_SECONDS,
    MAX_HEADER_BYTES,
    ConnectionTable,
    ConnectionTask,
)
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.http_transfer import CLAIM_CONNECTION
from nanoserve.router.api.ports.certificates import Certificates
from nanoserve.router.api.ports.http_connection import HttpConnection, SharedReading
from nanoserve.router.api.ports.tls_failures import PLAINTEXT, UNEXPECTED_TLS, TlsFailureLog
from nanoserve.router.fair_budget import connection_budget

# This is above the 60 seconds after which load balancers close an idle connection themselves.
_IDLE_TIMEOUT_SECONDS = 75
_TLS_FIRST_BYTE = b"\x16"  # the type of a handshake record


class HttpServer(uvicorn.Server):
    """Serves an app on a socket that is already bound."""

    def __init__(
        self,
        name: str,
        app: ASGIApp,
        listener: socket.socket,
        max_connections: int,
        heartbeat: Heartbeat,
        certificates: Certificates | None = None,
        max_connection_age: float | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="error",  # or each malformed request would leave a line in the log
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_TIMEOUT_SECONDS,
            # HttpConnection has the real limit. This one must only stay out of its way.
            h11_max_incomplete_event_size=4 * MAX_HEADER_BYTES,
        )
        super().__init__(config)
        self.connections = ConnectionTable(name, max_connections)
        self._listener = listener
        self._heartbeat = heartbeat
        self._certificates = certificates
        self._max_age = max_connection_age or math.inf
        self._connection_budget = connection_budget(max_connections)
        self._shared_reading = SharedReading()
        self._sockets: set[asyncio.WriteTransport] = set()  # these lie beneath TLS
        self._tls_failures = TlsFailureLog(name)

    @property
    def is_busy(self) -> bool:
        """Whether a request is running, or a reply has not been sent in full."""
        if self.server_state.tasks:
            return True
        return any(transport.get_write_buffer_size() for transport in self._sockets)

    async def serve_port(self) -> None:
        # uvicorn gets no socket, so its own loop only keeps the Date header up to date.
        accepting = self.connections.accept_forever(self._listener, self._serve_connection)
        await asyncio.gather(self.serve(sockets=[]), accepting)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from handling SIGTERM, because the router decides how to drain."""
        yield

    async def _serve_connection(self, client: socket.socket) -> None:
        with suppress(OSError):  # the client has left, or has let a time limit pass
            peer = join_address(*client.getpeername()[:2])
            async with asyncio.timeout(_IDLE_TIMEOUT_SECONDS):
                first_byte = await _peek(client)
            if first_byte:
                self.connections.has_spoken(_current_connection())
                await self._speak(client, peer, uses_tls=first_byte == _TLS_FIRST_BYTE)

    async def _speak(self, client: socket.socket, peer: str, uses_tls: bool) -> None:
        loop = asyncio.get_running_loop()
        connection = self._new_connection()
        protocol: asyncio.BaseProtocol = connection
        handshake: asyncio.Future[None] | None = None
        if uses_tls and self._certificates:
            handshake = loop.create_future()
            protocol = _TlsProtocol(connection, self._certificates.ssl_context, handshake)
        elif uses_tls:
            self._tls_failures.report(UNEXPECTED_TLS, peer)
        elif self._certificates:
            self._tls_failures.report(PLAINTEXT, peer)
            message = "this port uses TLS, and the request did not: call it with https://"
            connection.refusal = NanoserveError(Reason.INVALID_FIELD, message, field=None)

        transport, _ = await loop.connect_accepted_socket(lambda: protocol, client)
        self._sockets.add(transport)
        try:
            if handshake is None or await self._has_shaken_hands(handshake, peer):
                await connection.finished.wait()
        finally:
            self._sockets.discard(transport)
            # asyncio fails to abort a transport that has closed by sending the last of its buffer.
            if client.fileno() >= 0:
                transport.abort()

    async def _has_shaken_hands(self, handshake: asyncio.Future[None], peer: str) -> bool:
        try:
            await handshake
        except OSError as error:
            self._tls_failures.report_error(error, peer)
            return False
        return True

    def _new_connection(self) -> HttpConnection:
        loop = asyncio.get_running_loop()
        expires_at = loop.time() + self._max_age
        return HttpConnection(
            self._shared_reading,
            should_retire=lambda: self._heartbeat.is_draining or loop.time() > expires_at,
            config=self.config,
            server_state=self.server_state,
            app_state={CLAIM_CONNECTION: partial(self._claim, _current_connection())},
        )

    @contextmanager
    def _claim(self, connection: ConnectionTask, key: str) -> Iterator[None]:
        """Counts a connection as a key's, and keeps it from being replaced, during one call."""
        self._connection_budget.take(key, 1)
        self.connections.call_started(connection)
        try:
            yield
        finally:
            self._connection_budget.give_back(key, 1)
            self.connections.call_ended(connection)


class _TlsProtocol(SSLProtocol):
    """asyncio's TLS layer, with a smaller buffer, and an alert for a client that it refuses."""

    max_size = 16 << 10  # asyncio would fill 256 KiB for each connection

    def __init__(
        self, connection: HttpConnection, context: ssl.SSLContext, handshake: asyncio.Future[None]
    ) -> None:
        super().__init__(
            handshake.get_loop(),
            connection,
            context,
            handshake,
            server_side=True,
            ssl_handshake_timeout=HANDSHAKE_TIMEOUT_SECONDS,
        )

    def _on_handshake_complete(self, handshake_exc: Any) -> None:
        if isinstance(handshake_exc, ssl.SSLError):
            # asyncio would drop the alert, which gives the reason.
            self._process_outgoing()  # type: ignore[attr-defined]
        super()._on_handshake_complete(handshake_exc)


def _current_connection() -> ConnectionTask:
    task = asyncio.current_task()
    assert task
    return task


async def _peek(client: socket.socket) -> bytes:
    """Waits for the first byte and leaves it unread. Returns b"" if the client has left."""
    with suppress(BlockingIOError):  # On a busy router, it has arrived long ago.
        return client.recv(1, socket.MSG_PEEK)
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(client, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(client)
    return client.recv(1, socket.MSG_PEEK)
