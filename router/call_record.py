"""Reports how each call ended: in the metrics, in the log, and in its trace."""

import asyncio
import logging
import math
import time
import traceback
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nanoserve.common.api.request import MAX_LABEL_LENGTH
from nanoserve.common.errors import REJECTED_BEFORE_WORK, NanoserveError, Reason
from nanoserve.common.telemetry.spans import OpenSpan, Recorder
from nanoserve.router.keys.tenant import UNKNOWN_TENANT, Tenant
from nanoserve.router.metrics import Metrics
from nanoserve.router.refusal_log import RefusalLog
from nanoserve.router.request_ids import REQUEST_ID_HEADER, as_header_value, request_id_in
from nanoserve.router.text.request_state import RequestState

# A client's timer ends a call a little before our own deadline passes.
_DEADLINE_SLACK_SECONDS = 0.02
_TRACE_HEADERS = "traceparent", "tracestate"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class CallRecord:
    """What is known about one gRPC or HTTP call. It is filled in while the call runs.

    The times are from `time.monotonic()`.
    """

    arrival: float
    deadline: float  # infinite if the caller set none
    trace_context: Mapping[str, str] = field(default_factory=dict)
    header_id: str = ""  # the caller's X-Request-Id, if it sent one
    # This starts as `header_id` or else as a random id. Once the body is read, it is the reply's.
    request_id: str = ""
    certificate_name: str = ""  # the common name in the client's verified certificate, if any
    tenant: Tenant = UNKNOWN_TENANT  # until the call's key has been accepted
    model: str = ""  # the name of a served model, and never a caller's own text
    requests: Sequence[RequestState] = ()
    first_token_at: float | None = None
    replica: str | None = None  # the last one that the call was sent to
    num_moves: int = 0  # how often one of its streams had to leave a replica
    num_preemptions: int = 0
    # These two are the longest among its streams. The first is None until one has been submitted.
    queue_seconds: float | None = None
    paused_seconds: float = 0
    resumed: str | None = None  # says if a call that resumes a stream had its receipt

    @classmethod
    def start(
        cls, headers: Mapping[str, str], timeout_seconds: float | None = None
    ) -> "CallRecord":
        """Returns the record of a call that has just arrived."""
        now = time.monotonic()
        deadline = math.inf if timeout_seconds is None else now + timeout_seconds
        header_id = request_id_in(headers)
        return cls(now, deadline, header_id=header_id, request_id=header_id or uuid.uuid4().hex)

    def note_queue_time(self, seconds: float) -> None:
        self.queue_seconds = max(self.queue_seconds or 0, seconds)

    @property
    def reply_headers(self) -> dict[str, str]:
        """The headers that the call's reply or error has, whatever the protocol."""
        return {REQUEST_ID_HEADER: self.header_id or as_header_value(self.request_id)}


@dataclass(frozen=True)
class CallReporter:
    """Reports each call's CallRecord when the call ends."""

    metrics: Metrics
    recorder: Recorder
    logs_requests: bool
    refusal_log: RefusalLog = field(default_factory=RefusalLog)

    @contextmanager
    def track(
        self, call_name: str, headers: Mapping[str, str], record: CallRecord
    ) -> Iterator[None]:
        """Wraps one call. Any exception but a cancellation leaves the block as a NanoserveError."""
        parent = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        span = self.recorder.start(call_name, record.arrival, parent=parent, is_call=True)
        record.trace_context = span.trace_context
        status = "OK"
        reason = None
        numbers: dict[str, float] = {}
        try:
            yield
        except asyncio.CancelledError:
            status, reason = _outcome_of_cancelled_call(record)
            raise
        except Exception as failure:
            error = as_nanoserve_error(failure, record.request_id)
            reason = error.reason
            status = reason.status
            numbers = error.numbers
            raise error from None
        finally:
            self._report(call_name, record, span, status, reason, numbers)

    def _report(
        self,
        call_name: str,
        record: CallRecord,
        span: OpenSpan,
        status: str,
        reason: Reason | None,
        numbers: Mapping[str, float],
    ) -> None:
        """`numbers` are the error's, such as the length of a prompt that is too long."""
        now = time.monotonic()
        key_name = record.tenant.name
        self.metrics.count_outcome(record.model, call_name, status, reason, key_name)
        if record.first_token_at:
            self.metrics.of(record.model).request_duration.observe(now - record.arrival)
        is_logged = self.logs_requests
        was_refused = record.queue_seconds is None or reason in REJECTED_BEFORE_WORK
        if is_logged and reason and was_refused:
            is_logged = self.refusal_log.allows(key_name, reason)
        reason_name = reason.value if reason else None
        fields: dict[str, Any] = {"call": call_name, "status": status, "reason": reason_name}
        if span.trace_id or is_logged:
            fields |= {**numbers, **_detail_fields(record, now)}
        span.end(now, fields, reason_name)
        if is_logged:
            log.info("call", extra={"fields": fields | {"trace_id": span.trace_id}})


def as_nanoserve_error(error: Exception, request_id: str = "") -> NanoserveError:
    """Returns a NanoserveError as it is. Any other is logged, and becomes an internal error."""
    if isinstance(error, NanoserveError):
        return error
    # The exception's own text may quote a prompt, so neither the log nor the client gets it.
    frames = "".join(traceback.format_tb(error.__traceback__))
    extra = {"fields": {"request_id": request_id[:MAX_LABEL_LENGTH] or None}}
    log.error("a call failed with %s\nTraceback:\n%s", type(error).__name__, frames, extra=extra)
    return NanoserveError(Reason.INTERNAL, "internal error")


def _outcome_of_cancelled_call(record: CallRecord) -> tuple[str, Reason | None]:
    """Returns the status and the reason to report for a call whose client has disconnected."""
    for request in record.requests:
        for choice in request.choices:
            if choice.error:
                return choice.error.reason.status, choice.error.reason
    # A client that has the last piece need not wait for the status.
    if record.requests and all(request.is_finished for request in record.requests):
        return "OK", None
    if time.monotonic() > record.deadline - _DEADLINE_SLACK_SECONDS:
        return Reason.DEADLINE_EXCEEDED.status, Reason.DEADLINE_EXCEEDED
    return "CANCELLED", None


def _detail_fields(record: CallRecord, now: float) -> dict[str, Any]:
    """Returns the fields that only the log line and the trace need. None leaves a field out."""
    fields: dict[str, Any] = {
        "key": record.tenant.name or None,
        "model": record.model or None,
        "request_id": record.request_id[:MAX_LABEL_LENGTH],
        "x_request_id": record.header_id or None,
        "seconds": round(now - record.arrival, 4),
    }
    requests = record.requests
    if not requests:
        return fields
    usages = [request.usage for request in requests]
    choices = [choice for request in requests for choice in request.choices]
    finish_reasons = {choice.finish_reason or "unfinished" for choice in choices}
    first_token_at = record.first_token_at
    return fields | {
        "adapter": requests[0].variant.adapter or None,
        "sequences": len(choices),
        "priority": requests[0].priority,
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
        "cached_tokens": sum(usage.cached_tokens for usage in usages),
        "completion_tokens": sum(usage.completion_tokens for usage in usages),
        "finish_reason": ",".join(sorted(finish_reasons)),
        "queue_seconds": None if record.queue_seconds is None else round(record.queue_seconds, 4),
        "first_token_seconds": first_token_at and round(first_token_at - record.arrival, 4),
        "paused_seconds": round(record.paused_seconds, 4) or None,
        "preemptions": record.num_preemptions,
        "moves": record.num_moves,
        "replica": record.replica,
        "fingerprint": requests[0].fingerprint,
        "resumed": record.resumed,
    }
