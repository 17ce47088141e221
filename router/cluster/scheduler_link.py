"""The router's one streaming gRPC call to a scheduler, which all its requests there share."""

import asyncio
import logging
import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

import grpc

from nanoserve.common.cluster.awake_time import awake_time
from nanoserve.common.cluster.grpc_options import NO_PROXY, RECONNECT_OPTIONS, link_options
from nanoserve.common.cluster.link_security import TLS_NAME, link_key, tls_identity
from nanoserve.common.cluster.protocol import ACCESS_HEADER, version_mismatch
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.telemetry.logs import DelayedWarning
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
from nanoserve.protos.worker_pb2 import Capabilities, LogitsProcessing, TextAssets
from nanoserve.router.auth import access_of
from nanoserve.router.cluster.versions import ModelVersions, ServedModel

OnUpdates = Callable[[Sequence[Update]], None]

# A reconnect waits a random time in this range, so that routers do not all come back at once.
_RECONNECT_SECONDS = 0.05, 0.3
_PROFILE_SLACK_SECONDS = 30
# A scheduler that crashed is expected back within this many heartbeat timeouts.
_HEARTBEATS_TO_RESTART = 2
# Updates that a busy router has not read must wait in the scheduler, which merges them, so that
# several steps cost one write to each client. In gRPC's own buffers they would only grow old.
# A step of one stream takes about 20 bytes, so even a window of kilobytes holds hundreds of steps.
_SMALL_WINDOW_OPTIONS = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 128)
_FETCH_SECONDS = 60  # for the text assets; after that, the link is tried again

log = logging.getLogger(__name__)


class SchedulerLink:
    """One replica, as the router sees it. The link outlives the replica's restarts."""

    def __init__(self, address: str, settings: Settings, models: ModelVersions) -> None:
        self.address = address
        self.capabilities: Capabilities | None = None  # None while the link is down
        self.model: ServedModel | None = None  # the one that the replica last held
        self.is_refused = False  # the replica holds a model that this router cannot serve
        self.load: Load | None = None
        self.is_listed = True  # scheduler_address still resolves to this address
        self.num_streams = 0  # this router's streams there, which the dispatcher counts
        self._num_other_sequences = 0  # other routers' sequences there, as of the last load
        self._is_draining = False
        self._crashed_at = -math.inf
        self._settings = settings
        self._models = models
        self._headers = ((ACCESS_HEADER, str(access_of(settings))),)
        self._unreachable_warning = DelayedWarning(log, settings)
        self._channel = _open_channel(address, settings, _SMALL_WINDOW_OPTIONS)
        self._stub = SchedulerServiceStub(self._channel)
        # Submissions and cancellations gather here, and are sent as one message.
        self._unsent = LinkRequest()
        self._unsent_processing_ids: set[bytes] = set()
        self._has_unsent = asyncio.Event()

    @property
    def state(self) -> Literal["ready", "draining", "down"]:
        if self.capabilities is None:
            return "down"
        if self._is_draining or not self.is_listed:
            return "draining"
        return "ready"

    @property
    def is_up(self) -> bool:
        return self.capabilities is not None

    @property
    def is_recovering(self) -> bool:
        """Whether the replica went down without draining, and is still expected back."""
        if self._channel.get_state() is grpc.ChannelConnectivity.READY:
            # The scheduler itself is up, so it is waiting for its workers to load.
            timeout = self._settings.recovery_timeout
        else:
            timeout = _HEARTBEATS_TO_RESTART * self._settings.heartbeat_timeout
        crashed_recently = awake_time() < self._crashed_at + timeout
        return self.is_listed and not self.is_up and crashed_recently

    @property
    def num_sequences(self) -> int:
        """An estimate of the replica's sequences, from all routers."""
        return self.num_streams + self._num_other_sequences

    def submit(self, submission: Submission, processing: LogitsProcessing | None) -> None:
        """A call's sequences are submitted together, so their logits processing is sent once."""
        self._unsent.submissions.append(submission)
        if processing and processing.id not in self._unsent_processing_ids:
            self._unsent_processing_ids.add(processing.id)
            self._unsent.logits_processing.append(processing)
        self._has_unsent.set()

    def cancel(self, submission_id: int) -> None:
        self._unsent.cancellations.append(submission_id)
        self._has_unsent.set()

    async def record_profile(self, request: RecordRequest) -> RecordResponse:
        """Asks the scheduler for its own and its workers' spans."""
        timeout = request.seconds + _PROFILE_SLACK_SECONDS
        try:
            response: RecordResponse = await self._stub.Record(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            is_profiling_off = error.code() is grpc.StatusCode.FAILED_PRECONDITION
            reason = Reason.INVALID_FIELD if is_profiling_off else Reason.UNAVAILABLE
            message = f"the scheduler at {self.address} gave no profile: {_cause(error)}"
            raise NanoserveError(reason, message) from error
        return response

    async def run(self, on_updates: OnUpdates, on_change: Callable[[], None]) -> None:
        """Keeps the link up. Raises if this router and the scheduler cannot work together."""
        while True:
            try:
                await self._run_one_call(on_updates, on_change)
            except grpc.aio.AioRpcError as error:
                scheduler = f"the scheduler at {self.address}"
                if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                    message = f"refused by {scheduler}: {_cause(error)}"
                    raise NanoserveError(Reason.MISMATCH, message) from error
                self.is_refused = False
                advice = "start it, or check scheduler_address and cluster_key"
                message = f"cannot reach {scheduler}: {_cause(error)}; {advice}"
                self._unreachable_warning.note(message)
            if self.is_up:
                self._mark_down()
                on_change()
            await asyncio.sleep(random.uniform(*_RECONNECT_SECONDS))

    async def close(self) -> None:
        await self._channel.close()

    async def _run_one_call(self, on_updates: OnUpdates, on_change: Callable[[], None]) -> None:
        """Opens a Link call, and reads the scheduler's messages until it ends."""
        call = self._stub.Link(metadata=self._headers)
        writer = asyncio.create_task(self._write_unsent(call))
        try:
            async for response in call:
                if response.updates:
                    on_updates(response.updates)
                has_capabilities = response.HasField("capabilities")
                if has_capabilities:
                    await self._mark_up(response.capabilities)
                if response.HasField("load"):
                    self.load = response.load
                    total = response.load.running + response.load.waiting
                    self._num_other_sequences = max(total - self.num_streams, 0)
                for query in response.adapter_queries:
                    piece = self._models.text_options.adapter_copies.read_piece(query)
                    self._unsent.adapter_pieces.append(piece)
                    self._has_unsent.set()
                if response.is_draining:
                    self._is_draining = True
                if response.is_draining or has_capabilities:
                    on_change()
        finally:
            call.cancel()
            writer.cancel()

    async def _write_unsent(
        self, call: "grpc.aio.StreamStreamCall[LinkRequest, LinkResponse]"
    ) -> None:
        # When the call fails, the reader sees that too, and handles it.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                await call.write(self._take_unsent())

    def _take_unsent(self) -> LinkRequest:
        message = self._unsent
        self._unsent = LinkRequest()
        self._unsent_processing_ids.clear()
        return message

    async def _mark_up(self, capabilities: Capabilities) -> None:
        """Accepts the replica. Raises if this router cannot use its version or its model."""
        refusal = f"refused the scheduler at {self.address}"
        difference = version_mismatch(capabilities)
        if difference:
            raise NanoserveError(Reason.MISMATCH, f"{refusal}: its {difference}")
        try:
            model = await self._models.identify(capabilities, self._fetch_text_assets)
        except NanoserveError as error:
            self.model = None
            self.is_refused = True
            raise error.reworded(f"{refusal}: {error}") from error
        self.capabilities = capabilities
        self.model = model
        self.is_refused = False
        self._unreachable_warning.reset()

    def _mark_down(self) -> None:
        self._crashed_at = -math.inf if self._is_draining else awake_time()
        self.capabilities = None
        self.load = None
        self._is_draining = False
        self._take_unsent()

    async def _fetch_text_assets(self, digest: str) -> TextAssets:
        # A tokenizer takes megabytes, which would be slow through the link's small window.
        async with _open_channel(self.address, self._settings) as channel:
            response = await SchedulerServiceStub(channel).GetTextAssets(
                GetTextAssetsRequest(digest=digest), timeout=_FETCH_SECONDS
            )
        return TextAssets.FromString(response.text_assets)


def _cause(error: grpc.aio.AioRpcError) -> str:
    return first_line(Exception(error.details()))


def _open_channel(
    address: str, settings: Settings, extra_options: Sequence[tuple[str, int]] = ()
) -> grpc.aio.Channel:
    options = [NO_PROXY, *RECONNECT_OPTIONS, *extra_options]
    options += link_options(settings.heartbeat_timeout)
    key = link_key(settings, address)
    if key is None:
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(*tls_identity(key))
    name_option = "grpc.ssl_target_name_override", TLS_NAME
    return grpc.aio.secure_channel(address, credentials, [*options, name_option])
