"""Keeps every stream on a scheduler. When one is lost, its streams go on where they were."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from nanoserve.common.cluster.protocol import numerics_key
from nanoserve.common.errors import TURNED_AWAY, NanoserveError, Reason
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.router.call_record import CallRecord
from nanoserve.router.cluster.placement import choose
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.router.cluster.served_models import ServedModel, ServedModels
from nanoserve.router.metrics import Metrics
from nanoserve.router.text.choice_state import Generation

_CRASHES_TO_SUSPECT = 2
_CRASHES_ALONE_TO_CONVICT = 2

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call:
    """The streams of one call, which all run on one model."""

    record: CallRecord
    model: ServedModel
    is_pinned: bool  # it may not follow a switch, even before it has begun
    streams: list["_Stream"] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    accepted_at: float = field(default_factory=time.monotonic)
    has_begun: bool = False


@dataclass(eq=False)
class _Stream:
    generation: Generation
    call: _Call
    link: SchedulerLink | None = None
    engine: Capabilities | None = None  # that drew its tokens; no other kind may go on with them
    last_token_at: float | None = None
    # Since its last token.
    crashes: int = 0
    crashes_as_suspect: int = 0


class Dispatcher:
    def __init__(
        self,
        links: Collection[SchedulerLink],
        models: ServedModels,
        recovery_timeout: float,
        metrics: Metrics,
        recorder: Recorder,
    ) -> None:
        """`links` is a live view."""
        self.links = links
        self.models = models
        self._metrics, self._recorder = metrics, recorder
        self._recovery_timeout = recovery_timeout
        self._placed: dict[int, _Stream] = {}  # by the id of the current attempt
        self._homeless: dict[_Stream, float] = {}  # and since when
        self._attempt_ids = count()
        self._num_new_tokens = 0  # counted once for each message, which is cheaper
        self._last_ready = -math.inf

    @property
    def is_ready(self) -> bool:
        return any(k.state == "ready" and k.model is self.models.current for k in self.links)

    @property
    def num_streams(self) -> int:
        return len(self._placed) + len(self._homeless)

    def model(self, fingerprint: str = "") -> ServedModel:
        """The model for a new call. During a recovery, calls are accepted and wait."""
        is_recovering = time.monotonic() < self._last_ready + self._recovery_timeout
        if self.models.current is None or not (self.is_ready or is_recovering):
            raise NanoserveError(Reason.UNAVAILABLE, "the scheduler or its workers are not ready")
        return self.models.find(fingerprint) if fingerprint else self.models.current

    @contextmanager
    def running(
        self,
        generations: Iterable[Generation],
        record: CallRecord,
        model: ServedModel,
        is_pinned: bool,
    ) -> Iterator[asyncio.Event]:
        """Advances one call's generations, and sets the event whenever one has news."""
        call = _Call(record, model, is_pinned)
        streams = call.streams = [_Stream(generation, call) for generation in generations]
        try:
            for earlier, stream in zip([None, *streams], streams, strict=False):
                stream.generation.submission.is_sibling = stream is not streams[0]
                stream.generation.submission.trace_context.update(record.trace_context)
                # A request's choices start together, and so compute its prompt once.
                is_twin = earlier and earlier.generation.affinity is stream.generation.affinity
                self._place(stream, earlier.link if earlier and is_twin else None)
            yield call.has_news
        finally:
            call.streams = []  # breaks the reference cycle, so that the call is freed at once
            for stream in streams:
                self._withdraw(stream, tell_scheduler=True)
                # The longest waits are those that nobody sat out.
                error = stream.generation.error
                if not (stream.last_token_at or (error and error.reason in TURNED_AWAY)):
                    self._metrics.queue.observe(time.monotonic() - call.accepted_at)

    def tick(self) -> None:
        """To be called several times a second."""
        self._review_models()
        self._place_homeless()
        now = time.monotonic()
        for stream in [
            s for s, since in self._homeless.items() if now > since + self._recovery_timeout
        ]:
            message = f"no scheduler could take the stream within {self._recovery_timeout:g} s"
            self._fail(stream, NanoserveError(Reason.UNAVAILABLE, message))

    def on_change(self, link: SchedulerLink) -> None:
        """A stream leaves a draining replica as soon as another can take it, and not before."""
        if link.capabilities is None and link.num_streams:
            log.warning(
                "lost the scheduler at %s; moving its %d streams", link.address, link.num_streams
            )
        self._review_models()
        for stream in list(self._placed.values()):
            assert stream.link
            if (state := stream.link.state) == "down":
                self._make_homeless(stream, "lost")
            elif state == "draining" and any(_can_take(each, stream) for each in self.links):
                self._make_homeless(stream, "drained")
        self._place_homeless()

    def on_updates(self, updates: Sequence[Update]) -> None:
        now = time.monotonic()
        with self._recorder.span("router", "detokenize"):
            for update in updates:
                self._on_update(update, now)
        self._metrics.output_tokens.inc(self._num_new_tokens)
        self._num_new_tokens = 0

    def _review_models(self) -> None:
        self.models.review()
        if self.is_ready:
            self._last_ready = time.monotonic()

    def _place_homeless(self) -> None:
        """Places the streams that wait for a replica, and fails those whose model is gone."""
        for stream in list(self._homeless):
            call = stream.call
            self._follow_switch(call)
            if not self.models.is_gone(call.model):
                self._place(stream)
            elif call.has_begun or call.is_pinned:
                self._fail(stream, self.models.changed(call.model.fingerprint))
            else:
                message = "the model changed while the request waited; send it again"
                self._fail(stream, NanoserveError(Reason.UNAVAILABLE, message))

    def _follow_switch(self, call: _Call) -> None:
        """Moves a call that has not started to the new model, if both tokenize alike."""
        old, new = call.model, self.models.current
        if new is None or new is old or new.pipeline is not old.pipeline:
            return
        if call.has_begun or call.is_pinned or any(stream.link for stream in call.streams):
            return
        call.model = new
        for answer in call.record.answers:
            answer.fingerprint = answer.fingerprint.replace(old.fingerprint, new.fingerprint)

    def _on_update(self, update: Update, now: float) -> None:
        if (stream := self._placed.get(update.id)) is None:
            return  # our cancellation is still on its way
        generation = stream.generation
        if update.ending in (Ending.ENDING_CRASHED, Ending.ENDING_CRASHED_ALONE):
            self._note_crash(stream, was_alone=update.ending == Ending.ENDING_CRASHED_ALONE)
        elif update.HasField("token_id") and update.position != len(
            generation.submission.token_ids
        ):
            self._withdraw(stream, tell_scheduler=True)  # only the very next token will do
            self._place(stream)
        elif update.ending == Ending.ENDING_SHED and stream.call.has_begun:
            self._withdraw(stream, tell_scheduler=False)  # as a retry, it will not be shed again
            self._place(stream)
        else:
            assert stream.link
            stream.call.has_begun = True
            stream.engine = stream.engine or stream.link.capabilities
            stream.crashes = stream.crashes_as_suspect = 0
            if update.HasField("token_id"):
                self._measure(stream, update, now)
            generation.advance(update)
            stream.call.has_news.set()
            if generation.finish_reason:
                self._withdraw(stream, tell_scheduler=not update.ending)

    def _measure(self, stream: _Stream, update: Update, now: float) -> None:
        metrics, record = self._metrics, stream.call.record
        self._num_new_tokens += 1
        if update.num_preemptions:
            metrics.preemptions.inc(update.num_preemptions)
        if update.num_drafts:
            metrics.drafts.inc(update.num_drafts)
            metrics.accepted_drafts.inc(update.num_accepted_drafts)
        if stream.last_token_at is not None:
            metrics.between_tokens.observe(now - stream.last_token_at)
        else:
            metrics.queue.observe(update.queue_seconds)
            metrics.prompt_tokens.inc(stream.generation.submission.num_prompt_tokens)
            metrics.cached_tokens.inc(update.num_cached_tokens)
            if record.first_token_at is None:
                record.first_token_at = now
                metrics.first_token.observe(now - record.arrival)
        stream.last_token_at = now

    def _note_crash(self, stream: _Stream, was_alone: bool) -> None:
        """The link ends next, and that moves the stream."""
        stream.crashes += 1
        stream.crashes_as_suspect += was_alone and stream.generation.submission.is_suspect
        if stream.crashes_as_suspect == _CRASHES_ALONE_TO_CONVICT:
            message = "the workers crashed again and again while they ran this request alone"
            self._fail(stream, NanoserveError(Reason.CRASHES_WORKERS, message))

    def _place(self, stream: _Stream, link: SchedulerLink | None = None) -> None:
        now, submission = time.monotonic(), stream.generation.submission
        if not (links := [each for each in self.links if _can_take(each, stream)]):
            self._homeless.setdefault(stream, now)
            return
        self._homeless.pop(stream, None)
        submission.id = next(self._attempt_ids)
        submission.age_seconds = now - stream.call.accepted_at
        submission.is_suspect = stream.crashes >= _CRASHES_TO_SUSPECT
        if (deadline := stream.call.record.deadline) < math.inf:
            submission.timeout_seconds = deadline - now
        stream.link = link if link in links else choose(stream.generation.affinity, links)
        assert stream.link
        assert stream.link.capabilities
        submission.max_length = min(submission.max_length, stream.link.capabilities.max_seq_len)
        stream.link.submit(submission)
        stream.call.record.replica = stream.link.load and stream.link.load.replica
        submission.is_retry = True  # from now on
        self._placed[submission.id] = stream
        stream.link.num_streams += 1

    def _make_homeless(self, stream: _Stream, cause: str) -> None:
        self._metrics.recoveries.labels(cause).inc()
        stream.call.record.num_moves += 1
        self._withdraw(stream, tell_scheduler=cause == "drained")
        self._homeless[stream] = time.monotonic()

    def _fail(self, stream: _Stream, error: NanoserveError) -> None:
        self._withdraw(stream, tell_scheduler=False)
        stream.generation.fail(error)
        stream.call.has_news.set()

    def _withdraw(self, stream: _Stream, tell_scheduler: bool) -> None:
        self._homeless.pop(stream, None)
        if link := stream.link:
            stream.link = None
            link.num_streams -= 1
            del self._placed[stream.generation.submission.id]
            if tell_scheduler:
                link.cancel(stream.generation.submission.id)


def _can_take(link: SchedulerLink, stream: _Stream) -> bool:
    if (engine := link.capabilities) is None or link.state != "ready":
        return False
    if link.model is None or link.model.fingerprint != stream.call.model.fingerprint:
        return False
    if stream.generation.submission.variant.adapter and not engine.max_loras:
        return False
    is_same_kind = stream.engine is None or numerics_key(stream.engine) == numerics_key(engine)
    return is_same_kind and stream.generation.room_needed <= engine.max_seq_len
