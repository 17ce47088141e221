"""Opens the router's ports, and divides its file descriptors between them."""

import asyncio
import resource
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.cluster.addresses import is_unix, join_address, split_address
from nanoserve.common.cluster.connection_table import HANDSHAKE_TIMEOUT_SECONDS
from nanoserve.common.cluster.grpc_options import GrpcOptions, server_options
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.listeners import listen, open_listener
from nanoserve.common.config.settings import Settings
from nanoserve.router.api.grpc_keyless_calls import KeylessCalls
from nanoserve.router.api.grpc_service import add_inference_service
from nanoserve.router.api.http_routes import http_app, probe_app
from nanoserve.router.api.ports.certificates import Certificates
from nanoserve.router.api.ports.grpc_connections import GrpcConnections
from nanoserve.router.api.ports.http_server import HttpServer
from nanoserve.router.core import Core
from nanoserve.router.fair_budget import SMALL_BYTES

_MIN_OWN_DESCRIPTORS = 64  # for the links to schedulers, adapters' files and name look-ups
_MAX_GRPC_HEADER_BYTES = 16 << 10
_EXPIRY_CHECK_SECONDS = 10


class ConnectionLimits(NamedTuple):
    """How many connections each port may have open."""

    http: int
    grpc: int
    probes: int

    @classmethod
    def within(cls, max_descriptors: int, max_streams: int) -> "ConnectionLimits":
        # HTTP gets the most, because it needs a connection for each stream and gRPC does not.
        for_ports = max(24, max_descriptors - max(_MIN_OWN_DESCRIPTORS, max_descriptors // 16))
        probes = min(for_ports // 12, 128)
        enough = max(2 * max_streams, 1024)
        for_grpc = min(for_ports // 4, enough)
        return cls(min(for_ports - for_grpc - probes, enough), for_grpc, probes)


class RouterPorts:
    """The gRPC, HTTP and probe ports. They are bound at once, and serve once they have a core."""

    def __init__(self, settings: Settings, heartbeat: Heartbeat, are_shared: bool) -> None:
        """If `are_shared`, other routers listen on the same ports."""
        self._settings = settings
        self._are_shared = are_shared
        self._heartbeat = heartbeat
        self.certificates = Certificates.of(settings)
        self._limits = ConnectionLimits.within(_raise_open_file_limit(), settings.max_streams)
        self._grpc_connections = GrpcConnections(self._limits.grpc)
        options = server_options(are_shared) + _grpc_options(settings, self._limits.grpc)
        self.grpc_server = grpc.aio.server(interceptors=[KeylessCalls()], options=options)
        self.addresses: dict[str, str] = {}  # by the port's name
        self._listeners: dict[str, socket.socket] = {}
        self._http_servers: list[HttpServer] = []
        self._bind()

    @property
    def is_http_busy(self) -> bool:
        return any(server.is_busy for server in self._http_servers)

    def attach(self, core: Core, is_ready: Callable[[], bool]) -> None:
        """Gives the ports the inference API and the probes."""
        settings = self._settings
        add_inference_service(self.grpc_server, core, self._grpc_connections)
        if listener := self._listeners.get("HTTP"):
            server = HttpServer(
                "HTTP",
                http_app(is_ready, core, settings),
                listener,
                self._limits.http,
                self._heartbeat,
                self.certificates,
                settings.max_connection_age,
            )
            self._http_servers.append(server)
        if listener := self._listeners.get("probes"):
            app = probe_app(is_ready, core)
            server = HttpServer("probe", app, listener, self._limits.probes, self._heartbeat)
            self._http_servers.append(server)

    def jobs(self) -> list[Coroutine[Any, Any, None]]:
        """What must run for as long as the ports are open, apart from the gRPC server."""
        jobs = [server.serve_port() for server in self._http_servers]
        if not is_unix(self._settings.host):
            _, port = split_address(self.addresses["gRPC"])
            jobs.append(self._grpc_connections.sweep_forever(port, self._count_http_connections))
        if self.certificates:
            jobs.append(_watch_expiry(self.certificates))
        return jobs

    def _count_http_connections(self) -> int:
        return sum(len(server.connections) for server in self._http_servers)

    def _bind(self) -> None:
        host = self._settings.host
        credentials = self.certificates.grpc_credentials() if self.certificates else None
        if is_unix(host):
            self.addresses["gRPC"] = listen(self.grpc_server, host, credentials, "host")
            return
        grpc_address = join_address(host, self._settings.grpc_port)
        self.addresses["gRPC"] = listen(
            self.grpc_server, grpc_address, credentials, "grpc_port", self._are_shared
        )
        for name, setting in ("HTTP", "http_port"), ("probes", "probe_port"):
            port = getattr(self._settings, setting)
            if port is not None:
                listener = open_listener(join_address(host, port), setting, self._are_shared)
                self._listeners[name] = listener
                self.addresses[name] = join_address(host, listener.getsockname()[1])


async def _watch_expiry(certificates: Certificates) -> None:
    while True:
        await asyncio.sleep(_EXPIRY_CHECK_SECONDS)
        certificates.report_expiry()


def _raise_open_file_limit() -> int:
    """Each HTTP stream takes a file descriptor, and the usual soft limit is only 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS has no hard limit, but refuses a soft one above OPEN_MAX.
    wanted = 10_240 if hard_limit == resource.RLIM_INFINITY else hard_limit
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft_limit), hard_limit))
        return max(wanted, soft_limit)
    return soft_limit


def _grpc_options(settings: Settings, max_connections: int) -> GrpcOptions:
    options = [
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        # By default gRPC refuses headers of between 8 and 16 KiB at random.
        ("grpc.max_metadata_size", _MAX_GRPC_HEADER_BYTES),
        ("grpc.absolute_max_metadata_size", _MAX_GRPC_HEADER_BYTES),
        ("grpc.max_allowed_incoming_connections", max_connections),
        ("grpc.server_handshake_timeout_ms", HANDSHAKE_TIMEOUT_SECONDS * 1000),
        # By default a client may send megabytes on each stream before the router asks for them.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", SMALL_BYTES),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        # With its default limits, gRPC would cancel a burst of calls before the router could admit
        # them, or reject them with a reason.
        ("grpc.server.max_pending_requests", 2 * settings.max_streams),
        ("grpc.server.max_pending_requests_hard_limit", 4 * settings.max_streams),
        ("grpc.server_max_unrequested_time_in_server", 3600),  # in seconds, and 30 by default
    ]
    if settings.max_connection_age:
        # Open streams may still finish, because gRPC's grace period for them is unlimited.
        options.append(("grpc.max_connection_age_ms", int(settings.max_connection_age * 1000)))
    return options
