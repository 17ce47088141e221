"""Serves one HTTP port of the router, with uvicorn."""

import math
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.settings import Settings

# This is above the 60 seconds after which load balancers close an idle connection themselves.
_IDLE_TIMEOUT_SECONDS = 75
_CLOSE_HEADER = b"connection", b"close"


class HttpServer(uvicorn.Server):
    """Serves an app on a socket that is already bound."""

    def __init__(
        self, app: ASGIApp, listener: socket.socket, settings: Settings | None, heartbeat: Heartbeat
    ) -> None:
        """`settings` give TLS and the limit on a connection's age. The probe port has neither."""
        max_age = math.inf
        tls_options: dict[str, Any] = {}
        if settings:
            max_age = settings.max_connection_age or math.inf
            tls_options = {
                "ssl_certfile": settings.tls_cert,
                "ssl_keyfile": settings.tls_key,
                "ssl_ca_certs": settings.tls_client_ca,
                "ssl_cert_reqs": ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
            }
        make_connection: Any = partial(_HttpConnection, max_age, heartbeat)
        config = uvicorn.Config(
            app,
            http=make_connection,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="error",  # or each malformed request would leave a line in the log
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_TIMEOUT_SECONDS,
            **tls_options,
        )
        super().__init__(config)
        self.listener = listener

    @property
    def is_busy(self) -> bool:
        """Whether a request is running, or a reply has not been sent in full."""
        if self.server_state.tasks:
            return True
        connections = self.server_state.connections
        return any(connection.transport.get_write_buffer_size() for connection in connections)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from handling SIGTERM, because the router decides how to drain."""
        yield


class _HttpConnection(H11Protocol):
    """A connection that asks its client to reconnect once it is old, or the router drains.

    It builds on h11, because httptools drops the body of a request that asks to upgrade to h2c.
    """

    def __init__(self, max_age: float, heartbeat: Heartbeat, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._expires_at = self.loop.time() + max_age
        self._heartbeat = heartbeat

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # uvicorn starts the idle timer only after a first response.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def handle_events(self) -> None:
        super().handle_events()
        # Without this, a client's pool would bring its retries back to a router that is draining.
        # We say it in a response's header, because a sudden close could cross the next request.
        should_close = self.loop.time() > self._expires_at or self._heartbeat.is_draining
        if self.cycle and should_close:
            self.cycle.default_headers = [*self.server_state.default_headers, _CLOSE_HEADER]
