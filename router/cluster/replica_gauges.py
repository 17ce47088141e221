"""Prometheus gauges about the replicas.

Those with a `replica` label repeat what the schedulers report, so they are the same on every
router and must not be added up across routers.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nanoserve.protos.admin_pb2 import Load
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.router.cluster.versions import ModelVersions

_REPLICA_STATES = "ready", "other_model", "draining", "down"


class ReplicaGauges(Collector):
    """Reads the state of the links at each scrape."""

    def __init__(self, links: Collection[SchedulerLink], models: ModelVersions) -> None:
        """`links` is a live view, which changes as schedulers come and go."""
        self._links = links
        self._models = models

    def collect(self) -> Iterator[GaugeMetricFamily]:
        # The loads are keyed by the replica's name, in case two addresses lead to one scheduler.
        loads = {link.load.replica: link.load for link in self._links if link.load}
        yield self._state_gauge()
        yield self._model_gauge()
        yield from _load_gauges(loads)
        yield from _rank_gauges(loads)

    def _state_gauge(self) -> GaugeMetricFamily:
        gauge = _gauge("replicas", "Schedulers, as this router sees them.", ["state"])
        counts = Counter(self._state_of(link) for link in self._links)
        for state in _REPLICA_STATES:
            gauge.add_metric([state], counts[state])
        return gauge

    def _state_of(self, link: SchedulerLink) -> str:
        has_other_model = link.state == "ready" and link.model is not self._models.current
        if has_other_model or link.is_refused:
            return "other_model"
        return link.state

    def _model_gauge(self) -> GaugeMetricFamily:
        gauge = _gauge("model_info", "The model that gets new requests.", ["model", "fingerprint"])
        model = self._models.current
        if model:
            gauge.add_metric([model.pipeline.model_name, model.fingerprint], 1)
        return gauge


def _load_gauges(loads: Mapping[str, Load]) -> list[GaugeMetricFamily]:
    labels = ["replica"]
    running = _gauge("requests_running", "Sequences that are in the batch.", labels)
    waiting = _gauge("requests_waiting", "Sequences that are queued or preempted.", labels)
    kv_usage = _gauge("kv_cache_usage_ratio", "The share of KV blocks that are held.", labels)
    for replica, load in loads.items():
        running.add_metric([replica], load.running)
        waiting.add_metric([replica], load.waiting)
        kv_usage.add_metric([replica], 1 - load.free_blocks / load.total_blocks)
    return [running, waiting, kv_usage]


def _rank_gauges(loads: Mapping[str, Load]) -> list[GaugeMetricFamily]:
    labels = ["replica", "rank", "device"]
    by_field = {
        "memory_bytes": _gauge("rank_memory_bytes", "The memory in use.", labels),
        "memory_limit_bytes": _gauge("rank_memory_limit_bytes", "The memory limit.", labels),
        "utilization": _gauge("rank_utilization_ratio", "The share of time spent busy.", labels),
    }
    for replica, load in loads.items():
        for usage in load.ranks:
            # A rank leaves unset what it cannot measure, and that gets no sample.
            for field, value in usage.ListFields():
                if field.name in by_field:
                    by_field[field.name].add_metric([replica, str(usage.rank), usage.device], value)
    return list(by_field.values())


def _gauge(name: str, description: str, labels: Sequence[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"nanoserve_{name}", description, labels=labels)
