"""The router's process: it opens the ports, connects the parts, and drains on shutdown."""

import asyncio
import logging
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.settings import Settings
from nanoserve.common.telemetry.spans import Recorder, open_recorder
from nanoserve.protos import admin_pb2_grpc
from nanoserve.router.api.admin_service import AdminService
from nanoserve.router.api.grpc_service import is_worth_logging
from nanoserve.router.api.grpc_standard_services import HealthService, add_reflection
from nanoserve.router.api.ports.router_ports import RouterPorts
from nanoserve.router.api.ports.tls_failures import logging_grpc_tls_failures
from nanoserve.router.auth import AccessControl, access_of
from nanoserve.router.call_record import CallReporter
from nanoserve.router.cluster.deployments import Deployments
from nanoserve.router.cluster.replica_gauges import ReplicaGauges
from nanoserve.router.core import Core
from nanoserve.router.fair_budget import buffer_budget
from nanoserve.router.file_watch import WatchedFiles
from nanoserve.router.keys.receipts import receipt_secret
from nanoserve.router.keys.tenant import matches
from nanoserve.router.metrics import Metrics
from nanoserve.router.sibling_metrics import SiblingMetrics

_TICK_SECONDS = 0.1

log = logging.getLogger(__name__)


def run_router(settings: Settings, heartbeat: Heartbeat, index: int | None = None) -> None:
    """`index` is given if this is one of several routers that share their ports."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)

    async def serve(recorder: Recorder) -> None:
        # gRPC's server must be made inside the event loop that runs it.
        await RouterServer(settings, heartbeat, recorder, index).run()

    tls_log = logging_grpc_tls_failures() if settings.tls_cert else nullcontext()
    with tls_log, open_recorder(settings, "router") as recorder:
        asyncio.run(serve(recorder))


class RouterServer:
    """One router: its gRPC and HTTP servers, its core, and its links to the schedulers."""

    def __init__(
        self, settings: Settings, heartbeat: Heartbeat, recorder: Recorder, index: int | None
    ) -> None:
        self._settings = settings
        self._heartbeat = heartbeat

        # Keys and ports come first, so that a mistake in them stops the start at once.
        access_of(settings)  # raises if other hosts could call without a key
        self._access_control = AccessControl(settings)
        self._ports = RouterPorts(settings, heartbeat, are_shared=index is not None)
        self._grpc_server = self._ports.grpc_server

        keys_file = self._access_control.keyring.file
        self._watched_files: list[WatchedFiles[Any]] = [keys_file] if keys_file else []
        if self._ports.certificates:
            self._watched_files.append(self._ports.certificates.files)

        metrics = Metrics()
        metrics.watch_files(self._watched_files)
        self._models = Deployments(settings, metrics, recorder)
        metrics.register(ReplicaGauges(self._models))
        self._reporter = CallReporter(metrics, recorder, settings.log_requests)
        self._siblings = None
        if index is not None and heartbeat.private_folder:
            self._siblings = SiblingMetrics(Path(heartbeat.private_folder), index, metrics.render)
        core = Core(
            self._models,
            self._access_control,
            self._reporter,
            recorder,
            buffers=buffer_budget(settings.max_buffer_mib),
            receipt_secret=receipt_secret(settings),
            siblings=self._siblings,
        )
        self._access_control.keyring.on_change = self._take_up_keys
        self._access_control.keyring.log_names()
        self._take_up_keys()

        self._ports.attach(core, self._is_ready)
        server = self._grpc_server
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
            *self._ports.jobs(),
        ]
        if self._siblings:
            jobs.append(self._siblings.serve())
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
            self._reporter.metrics.add_key(
                tenant.name, partial(open_calls.__getitem__, tenant.name)
            )
            # This is no error, as the file may serve other routers too, or an adapter may follow.
            for number, pattern in enumerate(tenant.models or (), 1):
                if not any(matches(name, pattern) for name in served):
                    message = "item %d of this key's models matches no model or adapter here"
                    log.warning(message, number, extra={"fields": {"key": tenant.name}})

    def _is_ready(self) -> bool:
        return self._models.is_ready and not self._heartbeat.is_draining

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
                    self._heartbeat.report_ready(**self._ports.addresses)
            if self._heartbeat.is_draining and drain is None:
                drain = asyncio.create_task(self._drain())
            await asyncio.sleep(_TICK_SECONDS)

    async def _drain(self) -> None:
        """Refuses new calls, and gives the open ones `drain_timeout` to finish."""
        self._access_control.start_drain()
        fields = {"open_calls": self._access_control.open_calls.num_open}
        log.info("the router takes no new calls", extra={"fields": fields})
        self._reporter.refusal_log.flush()
        deadline = time.monotonic() + self._settings.drain_timeout
        # Clients that watch the health service must get NOT_SERVING before their streams end.
        await asyncio.sleep(_TICK_SECONDS)
        self._end_idle_streams.set()
        await self._grpc_server.stop(grace=self._settings.drain_timeout)
        while self._ports.is_http_busy and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)
