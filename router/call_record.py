"""What became of one call: its count in the metrics, its line in the log, and its span."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nanoserve.common.api.request import MAX_LABEL_LENGTH
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.spans import TRACE_HEADERS, Recorder
from nanoserve.router.metrics import Metrics
from nanoserve.router.text.request_state import Answer

# A client's timer ends a call a little before ours would.
_DEADLINE_SLACK_SECONDS = 0.02

log = logging.getLogger(__name__)


@dataclass(eq=False)
class CallRecord:
    """Times are monotonic."""

    arrival: float
    deadline: float
    trace_context: Mapping[str, str] = field(default_factory=dict)
    request_id: str = ""
    answers: Sequence[Answer] = ()
    first_token_at: float | None = None
    replica: str | None = None  # the last that it was sent to
    num_moves: int = 0


@dataclass(frozen=True)
class Observer:
    metrics: Metrics
    recorder: Recorder
    logs_requests: bool

    @contextmanager
    def watch(
        self, call: str, headers: Mapping[str, str], timeout_seconds: float | None
    ) -> Iterator[CallRecord]:
        """What comes out of the block is a NanoserveError or a cancellation."""
        now = time.monotonic()
        record = CallRecord(now, now + (math.inf if timeout_seconds is None else timeout_seconds))
        parent = {name: headers[name] for name in TRACE_HEADERS if name in headers}
        span = self.recorder.start(call, now, parent=parent, is_call=True)
        record.trace_context = span.trace_context
        status, reason = "OK", None
        try:
            yield record
        except asyncio.CancelledError:
            status, reason = _after_leaving(record)
            raise
        except Exception as failure:
            error = as_known(failure, record.request_id)
            status, reason = error.reason.status, error.reason
            raise error from None
        finally:
            now = time.monotonic()
            self.metrics.count_outcome(call, status, reason)
            if record.first_token_at:
                self.metrics.duration.observe(now - record.arrival)
            facts: dict[str, Any] = {
                "call": call,
                "status": status,
                "reason": reason and reason.value,
            }
            facts |= _facts(record, now) if span.trace_id or self.logs_requests else {}
            span.end(now, facts, reason and reason.value)
            if self.logs_requests:
                log.info("call", extra={"fields": facts | {"trace_id": span.trace_id}})


def as_known(error: Exception, request_id: str = "") -> NanoserveError:
    if isinstance(error, NanoserveError):
        return error
    # The exception's own text may quote a prompt, so neither the log nor the client gets it.
    frames = "".join(traceback.format_tb(error.__traceback__))
    extra = {"fields": {"request_id": request_id[:MAX_LABEL_LENGTH] or None}}
    log.error("a call failed with %s\nTraceback:\n%s", type(error).__name__, frames, extra=extra)
    return NanoserveError(Reason.INTERNAL, "internal error")


def _after_leaving(record: CallRecord) -> tuple[str, Reason | None]:
    choices = [choice for answer in record.answers for choice in answer.choices]
    if error := next((choice.error for choice in choices if choice.error), None):
        return error.reason.status, error.reason
    if record.answers and all(answer.is_over for answer in record.answers):
        return "OK", None  # a client need not wait for the status once it has the last piece
    if time.monotonic() > record.deadline - _DEADLINE_SLACK_SECONDS:
        return Reason.DEADLINE_EXCEEDED.status, Reason.DEADLINE_EXCEEDED
    return "CANCELLED", None


def _facts(record: CallRecord, now: float) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "request_id": record.request_id[:MAX_LABEL_LENGTH] or None,
        "seconds": round(now - record.arrival, 4),
    }
    if record.first_token_at:
        for name in "prompt_tokens", "cached_tokens", "completion_tokens":
            facts[name] = sum(getattr(answer.usage, name) for answer in record.answers)
        facts["first_token_seconds"] = round(record.first_token_at - record.arrival, 4)
        facts["fingerprint"] = record.answers[0].fingerprint
        facts |= {"replica": record.replica, "moves": record.num_moves}
    return facts
