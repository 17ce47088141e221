"""An HTTP port of the router."""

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

_IDLE_SECONDS = 75  # above the 60 after which load balancers close a connection themselves
_CLOSE = b"connection", b"close"


class _Connection(H11Protocol):
    """On h11, because httptools drops the body of a request that asks to upgrade to h2c."""

    def __init__(self, max_age: float, heartbeat: Heartbeat, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._old_at, self._heartbeat = self.loop.time() + max_age, heartbeat

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # uvicorn starts this clock only after a first response.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def handle_events(self) -> None:
        super().handle_events()
        # Else a client's pool would bring its retries back to a router that is leaving. It is said
        # in a response, because a close without notice could cross the next request.
        if self.cycle and (self.loop.time() > self._old_at or self._heartbeat.is_draining):
            self.cycle.default_headers = [*self.server_state.default_headers, _CLOSE]


class HttpServer(uvicorn.Server):
    """Serves a socket that is already bound. `front` is None for the probes' port."""

    def __init__(
        self, app: ASGIApp, listener: socket.socket, front: Settings | None, heartbeat: Heartbeat
    ) -> None:
        max_age = (front and front.max_connection_age) or math.inf
        connection: Any = partial(_Connection, max_age, heartbeat)
        client_ca = front.tls_client_ca if front else None
        config = uvicorn.Config(
            app,
            http=connection,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="error",  # else each odd request would leave a line
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            ssl_certfile=front.tls_cert if front else None,
            ssl_keyfile=front.tls_key if front else None,
            ssl_ca_certs=client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE,
        )
        super().__init__(config)
        self.listener = listener

    @property
    def is_busy(self) -> bool:
        state = self.server_state
        return bool(state.tasks) or any(
            c.transport.get_write_buffer_size() for c in state.connections
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the router decides what SIGTERM means
