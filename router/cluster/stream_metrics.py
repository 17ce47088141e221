"""Turns what happens to streams into latency metrics, and into their calls' records."""

import time

from nanoserve.common.errors import REJECTED_BEFORE_WORK
from nanoserve.protos.scheduler_pb2 import Update
from nanoserve.router.cluster.streams import ChoiceStream
from nanoserve.router.metrics import ModelMetrics


class StreamMetrics:
    """The dispatcher tells this of each update, each move and each end of a stream."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics

    def on_token(self, stream: ChoiceStream, update: Update, now: float) -> None:
        """An embedding or a score is timed as a first token is."""
        metrics = self._metrics
        if update.num_drafts:
            metrics.draft_tokens.inc(update.num_drafts)
            metrics.accepted_draft_tokens.inc(update.num_accepted_drafts)
        if stream.last_token_at is None:
            self._on_first_token(stream, update, now)
        else:
            metrics.inter_token_time.observe(now - stream.last_token_at)
            if update.num_preemptions:
                self.on_progress(stream, update)
        stream.last_token_at = now

    def on_progress(self, stream: ChoiceStream, update: Update) -> None:
        """Notes the queue time and the preemptions, which come before the first token too."""
        if update.num_preemptions:
            self._metrics.preemptions.inc(update.num_preemptions)
            stream.call.record.num_preemptions += update.num_preemptions
        if not stream.has_left_queue:
            self._leave_queue(stream, update.queue_seconds)

    def on_move(self, stream: ChoiceStream, cause: str) -> None:
        self._metrics.recoveries[cause].inc()
        stream.call.record.num_moves += 1

    def on_end(self, stream: ChoiceStream) -> None:
        """Counts the queue time of a stream that never started, unless it was refused.

        The longest waits are those that the client gave up on, so the histogram must have them.
        """
        error = stream.choice.error
        was_refused = error is not None and error.reason in REJECTED_BEFORE_WORK
        if stream.has_left_queue:
            return
        seconds = time.monotonic() - stream.call.accepted_at
        if was_refused:
            stream.call.record.note_queue_time(seconds)
        else:
            self._leave_queue(stream, seconds)

    def _leave_queue(self, stream: ChoiceStream, seconds: float) -> None:
        stream.has_left_queue = True
        self._metrics.queue_time.observe(seconds)
        stream.call.record.note_queue_time(seconds)

    def _on_first_token(self, stream: ChoiceStream, update: Update, now: float) -> None:
        self.on_progress(stream, update)
        record = stream.call.record
        if record.first_token_at is None:
            record.first_token_at = now
            self._metrics.time_to_first_token.observe(now - record.arrival)
