"""Sends spans to an OpenTelemetry collector, from a thread of its own."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from nanoserve.common.cluster.network import proxy_options

_HEADERS = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 2

log = logging.getLogger(__name__)


class TracedSpan:
    """The OpenTelemetry side of an OpenSpan. Its times are Unix times."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.trace_id = f"{span.get_span_context().trace_id:032x}"
        self.headers: dict[str, str] = {}  # for its children; none if it is not sampled
        if span.is_recording():
            _HEADERS.inject(self.headers, trace.set_span_in_context(span))

    def end(self, now: float, attributes: Mapping[str, Any], failure: str | None = None) -> None:
        known = {f"nanoserve.{k}": v for k, v in attributes.items() if v is not None}
        self._span.set_attributes(known)
        if failure:
            self._span.set_status(trace.StatusCode.ERROR, failure)
        self._span.end(_nanoseconds(now))


class Collector:
    """The connection to the collector. Only a Recorder uses it."""

    def __init__(self, endpoint: str, service: str) -> None:
        # It would log each retry, and quote callers' malformed headers.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        name = os.environ.get("OTEL_SERVICE_NAME") or f"nanoserve-{service}"
        resource = Resource.create({"service.name": name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        options: Any = tuple(proxy_options(endpoint)) or None
        exporter = _Exporter(endpoint, channel_options=options)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("nanoserve")

    def start(self, name: str, now: float, parent: Mapping[str, str], is_call: bool) -> TracedSpan:
        kind = trace.SpanKind.SERVER if is_call else trace.SpanKind.INTERNAL
        context = _HEADERS.extract(dict(parent))
        return TracedSpan(
            self._tracer.start_span(name, context, kind, start_time=_nanoseconds(now))
        )

    def close(self) -> None:
        """A collector that is away must not hold up the exit."""
        (flush := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        flush.join(_FLUSH_SECONDS)


class _Exporter(OTLPSpanExporter):
    _is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        was_failing, self._is_failing = self._is_failing, result is SpanExportResult.FAILURE
        if self._is_failing and not was_failing:
            log.warning(
                "traces are being lost: check otlp_endpoint, and that it takes OTLP by gRPC"
            )
        return result


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
