"""The router as a process."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from contextlib import suppress
from pathlib import Path

import grpc
from starlette.types import ASGIApp

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.network import (
    front_options,
    is_unix,
    join_address,
    listen,
    open_listener,
)
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.telemetry.spans import Recorder, open_recorder
from nanoserve.protos import admin_pb2_grpc, inference_pb2_grpc
from nanoserve.router.access import access_of, client_keys
from nanoserve.router.api.admin_service import AdminFront
from nanoserve.router.api.grpc_service import GrpcFront, is_worth_logging
from nanoserve.router.api.grpc_standard_services import Health, add_reflection
from nanoserve.router.api.http_routes import http_app
from nanoserve.router.api.http_server import HttpServer
from nanoserve.router.api.origin_check import OriginCheck
from nanoserve.router.auth import Gate
from nanoserve.router.call_record import Observer
from nanoserve.router.cluster.dispatcher import Dispatcher
from nanoserve.router.cluster.replicas import Replicas
from nanoserve.router.core import Core
from nanoserve.router.metrics import Metrics

_TICK_SECONDS = 0.1


def run_router(settings: Settings, heartbeat: Heartbeat) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # each HTTP stream takes one, and 1,024 is a usual limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)
    with open_recorder(settings, "router") as recorder:
        asyncio.run(_serve(settings, heartbeat, recorder))


async def _serve(settings: Settings, heartbeat: Heartbeat, recorder: Recorder) -> None:
    def is_ready() -> bool:
        return dispatcher.is_ready and not heartbeat.is_draining

    # Keys and ports first: a mistake there should not cost a download.
    access_of(settings)
    gate = Gate(settings)
    server = grpc.aio.server(
        options=front_options(settings.max_streams, settings.max_connection_age)
    )
    addresses, listeners = _open_ports(settings, server)

    replicas = Replicas(settings)
    links = replicas.links.values()
    metrics = Metrics(links, replicas.models)
    dispatcher = Dispatcher(links, replicas.models, settings.recovery_timeout, metrics, recorder)
    core = Core(dispatcher, gate, Observer(metrics, recorder, settings.log_requests), recorder)

    http_servers = []
    if "HTTP" in listeners:
        api: ASGIApp = http_app(is_ready, core, serves_api=True)
        if not client_keys(settings):
            api = OriginCheck(api, settings)
        http_servers.append(HttpServer(api, listeners["HTTP"], settings, heartbeat))
    if "probes" in listeners:
        probes = http_app(is_ready, core, serves_api=False)
        http_servers.append(HttpServer(probes, listeners["probes"], None, heartbeat))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(GrpcFront(core), server)
    admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminFront(core), server)
    is_draining = asyncio.Event()
    add_reflection(server, is_draining)
    health = Health(server, is_draining)
    await health.set_readiness(False)
    await server.start()
    heartbeat.started()

    async def finish_calls() -> None:
        gate.is_closed, deadline = True, time.monotonic() + settings.drain_timeout
        await asyncio.sleep(_TICK_SECONDS)  # for health watchers to hear NOT_SERVING
        is_draining.set()
        await server.stop(grace=settings.drain_timeout)
        while any(each.is_busy for each in http_servers) and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)

    async def watch() -> None:
        """Ends once the router has drained."""
        was_ready, drain = False, None
        while not (drain and drain.done()):
            heartbeat.tick()
            dispatcher.tick()
            if was_ready != is_ready():
                await health.set_readiness(was_ready := not was_ready)
                if was_ready:
                    heartbeat.report_ready(**addresses)
            if heartbeat.is_draining and drain is None:
                drain = asyncio.create_task(finish_calls())
            await asyncio.sleep(_TICK_SECONDS)

    jobs = [watch(), replicas.follow(dispatcher.on_updates, dispatcher.on_change)]
    jobs += [each.serve([each.listener]) for each in http_servers]
    try:
        tasks = [asyncio.create_task(job) for job in jobs]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await server.stop(grace=None)


def _open_ports(
    settings: Settings, server: grpc.aio.Server
) -> tuple[dict[str, str], dict[str, socket.socket]]:
    """By name: the addresses that the router got, and the sockets for HTTP."""
    host = settings.host
    if is_unix(host):
        return {"gRPC": listen(server, host, _tls(settings))}, {}
    addresses = {"gRPC": listen(server, join_address(host, settings.grpc_port), _tls(settings))}
    listeners = {}
    for name, port in ("HTTP", settings.http_port), ("probes", settings.probe_port):
        if port is not None:
            listeners[name] = open_listener(join_address(host, port))
            addresses[name] = join_address(host, listeners[name].getsockname()[1])
    return addresses, listeners


def _tls(settings: Settings) -> grpc.ServerCredentials | None:
    certificate, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise NanoserveError(Reason.INVALID_SETTING, "TLS needs both tls_cert and tls_key")
    try:  # gRPC would only say that it cannot listen
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        pair = Path(key).read_bytes(), Path(certificate).read_bytes()
        authorities = Path(client_ca).read_bytes() if client_ca else None
        context.load_cert_chain(certificate, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError as error:
        message = f"cannot use tls_cert, tls_key or tls_client_ca: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    return grpc.ssl_server_credentials([pair], authorities, require_client_auth=bool(client_ca))
