"""Prometheus metrics.

Counters and histograms cover this router's own requests, so they add up across routers. The gauges
with a `replica` label repeat what schedulers report, and are the same on every router.
"""

from collections import Counter
from collections.abc import Collection, Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nanoserve.common.errors import REQUEST_REASONS, Reason
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.router.cluster.served_models import ServedModels

_WAITS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_GAPS = 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 15


class Metrics:
    """One router's metrics."""

    def __init__(self, links: Collection[SchedulerLink], models: ServedModels) -> None:
        """`links` is a live view."""
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(_ReplicaGauges(links, models))
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"nanoserve_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...]) -> prometheus.Histogram:
            name = f"nanoserve_{name}_seconds"
            return prometheus.Histogram(name, meaning, buckets=buckets, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a call to its first token.", _WAITS)
        self.between_tokens = seconds("inter_token", "Between two tokens of a sequence.", _GAPS)
        self.queue = seconds("queue", "From a sequence's acceptance to its first step.", _WAITS)
        self.duration = seconds("request_duration", "Of calls that generated a token.", _WAITS)
        self.prompt_tokens = counter("prompt_tokens", "Of sequences that have started.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.output_tokens = counter("output_tokens", "Tokens generated.")
        self.preemptions = counter("preemptions", "Times that a sequence gave up its KV blocks.")
        self.drafts = counter("draft_tokens", "Guessed tokens that were checked.")
        self.accepted_drafts = counter("accepted_draft_tokens", "Guessed tokens that were right.")
        self.recoveries = counter("recoveries", "Streams moved off a replica.", "cause")
        self._outcomes = counter("requests", "Calls that have ended.", "call", "status", "reason")
        # A rate misses the first count of a series that did not start at zero.
        for cause in "lost", "drained":
            self.recoveries.labels(cause)
        for status, reason in [
            ("OK", ""),
            ("CANCELLED", ""),
            *((r.status, r) for r in REQUEST_REASONS),
        ]:
            self._outcomes.labels("generate", status, reason)

    def count_outcome(self, call: str, status: str, reason: Reason | None) -> None:
        self._outcomes.labels(call, status, reason or "").inc()

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class _ReplicaGauges(Collector):
    """Reads the links at each scrape."""

    def __init__(self, links: Collection[SchedulerLink], models: ServedModels) -> None:
        self._links = links
        self._models = models

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"nanoserve_{name}", meaning, labels=labels)

        states = gauge("replicas", "Schedulers, as this router sees them.", "state")
        counts = Counter(map(self._state, self._links))
        for state in "ready", "other_model", "draining", "down":
            states.add_metric([state], counts[state])
        info = gauge("model_info", "The model that gets new requests.", "model", "fingerprint")
        if current := self._models.current:
            info.add_metric([current.pipeline.model_name, current.fingerprint], 1)
        running = gauge("requests_running", "Sequences that are in the batch.", "replica")
        waiting = gauge("requests_waiting", "Sequences queued, or preempted.", "replica")
        kv = gauge("kv_cache_usage_ratio", "The share of KV blocks that are held.", "replica")
        rank_labels = "replica", "rank", "device"
        of_ranks = {
            "memory_bytes": gauge("rank_memory_bytes", "In use.", *rank_labels),
            "memory_limit_bytes": gauge("rank_memory_limit_bytes", "To be had.", *rank_labels),
            "utilization": gauge("rank_utilization_ratio", "The share of time busy.", *rank_labels),
        }
        # By name, in case two addresses lead to one scheduler.
        for replica, load in {k.load.replica: k.load for k in self._links if k.load}.items():
            running.add_metric([replica], load.running)
            waiting.add_metric([replica], load.waiting)
            kv.add_metric([replica], 1 - load.free_blocks / load.total_blocks)
            for usage in load.ranks:
                for field, value in usage.ListFields():
                    if family := of_ranks.get(field.name):
                        family.add_metric([replica, str(usage.rank), usage.device], value)
        yield from (states, info, running, waiting, kv, *of_ranks.values())

    def _state(self, link: SchedulerLink) -> str:
        has_other_model = link.state == "ready" and link.model is not self._models.current
        return "other_model" if has_other_model or link.is_refused else link.state
