"""The router's one call to a scheduler, which all its requests there share."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

import grpc

from nanoserve.common.cluster.link_security import TLS_NAME, link_key, tls_identity
from nanoserve.common.cluster.network import NO_PROXY, RECONNECT_OPTIONS, link_options
from nanoserve.common.cluster.protocol import ACCESS_HEADER, version_mismatch
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.telemetry.logs import SlowWarning
from nanoserve.protos.admin_pb2 import Load
from nanoserve.protos.scheduler_pb2 import (
    GetTextAssetsRequest,
    LinkRequest,
    LinkResponse,
    RecordRequest,
    RecordResponse,
    Submission,
    Update,
)
from nanoserve.protos.scheduler_pb2_grpc import SchedulerServiceStub
from nanoserve.protos.worker_pb2 import Capabilities, TextAssets
from nanoserve.router.access import access_of
from nanoserve.router.cluster.served_models import ServedModel, ServedModels

OnUpdates = Callable[[Sequence[Update]], None]

_RETRY_SECONDS = 0.05, 0.3  # with jitter, so that routers do not all come back at once
_RECORD_SLACK_SECONDS = 30
_HEARTBEATS_TO_RESTART = 2  # a scheduler that crashed is back within this many timeouts
# Steps that a busy router has not read must wait in the scheduler, which merges them: a merged
# step costs one write to each client. In gRPC's own buffers they would only grow old.
_SMALL_WINDOW = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096)

log = logging.getLogger(__name__)


class SchedulerLink:
    """One replica, as the router sees it. The link outlives the replica's restarts."""

    def __init__(self, address: str, settings: Settings, models: ServedModels) -> None:
        self.address = address
        self.capabilities: Capabilities | None = None  # None while the link is down
        self.model: ServedModel | None = None  # the one that the replica last held
        self.is_refused = False  # it holds a model that this router cannot serve
        self.load: Load | None = None
        self.is_listed = True  # scheduler_address still leads to it
        self.num_streams = 0  # ours; the dispatcher counts them
        self._num_of_others = 0  # other routers' sequences, as of the last load
        self._is_draining = False
        self._crashed_at = -math.inf
        self._settings = settings
        self._models = models
        self._headers = ((ACCESS_HEADER, str(access_of(settings))),)
        self._unreachable = SlowWarning(log, settings)
        self._channel = _open_channel(address, settings, _SMALL_WINDOW)
        self._stub = SchedulerServiceStub(self._channel)
        self._outbox = LinkRequest()
        self._has_mail = asyncio.Event()

    @property
    def state(self) -> Literal["ready", "draining", "down"]:
        if self.capabilities is None:
            return "down"
        return "draining" if self._is_draining or not self.is_listed else "ready"

    @property
    def is_up(self) -> bool:
        return self.capabilities is not None

    @property
    def may_return(self) -> bool:
        """It went down without draining, and there is still reason to expect it back."""
        patience = _HEARTBEATS_TO_RESTART * self._settings.heartbeat_timeout
        if self._channel.get_state() is grpc.ChannelConnectivity.READY:  # its workers are loading
            patience = self._settings.recovery_timeout
        is_due = time.monotonic() < self._crashed_at + patience
        return self.is_listed and not self.is_up and is_due

    @property
    def num_sequences(self) -> int:
        return self.num_streams + self._num_of_others

    def submit(self, submission: Submission) -> None:
        self._outbox.submissions.append(submission)
        self._has_mail.set()

    def cancel(self, submission_id: int) -> None:
        self._outbox.cancellations.append(submission_id)
        self._has_mail.set()

    async def record(self, request: RecordRequest) -> RecordResponse:
        try:
            timeout = request.seconds + _RECORD_SLACK_SECONDS
            response: RecordResponse = await self._stub.Record(request, timeout=timeout)
            return response
        except grpc.aio.AioRpcError as error:
            is_off = error.code() is grpc.StatusCode.FAILED_PRECONDITION
            message = f"the scheduler at {self.address} gave no profile: {_cause(error)}"
            raise NanoserveError(
                Reason.INVALID_FIELD if is_off else Reason.UNAVAILABLE, message
            ) from error

    async def run(self, on_updates: OnUpdates, on_change: Callable[[], None]) -> None:
        """Keeps the link up. Raises if this router and the scheduler cannot work together."""
        while True:
            try:
                await self._converse(on_updates, on_change)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                    message = f"refused by the scheduler at {self.address}: {_cause(error)}"
                    raise NanoserveError(Reason.MISMATCH, message) from error
                self.is_refused = False
                advice = "start it, or check scheduler_address and cluster_key"
                where = f"the scheduler at {self.address}"
                self._unreachable.note(f"cannot reach {where}: {_cause(error)}; {advice}")
            if self.capabilities is not None:
                self._crashed_at = -math.inf if self._is_draining else time.monotonic()
                self.capabilities = self.load = None
                self._is_draining, self._outbox = False, LinkRequest()
                on_change()
            await asyncio.sleep(random.uniform(*_RETRY_SECONDS))

    async def close(self) -> None:
        await self._channel.close()

    async def _converse(self, on_updates: OnUpdates, on_change: Callable[[], None]) -> None:
        call = self._stub.Link(metadata=self._headers)
        writer = asyncio.create_task(self._write(call))
        try:
            async for response in call:
                if response.updates:
                    on_updates(response.updates)
                if response.HasField("capabilities"):
                    await self._accept(response.capabilities)
                if response.HasField("load"):
                    self.load = load = response.load
                    self._num_of_others = max(load.running + load.waiting - self.num_streams, 0)
                self._is_draining |= response.is_draining
                if response.is_draining or response.HasField("capabilities"):
                    on_change()
        finally:
            call.cancel()
            writer.cancel()

    async def _accept(self, engine: Capabilities) -> None:
        refusal = f"refused the scheduler at {self.address}"
        if difference := version_mismatch(engine):
            raise NanoserveError(Reason.MISMATCH, f"{refusal}: its {difference}")
        try:
            model = await self._models.identify(engine, self._fetch_text_assets)
        except NanoserveError as error:
            self.model, self.is_refused = None, True
            raise NanoserveError(error.reason, f"{refusal}: {error}") from error
        self.capabilities, self.model, self.is_refused = engine, model, False
        self._unreachable.reset()

    async def _fetch_text_assets(self, digest: str) -> TextAssets:
        # A tokenizer takes megabytes, which would be slow through the link's small window.
        async with _open_channel(self.address, self._settings) as channel:
            response = await SchedulerServiceStub(channel).GetTextAssets(
                GetTextAssetsRequest(digest=digest), timeout=self._settings.load_timeout
            )
        return TextAssets.FromString(response.text_assets)

    async def _write(self, call: "grpc.aio.StreamStreamCall[LinkRequest, LinkResponse]") -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader sees it too
            while await self._has_mail.wait():
                self._has_mail.clear()
                mail, self._outbox = self._outbox, LinkRequest()
                await call.write(mail)


def _cause(error: grpc.aio.AioRpcError) -> str:
    return first_line(Exception(error.details()))


def _open_channel(
    address: str, settings: Settings, extra_options: Sequence[tuple[str, int]] = ()
) -> grpc.aio.Channel:
    options = [NO_PROXY, *RECONNECT_OPTIONS, *extra_options]
    options += link_options(settings.heartbeat_timeout)
    if (key := link_key(settings, address)) is None:
        return grpc.aio.insecure_channel(address, options)
    tls = grpc.ssl_channel_credentials(*tls_identity(key))
    return grpc.aio.secure_channel(
        address, tls, [*options, ("grpc.ssl_target_name_override", TLS_NAME)]
    )
