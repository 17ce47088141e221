"""The router as a process."""

import asyncio
import logging
import resource
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.lifeline import Lifeline
from nanoserve.common.network import (
    front_options,
    join_address,
    listen,
    open_listener,
)
from nanoserve.common.recorder import Recorder
from nanoserve.common.settings import Settings
from nanoserve.common.tracing import tracing
from nanoserve.protos import admin_pb2_grpc, inference_pb2_grpc
from nanoserve.router.admin_front import AdminFront
from nanoserve.router.call_record import Observer
from nanoserve.router.core import Core
from nanoserve.router.dispatcher import Dispatcher
from nanoserve.router.gate import Gate
from nanoserve.router.grpc_front import GrpcFront, is_worth_logging
from nanoserve.router.http_front import http_app
from nanoserve.router.http_server import HttpServer
from nanoserve.router.metrics import Metrics
from nanoserve.router.pipeline import TextPipeline
from nanoserve.router.replicas import Replicas

if TYPE_CHECKING:
    from nanoserve.common.otlp import Tracer

_INFERENCE, _ADMIN = "nanoserve.v1.InferenceService", "nanoserve.v1.AdminService"
_TICK_SECONDS = 0.1
_States = health_pb2.HealthCheckResponse


def run_router(settings: Settings, lifeline: Lifeline) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # each HTTP stream takes one, and 1,024 is a usual limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)
    with tracing(settings, "router") as tracer:
        asyncio.run(_serve(settings, lifeline, tracer))


async def _serve(settings: Settings, lifeline: Lifeline, tracer: "Tracer | None") -> None:
    def is_ready() -> bool:
        return dispatcher.is_ready and not lifeline.is_draining

    # Ports first: one that is taken should not cost a download.
    server = grpc.aio.server(
        options=front_options(settings.max_streams, settings.max_connection_age)
    )
    grpc_address = listen(server, join_address(settings.host, settings.grpc_port), _tls(settings))
    ports = {"HTTP": settings.http_port, "probes": settings.probe_port}
    listeners = {
        name: open_listener(join_address(settings.host, port))
        for name, port in ports.items()
        if port is not None
    }
    addresses = {"gRPC": grpc_address} | {
        name: join_address(settings.host, each.getsockname()[1]) for name, each in listeners.items()
    }

    gate, pipeline = Gate(settings), TextPipeline(settings)
    replicas, recorder = Replicas(settings, pipeline.terms), Recorder(settings.profile)
    metrics = Metrics(links := replicas.links.values())
    dispatcher = Dispatcher(links, settings.recovery_timeout, metrics, recorder)
    core = Core(
        pipeline, dispatcher, gate, Observer(metrics, tracer, settings.log_requests), recorder
    )
    http_servers = [
        HttpServer(http_app(is_ready, core, True), listeners["HTTP"], settings, lifeline)
    ]
    if "probes" in listeners:
        http_servers.append(
            HttpServer(http_app(is_ready, core, False), listeners["probes"], None, lifeline)
        )
    status = await _add_services(server, core)
    await server.start()
    lifeline.started()

    async def finish_calls() -> None:
        gate.is_closed, deadline = True, time.monotonic() + settings.drain_timeout
        await server.stop(grace=settings.drain_timeout)
        while http_servers[0].is_busy and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)

    async def watch() -> None:
        """Ends once the router has drained."""
        was_ready, drain = False, None
        while not (drain and drain.done()):
            lifeline.tick()
            dispatcher.tick()
            if was_ready != is_ready():
                await _set_readiness(status, was_ready := not was_ready)
                if was_ready:
                    lifeline.report_ready(**addresses)
            if lifeline.is_draining and drain is None:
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


async def _add_services(server: grpc.aio.Server, core: Core) -> health.aio.HealthServicer:
    status = health.aio.HealthServicer()
    await status.set("liveness", _States.SERVING)
    await _set_readiness(status, False)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(GrpcFront(core), server)
    admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminFront(core), server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = _INFERENCE, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(names, server)
    return status


async def _set_readiness(status: health.aio.HealthServicer, is_ready: bool) -> None:
    for service in "", _INFERENCE:
        await status.set(service, _States.SERVING if is_ready else _States.NOT_SERVING)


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
