"""The router's Prometheus metrics.

The counters and histograms cover this router's own requests, so they add up across routers. The
gauges about schedulers are in cluster/replica_gauges.py.
"""

from collections.abc import Sequence

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from nanoserve.common.errors import Reason

# The reasons with which a request can end: all those that are declared before INVALID_SETTING.
_REQUEST_REASONS = list(Reason)[: list(Reason).index(Reason.INVALID_SETTING)]

# The histograms' buckets, in seconds.
_LATENCY_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_INTER_TOKEN_BUCKETS = 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 15


class Metrics:
    """One router's metrics, in a registry of their own."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)

        self.time_to_first_token = self._histogram(
            "time_to_first_token", "The time from a call's arrival to its first token."
        )
        self.inter_token_time = self._histogram(
            "inter_token", "The time between two tokens of a sequence.", _INTER_TOKEN_BUCKETS
        )
        self.queue_time = self._histogram(
            "queue", "The time from a sequence's acceptance to its first step."
        )
        self.request_duration = self._histogram(
            "request_duration", "The duration of calls that generated a token."
        )
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Prompt tokens of the sequences that have started."
        )
        self.cached_tokens = self._counter(
            "cached_tokens", "Prompt tokens found in the prefix cache."
        )
        self.output_tokens = self._counter("output_tokens", "Tokens generated.")
        self.preemptions = self._counter(
            "preemptions", "Times that a sequence gave up its KV blocks."
        )
        self.draft_tokens = self._counter("draft_tokens", "Draft tokens that were verified.")
        self.accepted_draft_tokens = self._counter(
            "accepted_draft_tokens", "Draft tokens that were accepted."
        )
        self.recoveries = self._counter("recoveries", "Streams moved off a replica.", ["cause"])
        self._outcomes = self._counter(
            "requests", "Calls that have ended.", ["call", "status", "reason"]
        )
        self._start_series_at_zero()

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def count_outcome(self, call_name: str, status: str, reason: Reason | None) -> None:
        self._outcomes.labels(call_name, status, reason or "").inc()

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def _start_series_at_zero(self) -> None:
        """Prometheus' rate() misses the first count of a series that did not start at zero."""
        for cause in "lost", "drained":
            self.recoveries.labels(cause)
        for status in "OK", "CANCELLED":
            self._outcomes.labels("generate", status, "")
        for reason in _REQUEST_REASONS:
            self._outcomes.labels("generate", reason.status, reason)

    def _counter(
        self, name: str, description: str, labels: Sequence[str] = ()
    ) -> prometheus.Counter:
        return prometheus.Counter(f"nanoserve_{name}", description, labels, registry=self._registry)

    def _histogram(
        self, name: str, description: str, buckets: Sequence[float] = _LATENCY_BUCKETS
    ) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"nanoserve_{name}_seconds", description, buckets=buckets, registry=self._registry
        )
