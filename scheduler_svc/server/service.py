"""The scheduler as a process: routers' links on gRPC's threads, and epochs on the main one."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.link_security import listening_key, tls_identity
from nanoserve.common.cluster.network import SERVER_OPTIONS, link_options, listen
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
from nanoserve.scheduler_svc.server.sequence_trace import trace_sequence
from nanoserve.scheduler_svc.server.worker_group import WorkerGroup, WorkersLostError

_MAX_ROUTERS = 256
_JOIN_POLL_SECONDS = 0.05
_NEEDS_KEYS = "its other routers ask for keys; set api_keys here too, or else allow_anonymous"

log = logging.getLogger(__name__)


class SchedulerService(scheduler_pb2_grpc.SchedulerServiceServicer):
    """What routers call. Each call runs on a thread of its own."""

    def __init__(self, recorder: Recorder) -> None:
        self.epoch: Epoch | None = None
        self._recorder = recorder
        # Once a router has asked its callers for keys, one that forgot to must not get past it.
        self._has_keyed_router = False

    def Link(
        self, request_iterator: Iterator[LinkRequest], context: grpc.ServicerContext
    ) -> Iterator[LinkResponse]:
        access = dict(context.invocation_metadata()).get(ACCESS_HEADER, Access.UNSET)
        if access == Access.AUTHENTICATED:
            self._has_keyed_router = True

        def is_admitted() -> bool:
            return access != Access.UNSET or not self._has_keyed_router

        outbox = Outbox()
        while not (is_admitted() and (epoch := self.epoch) and epoch.join(outbox)):
            if not is_admitted():
                context.abort(grpc.StatusCode.PERMISSION_DENIED, _NEEDS_KEYS)
            if not context.is_active():
                return
            time.sleep(_JOIN_POLL_SECONDS)
        requests = takewhile(lambda _: is_admitted(), request_iterator)
        threading.Thread(target=_read, args=(epoch, requests, outbox), daemon=True).start()
        yield from outbox.messages()

    def GetTextAssets(
        self, request: GetTextAssetsRequest, context: grpc.ServicerContext
    ) -> GetTextAssetsResponse:
        epoch = self.epoch
        if epoch is None or request.digest not in epoch.text_assets:
            context.abort(grpc.StatusCode.NOT_FOUND, "its workers have changed")
        return GetTextAssetsResponse(text_assets=epoch.text_assets[request.digest])

    def Record(self, request: RecordRequest, context: grpc.ServicerContext) -> RecordResponse:
        if request.seconds:
            has_left = threading.Event()
            with self._recorder.recording() as spans:
                if context.add_callback(has_left.set):
                    has_left.wait(request.seconds)
        else:
            try:
                spans = self._recorder.kept
            except NanoserveError as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.message)
        latest = list(spans.copy())[-request.max_spans :]
        return RecordResponse(spans=[RecordedSpan(**span._asdict()) for span in latest])


def _read(epoch: Epoch, requests: Iterator[LinkRequest], outbox: Outbox) -> None:
    with suppress(grpc.RpcError):
        for request in requests:
            epoch.post(outbox, request)
    epoch.leave(outbox)


def run_scheduler(settings: Settings, heartbeat: Heartbeat) -> None:
    with open_recorder(settings, "scheduler") as recorder:
        _serve(settings, heartbeat, recorder)


def _serve(settings: Settings, heartbeat: Heartbeat, recorder: Recorder) -> None:
    replica = f"{socket.gethostname()}-{secrets.token_hex(2)}"
    service, status = SchedulerService(recorder), health.HealthServicer()
    policy = GuardedPolicy(settings.scheduling_policy)
    states = health_pb2.HealthCheckResponse

    def while_waiting() -> None:
        heartbeat.tick()
        if heartbeat.is_draining and service.epoch is None:
            raise WorkersLostError("the scheduler is shutting down")

    def set_unready() -> None:
        status.set("", states.NOT_SERVING)
        heartbeat.report_not_ready()

    def run_epoch() -> None:
        workers.form()
        engine = Engine(workers, settings.max_waiting, recorder, settings.max_token_gap_ms, policy)
        if recorder.collector:
            engine.scheduler.on_finish = partial(trace_sequence, recorder, replica)
        service.epoch = Epoch(workers, engine, replica)
        status.set("", states.SERVING)
        heartbeat.report_ready(gRPC=address)
        service.epoch.run(heartbeat, on_drain=set_unready)

    with closing(WorkerGroup(settings, while_waiting)) as workers:
        status.set("liveness", states.SERVING)
        set_unready()
        server, address = _start_server(settings, service, status)
        heartbeat.started()
        while not heartbeat.is_draining:
            try:
                run_epoch()
            except WorkersLostError as error:
                if not heartbeat.is_draining:
                    log.warning("%s", error)
            service.epoch = None
            set_unready()
            workers.disband()
        server.stop(grace=1).wait()  # the last tokens may still be on their way


def _start_server(
    settings: Settings, service: SchedulerService, status: health.HealthServicer
) -> tuple[grpc.Server, str]:
    tls = None
    if cluster_key := listening_key(settings, settings.scheduler_address):
        authority, key, certificate = tls_identity(cluster_key)
        tls = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
    server = grpc.server(
        ThreadPoolExecutor(_MAX_ROUTERS),
        options=SERVER_OPTIONS + link_options(settings.heartbeat_timeout),
        maximum_concurrent_rpcs=_MAX_ROUTERS,
    )
    scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    address = listen(server, settings.scheduler_address, tls)
    server.start()
    return server, address
