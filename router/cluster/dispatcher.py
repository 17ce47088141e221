"""Keeps every running choice on a scheduler, and passes it that scheduler's updates.

A stream is either assigned to a replica, or unassigned and waiting for one. When a replica is
lost, its streams are submitted again with the tokens that they already have, so that their
clients see only a pause. The streams of a tenant that is far past its token rate are paused in the
same way: they leave their replicas, and are submitted again later.
"""

import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Literal

from nanoserve.common.cluster.awake_time import awake_time
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.router.cluster.billing import Billing
from nanoserve.router.cluster.placement import choose
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.router.cluster.stream_metrics import StreamMetrics
from nanoserve.router.cluster.streams import ChoiceStream, ModelCall
from nanoserve.router.cluster.versions import ModelVersions, ServedModel
from nanoserve.router.keys.tenant import Tenant
from nanoserve.router.metrics import ModelMetrics

# A stream that is in this many worker crashes without a new token is a suspect, and runs alone.
_CRASHES_TO_SUSPECT = 2
# A suspect fails once the workers have crashed this many times while they ran only it.
_CRASHES_ALONE_TO_FAIL = 2
_CRASH_ENDINGS = Ending.ENDING_CRASHED, Ending.ENDING_CRASHED_ALONE
# These come without a token, but only after the whole input has been computed.
_COMPUTED_ENDINGS = Ending.ENDING_POOLED, Ending.ENDING_NOT_FINITE, Ending.ENDING_GRAMMAR_FAILED

log = logging.getLogger(__name__)


class Dispatcher:
    """Assigns streams to replicas, and moves them when a replica fails or drains."""

    def __init__(
        self,
        links: Collection[SchedulerLink],
        models: ModelVersions,
        recovery_timeout: float,
        metrics: ModelMetrics,
        recorder: Recorder,
    ) -> None:
        """`links` is a live view, which changes as schedulers come and go."""
        self.links = links
        self.models = models
        self._recovery_timeout = recovery_timeout
        self._metrics = StreamMetrics(metrics)
        self._billing = Billing(metrics)
        self._recorder = recorder
        self._assigned: dict[int, ChoiceStream] = {}  # by the id of the current attempt
        self._unassigned: dict[ChoiceStream, float] = {}  # with each wait's start, in awake_time
        self._paused: dict[ChoiceStream, float] = {}  # with each pause's start, in monotonic time
        self._attempt_ids = count()
        self._last_ready_at = -math.inf

    @property
    def is_ready(self) -> bool:
        """Whether some replica of the current model takes requests."""
        current = self.models.current
        return any(link.state == "ready" and link.model is current for link in self.links)

    @property
    def num_streams(self) -> int:
        return len(self._assigned) + len(self._unassigned) + len(self._paused)

    def model_for_new_call(self, fingerprint: str = "") -> ServedModel:
        """Returns the model with that fingerprint, or else the current one.

        For `recovery_timeout` after the last replica was lost, calls are still accepted, and wait.
        """
        may_recover = awake_time() < self._last_ready_at + self._recovery_timeout
        if self.models.current is None or not (self.is_ready or may_recover):
            raise self.models.not_ready_error()
        if fingerprint:
            return self.models.find(fingerprint)
        return self.models.current

    @contextmanager
    def running(self, call: ModelCall) -> Iterator[None]:
        """Runs the call's choices while the block lasts, and cancels those left at its end.

        `call.has_output` is set whenever one of them has something new.
        """
        call.accepted_at = time.monotonic()
        streams = call.make_streams()
        call.streams = streams
        self._billing.on_start(call)
        try:
            previous = None
            for stream in streams:
                self._assign(stream, previous)
                previous = stream
            yield
        finally:
            self._billing.on_end(call)
            call.streams = []  # breaks the reference cycle, so that the call is freed at once
            for request in call.requests:
                request.adapter_copy = None  # an error's traceback can keep the request for long
            for stream in streams:
                self._remove(stream, send_cancel=True)
                self._metrics.on_end(stream)

    def on_updates(self, updates: Sequence[Update]) -> None:
        """Handles one message from a scheduler."""
        now = time.monotonic()
        with self._recorder.span("router", "detokenize"):
            for update in updates:
                self._on_update(update, now)
        for tenant in self._billing.flush():
            self._pause_streams_of(tenant, now)

    def on_link_change(self, link: SchedulerLink) -> None:
        """Reassigns streams after a link has come up, gone down or begun to drain."""
        if not link.is_up and link.num_streams:
            log.warning(
                "lost the scheduler at %s; moving its %d streams", link.address, link.num_streams
            )
        self._review_models()
        for stream in list(self._assigned.values()):
            assert stream.link
            state = stream.link.state
            if state == "down":
                self._unassign(stream, "lost")
            # A stream stays on a draining replica until another one can take it.
            elif state == "draining" and self._candidates_for(stream):
                self._unassign(stream, "drained")
        self._assign_waiting_streams()

    def tick(self) -> None:
        """Retries and times out the unassigned streams. It must run several times a second."""
        self._review_models()
        self._continue_paused_streams()
        self._assign_waiting_streams()
        now = awake_time()
        for stream, waiting_since in list(self._unassigned.items()):
            if now > waiting_since + self._recovery_timeout:
                message = f"no scheduler could take the stream within {self._recovery_timeout:g} s"
                self._fail(stream, NanoserveError(Reason.UNAVAILABLE, message))

    def _on_update(self, update: Update, now: float) -> None:
        stream = self._assigned.get(update.id)
        if stream is None:
            return  # the attempt was cancelled, and the scheduler has not seen that yet
        ending = update.ending
        has_token = update.HasField("token_id")
        if has_token and update.position != stream.choice.num_tokens:
            # Only the very next token may reach the client, so a new attempt starts from there.
            self._remove(stream, send_cancel=True)
            self._assign(stream)
        elif has_token:
            self._advance(stream, update, now, has_token)
        elif not ending:
            self._metrics.on_progress(stream, update)
            self._billing.on_computed(stream, update.position, update.num_cached_tokens)
        elif ending in _CRASH_ENDINGS:
            self._on_crash(stream, ran_alone=ending == Ending.ENDING_CRASHED_ALONE)
        elif ending == Ending.ENDING_QUEUE_FULL and stream.call.has_started:
            # A call that has started must not be refused. The scheduler never sheds a retry.
            self._remove(stream, send_cancel=False)
            self._assign(stream)
        else:
            self._advance(stream, update, now, has_token)

    def _advance(self, stream: ChoiceStream, update: Update, now: float, has_token: bool) -> None:
        """Passes a token or an ending on to the stream's choice."""
        choice = stream.choice
        call = stream.call
        call.has_started = True
        if stream.first_capabilities is None:
            assert stream.link
            stream.first_capabilities = stream.link.capabilities
        stream.num_crashes = 0
        stream.num_crashes_alone = 0
        if stream.last_token_at is None and (has_token or update.ending in _COMPUTED_ENDINGS):
            _, resumed = stream.inputs
            self._billing.on_computed(stream, resumed.end, update.num_cached_tokens)
        if has_token or update.ending == Ending.ENDING_POOLED:
            self._metrics.on_token(stream, update, now)
        num_tokens = choice.num_tokens
        choice.advance(update)
        self._billing.num_generated[call.record.tenant] += choice.num_tokens - num_tokens
        call.has_output.set()
        if choice.finish_reason:
            # Without an ending, it finished here, as on a stop string, and the sequence still runs.
            self._remove(stream, send_cancel=not update.ending)

    def _on_crash(self, stream: ChoiceStream, ran_alone: bool) -> None:
        """Counts a worker crash. The scheduler closes the link next, which moves the stream."""
        stream.num_crashes += 1
        if ran_alone and stream.is_suspect:
            stream.num_crashes_alone += 1
        if stream.num_crashes_alone == _CRASHES_ALONE_TO_FAIL:
            message = "the workers crashed again and again while they ran this request alone"
            self._fail(stream, NanoserveError(Reason.CRASHES_WORKERS, message))

    def _pause_streams_of(self, tenant: Tenant, now: float) -> None:
        """Frees their slots and blocks. The prefix cache usually spares computing them again."""
        for stream in [each for each in self._assigned.values() if each.tenant is tenant]:
            self._remove(stream, send_cancel=True)
            self._paused[stream] = now

    def _continue_paused_streams(self) -> None:
        now = time.monotonic()
        tenants = {stream.tenant for stream in self._paused}
        may_continue = {tenant for tenant in tenants if tenant.may_continue}
        for stream in [each for each in self._paused if each.tenant in may_continue]:
            self._end_pause(stream, now)
            self._unassigned[stream] = awake_time()

    def _end_pause(self, stream: ChoiceStream, now: float) -> None:
        seconds = now - self._paused.pop(stream)
        stream.paused_seconds += seconds
        if stream.last_token_at is not None:
            stream.last_token_at += seconds  # The pause says nothing of the model's latency.
        record = stream.call.record
        record.paused_seconds = max(record.paused_seconds, stream.paused_seconds)

    def _review_models(self) -> None:
        self.models.review()
        if self.is_ready:
            self._last_ready_at = awake_time()

    def _assign_waiting_streams(self) -> None:
        """Assigns the streams that wait for a replica, and fails those whose model is gone."""
        previous = None
        for stream in list(self._unassigned):
            call = stream.call
            self._move_to_current_model(call)
            if not self.models.is_gone(call.model):
                self._assign(stream, previous)
                previous = stream
            elif call.has_started or call.is_pinned:
                self._fail(stream, self.models.changed_error(call.model.fingerprint))
            else:
                message = "the model changed while the request waited; send it again"
                self._fail(stream, NanoserveError(Reason.UNAVAILABLE, message))

    def _move_to_current_model(self, call: ModelCall) -> None:
        """Moves a call that has not started to a new model, if both share one text pipeline."""
        old = call.model
        new = self.models.current
        if new is None or new is old or new.pipeline is not old.pipeline:
            return
        if call.has_started or call.is_pinned or any(stream.link for stream in call.streams):
            return
        call.model = new
        for request in call.requests:
            # The rest of the request's fingerprint names its adapter, which stays the same.
            request.fingerprint = request.fingerprint.replace(old.fingerprint, new.fingerprint)

    def _candidates_for(self, stream: ChoiceStream) -> list[SchedulerLink]:
        return [link for link in self.links if stream.can_run_on(link)]

    def _assign(self, stream: ChoiceStream, previous: ChoiceStream | None = None) -> None:
        """Starts a new attempt on a replica. If none can take the stream, it waits for one."""
        candidates = self._candidates_for(stream)
        if not candidates:
            self._unassigned.setdefault(stream, awake_time())
            return
        self._unassigned.pop(stream, None)
        # A request's choices start on one replica, so that its prompt is computed once.
        sibling = previous if previous and previous.request is stream.request else None
        if sibling and sibling.link and sibling.link in candidates:
            self._submit(stream, sibling.link, same_prompt_as=sibling.attempt_id)
        else:
            self._submit(stream, choose(stream.affinity, candidates))

    def _submit(
        self, stream: ChoiceStream, link: SchedulerLink, same_prompt_as: int | None = None
    ) -> None:
        assert link.capabilities
        call = stream.call
        record = call.record
        now = time.monotonic()
        stream.attempt_id = next(self._attempt_ids)
        stream.max_length = min(stream.max_length, link.capabilities.max_seq_len)
        stream.is_suspect = stream.num_crashes >= _CRASHES_TO_SUSPECT
        submission = stream.request.build_submission(
            stream.choice,
            attempt_id=stream.attempt_id,
            max_length=stream.max_length,
            is_later_in_call=stream is not call.streams[0],
            same_prompt_as=same_prompt_as,
            is_retry=stream.was_submitted,
            is_suspect=stream.is_suspect,
            age_seconds=now - call.accepted_at,
            timeout_seconds=record.deadline - now if record.deadline < math.inf else None,
            trace_context=record.trace_context,
            share=stream.tenant.share,
            wants_progress=True,
        )
        link.submit(submission, stream.request.logits_processing)
        link.num_streams += 1
        stream.link = link
        stream.was_submitted = True
        self._assigned[stream.attempt_id] = stream
        record.replica = link.load.replica if link.load else None

    def _unassign(self, stream: ChoiceStream, cause: Literal["lost", "drained"]) -> None:
        """Takes a stream off its replica, to wait for another."""
        self._metrics.on_move(stream, cause)
        self._remove(stream, send_cancel=cause == "drained")
        self._unassigned[stream] = awake_time()

    def _fail(self, stream: ChoiceStream, error: NanoserveError) -> None:
        self._remove(stream, send_cancel=False)
        stream.choice.fail(error)
        stream.call.has_output.set()

    def _remove(self, stream: ChoiceStream, send_cancel: bool) -> None:
        """Forgets a stream, assigned or not. It is safe to call twice."""
        self._unassigned.pop(stream, None)
        if stream in self._paused:
            self._end_pause(stream, time.monotonic())
        link = stream.link
        if link is None:
            return
        stream.link = None
        link.num_streams -= 1
        del self._assigned[stream.attempt_id]
        if send_cancel:
            link.cancel(stream.attempt_id)
