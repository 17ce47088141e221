"""Turns what happens to streams into latency and token metrics."""

import time

from nanoserve.common.errors import REJECTED_BEFORE_WORK
from nanoserve.protos.scheduler_pb2 import Update
from nanoserve.router.cluster.streams import ChoiceStream
from nanoserve.router.metrics import ModelMetrics


class StreamMetrics:
    """The dispatcher tells this of each token, each move and each end of a stream."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        # Prometheus' counter takes a lock, so it is raised once for a message, not for each token.
        self._num_unreported_tokens = 0

    def on_token(self, stream: ChoiceStream, update: Update, now: float) -> None:
        metrics = self._metrics
        self._num_unreported_tokens += 1
        if update.num_preemptions:
            metrics.preemptions.inc(update.num_preemptions)
        if update.num_drafts:
            metrics.draft_tokens.inc(update.num_drafts)
            metrics.accepted_draft_tokens.inc(update.num_accepted_drafts)
        if stream.last_token_at is None:
            self._on_first_token(stream, update, now)
        else:
            metrics.inter_token_time.observe(now - stream.last_token_at)
        stream.last_token_at = now

    def on_pooled(self, stream: ChoiceStream, update: Update, now: float) -> None:
        """An embedding or a score is timed as a first token is, but it is no output token."""
        self._on_first_token(stream, update, now)
        stream.last_token_at = now

    def flush(self) -> None:
        """Reports the tokens that have come since the last flush."""
        self._metrics.output_tokens.inc(self._num_unreported_tokens)
        self._num_unreported_tokens = 0

    def on_move(self, stream: ChoiceStream, cause: str) -> None:
        self._metrics.recoveries[cause].inc()
        stream.call.record.num_moves += 1

    def on_end(self, stream: ChoiceStream) -> None:
        """Counts the queue time of a stream that never got a token, unless it was refused.

        The longest waits are those that the client gave up on, so the histogram must have them.
        """
        error = stream.choice.error
        was_refused = error is not None and error.reason in REJECTED_BEFORE_WORK
        if stream.last_token_at is None and not was_refused:
            self._metrics.queue_time.observe(time.monotonic() - stream.call.accepted_at)

    def _on_first_token(self, stream: ChoiceStream, update: Update, now: float) -> None:
        metrics = self._metrics
        metrics.queue_time.observe(update.queue_seconds)
        metrics.prompt_tokens.inc(stream.request.num_prompt_tokens)
        metrics.cached_tokens.inc(update.num_cached_tokens)
        record = stream.call.record
        if record.first_token_at is None:
            record.first_token_at = now
            metrics.time_to_first_token.observe(now - record.arrival)
