"""The router's process: it opens the ports, connects the parts, and drains on shutdown."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.cluster.addresses import is_unix, join_address
from nanoserve.common.cluster.grpc_options import SERVER_OPTIONS, GrpcOptions
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.listeners import listen, open_listener
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.telemetry.spans import Recorder, open_recorder
from nanoserve.protos import admin_pb2_grpc
from nanoserve.router.api.admin_service import AdminService
from nanoserve.router.api.grpc_service import add_inference_service, is_worth_logging
from nanoserve.router.api.grpc_standard_services import HealthService, add_reflection
from nanoserve.router.api.http_routes import http_app, probe_app
from nanoserve.router.api.http_server import HttpServer
from nanoserve.router.auth import AccessControl, access_of
from nanoserve.router.call_record import CallReporter
from nanoserve.router.cluster.deployments import Deployments
from nanoserve.router.cluster.replica_gauges import ReplicaGauges
from nanoserve.router.core import Core
from nanoserve.router.file_watch import WatchedFiles
from nanoserve.router.keys.receipts import receipt_secret
from nanoserve.router.keys.tenant import matches
from nanoserve.router.metrics import Metrics

_TICK_SECONDS = 0.1

log = logging.getLogger(__name__)


def run_router(settings: Settings, heartbeat: Heartbeat) -> None:
    _raise_open_file_limit()
    logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)

    async def serve(recorder: Recorder) -> None:
        # gRPC's server must be made inside the event loop that runs it.
        await RouterServer(settings, heartbeat, recorder).run()

    with open_recorder(settings, "router") as recorder:
        asyncio.run(serve(recorder))


class RouterServer:
    """One router: its gRPC and HTTP servers, its core, and its links to the schedulers."""

    def __init__(self, settings: Settings, heartbeat: Heartbeat, recorder: Recorder) -> None:
        self._settings = settings
        self._heartbeat = heartbeat

        # Keys and ports come first, so that a mistake in them stops the start at once.
        access_of(settings)  # raises if other hosts could call without a key
        self._access_control = AccessControl(settings)
        options = _grpc_server_options(settings.max_streams, settings.max_connection_age)
        self._grpc_server = grpc.aio.server(options=options)
        self._addresses, listeners = _open_ports(settings, self._grpc_server)

        keys_file = self._access_control.keyring.file
        self._watched_files: list[WatchedFiles[Any]] = [keys_file] if keys_file else []

        metrics = Metrics()
        metrics.watch_files(self._watched_files)
        self._models = Deployments(settings, metrics, recorder)
        metrics.register(ReplicaGauges(self._models))
        self._reporter = CallReporter(metrics, recorder, settings.log_requests)
        secret = receipt_secret(settings)
        core = Core(
            self._models, self._access_control, self._reporter, recorder, receipt_secret=secret
        )
        self._access_control.keyring.on_change = self._take_up_keys
        self._access_control.keyring.log_names()
        self._take_up_keys()

        self._http_servers = self._make_http_servers(core, listeners)
        server = self._grpc_server
        add_inference_service(server, core)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(core), server)
        self._end_idle_streams = asyncio.Event()
        add_reflection(server, self._end_idle_streams)
        self._health = HealthService(server, self._end_idle_streams)

    async def run(self) -> None:
        """Serves until the router has drained, or until one of its tasks fails."""
        await self._health.set_readiness(False)
        await self._grpc_server.start()
        self._heartbeat.started()
        jobs = [
            self._tick_until_drained(),
            *(model.run() for model in self._models),
            *(files.run() for files in self._watched_files),
            *(server.serve([server.listener]) for server in self._http_servers),
        ]
        try:
            tasks = [asyncio.create_task(job) for job in jobs]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()  # raises if the task failed
        finally:
            await self._grpc_server.stop(grace=None)

    def _take_up_keys(self) -> None:
        """Gives each key its metrics, and warns of a name in its `models` that matches nothing."""
        open_calls = self._access_control.open_calls.by_tenant
        served = [name for each in self._models for name in (*each.names, *each.adapter_names)]
        for tenant in self._access_control.keyring:
            self._reporter.metrics.add_key(tenant.name, partial(open_calls.get, tenant.name, 0))
            # This is no error, as the file may serve other routers too, or an adapter may follow.
            for number, pattern in enumerate(tenant.models or (), 1):
                if not any(matches(name, pattern) for name in served):
                    message = "item %d of this key's models matches no model or adapter here"
                    log.warning(message, number, extra={"fields": {"key": tenant.name}})

    def _is_ready(self) -> bool:
        return self._models.is_ready and not self._heartbeat.is_draining

    def _make_http_servers(
        self, core: Core, listeners: dict[str, socket.socket]
    ) -> list[HttpServer]:
        servers = []
        if "HTTP" in listeners:
            api = http_app(self._is_ready, core, self._settings)
            servers.append(HttpServer(api, listeners["HTTP"], self._settings, self._heartbeat))
        if "probes" in listeners:
            probes = probe_app(self._is_ready, core)
            servers.append(HttpServer(probes, listeners["probes"], None, self._heartbeat))
        return servers

    async def _tick_until_drained(self) -> None:
        """Does the periodic work, and starts the drain when the heartbeat asks for it."""
        was_ready = False
        drain: asyncio.Task[None] | None = None
        while drain is None or not drain.done():
            self._heartbeat.tick()
            self._reporter.refusal_log.tick()
            for model in self._models:
                model.tick()
            is_ready = self._is_ready()
            if is_ready != was_ready:
                was_ready = is_ready
                await self._health.set_readiness(is_ready)
                if is_ready:
                    self._heartbeat.report_ready(**self._addresses)
            if self._heartbeat.is_draining and drain is None:
                drain = asyncio.create_task(self._drain())
            await asyncio.sleep(_TICK_SECONDS)

    async def _drain(self) -> None:
        """Refuses new calls, and gives the open ones `drain_timeout` to finish."""
        self._access_control.is_shutting_down = True
        fields = {"open_calls": self._access_control.open_calls.num_open}
        log.info("the router takes no new calls", extra={"fields": fields})
        self._reporter.refusal_log.flush()
        deadline = time.monotonic() + self._settings.drain_timeout
        # Clients that watch the health service must get NOT_SERVING before their streams end.
        await asyncio.sleep(_TICK_SECONDS)
        self._end_idle_streams.set()
        await self._grpc_server.stop(grace=self._settings.drain_timeout)
        while any(server.is_busy for server in self._http_servers) and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)


def _raise_open_file_limit() -> None:
    """Each HTTP stream takes a file descriptor, and the usual soft limit is only 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _open_ports(
    settings: Settings, server: grpc.aio.Server
) -> tuple[dict[str, str], dict[str, socket.socket]]:
    """Returns the address of every port and the socket of each HTTP port, both by name."""
    host = settings.host
    credentials = _tls_credentials(settings)
    if is_unix(host):
        return {"gRPC": listen(server, host, credentials, "host")}, {}
    grpc_address = join_address(host, settings.grpc_port)
    addresses = {"gRPC": listen(server, grpc_address, credentials, "grpc_port")}
    listeners = {}
    for name, setting in ("HTTP", "http_port"), ("probes", "probe_port"):
        port = getattr(settings, setting)
        if port is not None:
            listeners[name] = open_listener(join_address(host, port), setting)
            bound_port = listeners[name].getsockname()[1]
            addresses[name] = join_address(host, bound_port)
    return addresses, listeners


def _tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert_path = settings.tls_cert
    key_path = settings.tls_key
    client_ca_path = settings.tls_client_ca
    if not (cert_path or key_path or client_ca_path):
        return None
    if not (cert_path and key_path):
        raise NanoserveError(Reason.INVALID_SETTING, "TLS needs both tls_cert and tls_key")
    try:
        key = Path(key_path).read_bytes()
        certificate = Path(cert_path).read_bytes()
        client_ca = Path(client_ca_path).read_bytes() if client_ca_path else None
        # The ssl module says what is wrong with a file. gRPC would only say that it cannot listen.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert_path, key_path, password="")
        if client_ca_path:
            context.load_verify_locations(client_ca_path)
    except OSError as error:
        message = f"cannot use tls_cert, tls_key or tls_client_ca: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    return grpc.ssl_server_credentials(
        [(key, certificate)], client_ca, require_client_auth=bool(client_ca_path)
    )


def _grpc_server_options(max_streams: int, max_connection_age: float | None) -> GrpcOptions:
    """The options of the router's server, which clients call."""
    options = [
        *SERVER_OPTIONS,
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        # With its default limits, gRPC would cancel a burst of calls before the router could admit
        # them, or reject them with a reason.
        ("grpc.server.max_pending_requests", 2 * max_streams),
        ("grpc.server.max_pending_requests_hard_limit", 4 * max_streams),
    ]
    if max_connection_age:
        # Open streams may still finish, because gRPC's grace period for them is unlimited.
        options.append(("grpc.max_connection_age_ms", int(max_connection_age * 1000)))
    return options
