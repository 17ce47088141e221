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

from nanoserve.common.cluster.grpc_options import proxy_options

_PROPAGATOR = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 2

log = logging.getLogger(__name__)


class TracedSpan:
    """The OpenTelemetry side of an OpenSpan. Its times are Unix times."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.trace_id = f"{span.get_span_context().trace_id:032x}"
        # The W3C headers that make another span a child of this one. They stay empty if the trace
        # is not being sampled.
        self.headers: dict[str, str] = {}
        if span.is_recording():
            _PROPAGATOR.inject(self.headers, trace.set_span_in_context(span))

    def end(self, now: float, attributes: Mapping[str, Any], failure: str | None = None) -> None:
        for name, value in attributes.items():
            if value is not None:
                self._span.set_attribute(f"nanoserve.{name}", value)
        if failure:
            self._span.set_status(trace.StatusCode.ERROR, failure)
        self._span.end(_nanoseconds(now))


class Collector:
    """The connection to the collector. Only a Recorder uses it."""

    def __init__(self, endpoint: str, service: str) -> None:
        # The library would log each retry, and would quote clients' malformed headers.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        name = os.environ.get("OTEL_SERVICE_NAME") or f"nanoserve-{service}"
        resource = Resource.create({"service.name": name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        options: Any = tuple(proxy_options(endpoint)) or None
        exporter = _WarningExporter(endpoint, channel_options=options)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("nanoserve")

    def start(self, name: str, now: float, parent: Mapping[str, str], is_call: bool) -> TracedSpan:
        kind = trace.SpanKind.SERVER if is_call else trace.SpanKind.INTERNAL
        context = _PROPAGATOR.extract(dict(parent))
        span = self._tracer.start_span(name, context, kind, start_time=_nanoseconds(now))
        return TracedSpan(span)

    def close(self) -> None:
        """Sends the queued spans, but gives up soon: a collector that is down must not block."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


class _WarningExporter(OTLPSpanExporter):
    """Logs one warning each time that exports begin to fail."""

    _is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        was_failing = self._is_failing
        self._is_failing = result is SpanExportResult.FAILURE
        if self._is_failing and not was_failing:
            log.warning(
                "traces are being lost: check otlp_endpoint, and that it takes OTLP by gRPC"
            )
        return result


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
