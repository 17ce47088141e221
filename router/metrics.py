"""The router's Prometheus metrics.

The counters and histograms cover this router's own requests, so they add up across routers. The
gauges about schedulers are in cluster/replica_gauges.py. The labels `model` and `key` only ever
hold names from the settings and the keys file, so callers cannot add series.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from nanoserve.common.errors import Reason
from nanoserve.router.file_watch import WatchedFiles
from nanoserve.router.token_histogram import TokenHistogram

# The reasons with which a request can end: all those that are declared before INVALID_SETTING.
_REQUEST_REASONS = list(Reason)[: list(Reason).index(Reason.INVALID_SETTING)]

# How a call counts for its key, by its gRPC status. Any other status means that it was rejected.
_KEY_OUTCOMES = {
    "OK": "ok",
    "CANCELLED": "cancelled",
    "RESOURCE_EXHAUSTED": "limited",
    **dict.fromkeys(["INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED"], "failed"),
}
_OTHER_KEY_OUTCOME = "rejected"
# These are mistakes in the call, although they have the status of a call that was limited.
_TOO_LARGE = Reason.REQUEST_TOO_LARGE, Reason.HEADERS_TOO_LARGE

# The histograms' buckets, in seconds.
_LATENCY_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_INTER_TOKEN_BUCKETS = 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 15


class Metrics:
    """One router's metrics, in a registry of their own."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._counters: dict[str, prometheus.Counter] = {}
        self._histograms: dict[str, prometheus.Histogram] = {}
        self._by_model: dict[str, ModelMetrics] = {}
        self._outcomes = self.counter(
            "requests", "Calls that have ended.", ["call", "status", "reason"]
        )
        self.start_outcomes_at_zero("", "generate")
        self._key_outcomes = prometheus.Counter(
            "nanoserve_key_requests",
            "Calls that have ended, by the name of their key.",
            ["key", "outcome"],
            registry=self._registry,
        )
        self._open_calls = prometheus.Gauge(
            "nanoserve_key_open_calls", "Calls that are open.", ["key"], registry=self._registry
        )
        self.inter_token_time = TokenHistogram(
            "nanoserve_inter_token_seconds",
            "The time between two tokens of a sequence.",
            _INTER_TOKEN_BUCKETS,
        )
        self.register(self.inter_token_time)

    def of(self, model: str) -> "ModelMetrics":
        if model not in self._by_model:
            self._by_model[model] = ModelMetrics(self, model)
        return self._by_model[model]

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def watch_files(self, watched: Iterable[WatchedFiles[Any]]) -> None:
        gauge = prometheus.Gauge(
            "nanoserve_reload_failed",
            "1 while a setting's files cannot be used, and older ones stay in force.",
            ["setting"],
            registry=self._registry,
        )
        for files in watched:
            gauge.labels(files.setting).set_function(partial(getattr, files, "is_stale"))

    def add_key(self, name: str, num_open_calls: Callable[[], int]) -> None:
        """Starts a key's series at zero, for every model, so that rate() sees its first call."""
        self._open_calls.labels(name).set_function(num_open_calls)
        for outcome in *_KEY_OUTCOMES.values(), _OTHER_KEY_OUTCOME:
            self._key_outcomes.labels(name, outcome)
        for model in self._by_model.values():
            model.tokens_of(name)

    def count_outcome(
        self, model: str, call_name: str, status: str, reason: Reason | None, key_name: str
    ) -> None:
        """`model` is empty for a call that runs no model, or that failed before one was chosen."""
        self._outcomes.labels(model, call_name, status, reason or "").inc()
        outcome = _KEY_OUTCOMES.get(status, _OTHER_KEY_OUTCOME)
        if reason in _TOO_LARGE:
            outcome = _OTHER_KEY_OUTCOME
        self._key_outcomes.labels(key_name, outcome).inc()

    def start_outcomes_at_zero(self, model: str, call_name: str) -> None:
        """Prometheus' rate() misses the first count of a series that did not start at zero."""
        for label in model, "":
            for status in "OK", "CANCELLED":
                self._outcomes.labels(label, call_name, status, "")
            for reason in _REQUEST_REASONS:
                self._outcomes.labels(label, call_name, reason.status, reason)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def counter(
        self, name: str, description: str, labels: Sequence[str] = ()
    ) -> prometheus.Counter:
        """Returns the counter that all models share. Its first label is `model`."""
        if name not in self._counters:
            self._counters[name] = prometheus.Counter(
                f"nanoserve_{name}", description, ["model", *labels], registry=self._registry
            )
        return self._counters[name]

    def histogram(self, name: str, description: str) -> prometheus.Histogram:
        """Returns the histogram that all models share. Its label is `model`."""
        if name not in self._histograms:
            self._histograms[name] = prometheus.Histogram(
                f"nanoserve_{name}_seconds",
                description,
                ["model"],
                buckets=_LATENCY_BUCKETS,
                registry=self._registry,
            )
        return self._histograms[name]


class TokenCounters(NamedTuple):
    """One key's bill for one model."""

    prompt: prometheus.Counter
    cached: prometheus.Counter  # those of the prompt's that the prefix cache had
    output: prometheus.Counter


class ModelMetrics:
    """One model's series. They are looked up once, because some change with every token."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        def counter(name: str, description: str) -> prometheus.Counter:
            return metrics.counter(name, description).labels(model)

        def histogram(name: str, description: str) -> prometheus.Histogram:
            return metrics.histogram(name, description).labels(model)

        self.time_to_first_token = histogram(
            "time_to_first_token", "The time from a call's arrival to its first token."
        )
        self.inter_token_time = metrics.inter_token_time.of(model)
        self.queue_time = histogram(
            "queue", "The time from a sequence's acceptance to its first step."
        )
        self.request_duration = histogram(
            "request_duration", "The duration of calls that generated a token."
        )
        self.preemptions = counter("preemptions", "Times that a sequence gave up its KV blocks.")
        self.draft_tokens = counter("draft_tokens", "Draft tokens that were verified.")
        self.accepted_draft_tokens = counter(
            "accepted_draft_tokens", "Draft tokens that were accepted."
        )
        recoveries = metrics.counter("recoveries", "Streams moved off a replica.", ["cause"])
        self.recoveries = {cause: recoveries.labels(model, cause) for cause in ("lost", "drained")}

        self._model = model
        self._tokens_by_key: dict[str, TokenCounters] = {}
        self._token_counters = (
            metrics.counter("prompt_tokens", "Prompt tokens, computed or cached.", ["key"]),
            metrics.counter("cached_tokens", "Prompt tokens found in the prefix cache.", ["key"]),
            metrics.counter("output_tokens", "Tokens generated.", ["key"]),
        )

    def tokens_of(self, key_name: str) -> TokenCounters:
        if key_name not in self._tokens_by_key:
            series = (counter.labels(self._model, key_name) for counter in self._token_counters)
            self._tokens_by_key[key_name] = TokenCounters(*series)
        return self._tokens_by_key[key_name]
