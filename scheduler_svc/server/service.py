"""The scheduler as a process. gRPC's threads serve routers, and the main thread runs epochs."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from nanoserve.common.cluster.grpc_options import link_options, server_options
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.link_security import listening_key, tls_identity
from nanoserve.common.cluster.listeners import listen
from nanoserve.common.cluster.protocol import ACCESS_HEADER, Access
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError
from nanoserve.common.telemetry.spans import Recorder, open_recorder
from nanoserve.protos import scheduler_pb2_grpc
from nanoserve.protos.scheduler_pb2 import (
    GetTextAssetsRequest,
    GetTextAssetsResponse,
    LinkRequest,
    LinkResponse,
    RecordedSpan,
    RecordRequest,
    RecordResponse,
)
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.server.epoch import Epoch
from nanoserve.scheduler_svc.server.outbox import Outbox
from nanoserve.scheduler_svc.server.worker_group import WorkerGroup, WorkersLostError
from nanoserve.scheduler_svc.tracing import trace_sequence

_MAX_ROUTERS = 256
_JOIN_POLL_SECONDS = 0.05
_NEEDS_KEYS = "its other routers ask for keys; set api_keys here too, or else allow_anonymous"

log = logging.getLogger(__name__)


class SchedulerServicer(scheduler_pb2_grpc.SchedulerServiceServicer):
    """The gRPC service that routers call. Each call runs on a thread of its own."""

    def __init__(self, recorder: Recorder) -> None:
        self.epoch: Epoch | None = None  # None while there is no group of workers
        self._recorder = recorder
        self._has_seen_authenticating_router = False

    def Link(
        self, request_iterator: Iterator[LinkRequest], context: grpc.ServicerContext
    ) -> Iterator[LinkResponse]:
        access = dict(context.invocation_metadata()).get(ACCESS_HEADER, Access.UNSET)
        if access == Access.AUTHENTICATED:
            self._has_seen_authenticating_router = True

        # The call waits here until there is an epoch to join.
        outbox = Outbox()
        while True:
            if not self._allows(access):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, _NEEDS_KEYS)
            epoch = self.epoch
            if epoch is not None and epoch.join(outbox):
                break
            if not context.is_active():
                return
            time.sleep(_JOIN_POLL_SECONDS)

        reader = partial(self._read_requests, request_iterator, access, epoch, outbox)
        threading.Thread(target=reader, daemon=True).start()
        yield from outbox.messages()

    def GetTextAssets(
        self, request: GetTextAssetsRequest, context: grpc.ServicerContext
    ) -> GetTextAssetsResponse:
        epoch = self.epoch
        if epoch is None or request.digest not in epoch.text_assets:
            context.abort(grpc.StatusCode.NOT_FOUND, "its workers have changed")
        return GetTextAssetsResponse(text_assets=epoch.text_assets[request.digest])

    def Record(self, request: RecordRequest, context: grpc.ServicerContext) -> RecordResponse:
        """Records a profile for some seconds, or returns the one that is kept since the start."""
        if request.seconds:
            call_ended = threading.Event()
            with self._recorder.recording() as spans:
                is_call_active = context.add_callback(call_ended.set)
                if is_call_active:
                    call_ended.wait(request.seconds)
        else:
            try:
                spans = self._recorder.kept
            except NanoserveError as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.message)
        # The copy is taken first, because the step loop may still be adding spans.
        latest = list(spans.copy())[-request.max_spans :]
        return RecordResponse(spans=[RecordedSpan(**span._asdict()) for span in latest])

    def _allows(self, access: str | bytes) -> bool:
        """Whether a router with this Access may submit requests.

        Once any router has authenticated its callers, one whose keys were forgotten is refused.
        It would otherwise be a way around the others.
        """
        return access != Access.UNSET or not self._has_seen_authenticating_router

    def _read_requests(
        self, requests: Iterator[LinkRequest], access: str | bytes, epoch: Epoch, outbox: Outbox
    ) -> None:
        """Passes a router's requests to the epoch, until its call ends or is not allowed."""
        with suppress(grpc.RpcError):
            for request in requests:
                if not self._allows(access):
                    break
                epoch.post(outbox, request)
        epoch.leave(outbox)


def run_scheduler(settings: Settings, heartbeat: Heartbeat) -> None:
    """The scheduler's main function. It returns after a shutdown has drained the requests."""
    with open_recorder(settings, "scheduler") as recorder:
        _serve(settings, heartbeat, recorder)


def _serve(settings: Settings, heartbeat: Heartbeat, recorder: Recorder) -> None:
    """Runs one epoch after another. Each loss of a worker starts a new one."""
    replica = f"{socket.gethostname()}-{secrets.token_hex(2)}"
    service = SchedulerServicer(recorder)
    health_service = health.HealthServicer()
    policy = GuardedPolicy(settings.scheduling_policy)

    def while_waiting() -> None:
        heartbeat.tick()
        if heartbeat.is_draining and service.epoch is None:
            raise WorkersLostError("the scheduler is shutting down")

    def report_not_ready() -> None:
        health_service.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        heartbeat.report_not_ready()

    def run_epoch(workers: WorkerGroup, address: str) -> None:
        workers.form()
        engine = Engine(workers, settings.max_waiting, recorder, settings.max_token_gap_ms, policy)
        if recorder.collector:
            engine.scheduler.on_finish = partial(trace_sequence, recorder, replica)
        service.epoch = Epoch(workers, engine, replica)
        health_service.set("", health_pb2.HealthCheckResponse.SERVING)
        heartbeat.report_ready(gRPC=address)

        def on_drain() -> None:
            report_not_ready()
            cause = "the scheduler" if heartbeat.is_draining else "a worker"
            fields = {"replica": replica, "sequences": len(engine.scheduler.sequences)}
            log.info("the replica drains, as %s is shutting down", cause, extra={"fields": fields})

        service.epoch.run(heartbeat, on_drain)
        log.info("the replica has drained", extra={"fields": {"replica": replica}})

    with closing(WorkerGroup(settings, while_waiting)) as workers:
        health_service.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        report_not_ready()
        server, address = _start_server(settings, service, health_service)
        heartbeat.started()
        while not heartbeat.is_draining:
            try:
                run_epoch(workers, address)
            except WorkersLostError as error:
                if not heartbeat.is_draining:
                    log.warning("%s", error)
            service.epoch = None
            report_not_ready()
            workers.disband()
        server.stop(grace=1).wait()  # the last tokens may still be on their way


def _start_server(
    settings: Settings, service: SchedulerServicer, health_service: health.HealthServicer
) -> tuple[grpc.Server, str]:
    """Returns the running server, and the address on which it listens."""
    tls = None
    cluster_key = listening_key(settings, settings.scheduler_address)
    if cluster_key:
        authority, key, certificate = tls_identity(cluster_key)
        tls = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
    server = grpc.server(
        ThreadPoolExecutor(_MAX_ROUTERS),
        options=server_options() + link_options(settings.heartbeat_timeout),
        maximum_concurrent_rpcs=_MAX_ROUTERS,
    )
    scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    address = listen(server, settings.scheduler_address, tls, "scheduler_address")
    server.start()
    return server, address
