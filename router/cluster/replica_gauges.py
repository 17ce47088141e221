"""Prometheus gauges about the replicas.

Those with a `replica` label repeat what the schedulers report, so they are the same on every
router and must not be added up across routers.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nanoserve.protos.admin_pb2 import Load
from nanoserve.router.cluster.deployments import Deployment, Deployments
from nanoserve.router.cluster.scheduler_link import SchedulerLink

_REPLICA_STATES = "ready", "other_model", "draining", "down"


# Loads by the names of the model and the replica, in case two addresses lead to one scheduler.
_Loads = Mapping[tuple[str, str], Load]


class ReplicaGauges(Collector):
    """Reads the state of every model's links at each scrape."""

    def __init__(self, models: Deployments) -> None:
        self._models = models

    def collect(self) -> Iterator[GaugeMetricFamily]:
        loads = {
            (model.name, link.load.replica): link.load
            for model in self._models
            for link in model.links
            if link.load
        }
        yield self._state_gauge()
        yield self._model_gauge()
        yield from _load_gauges(loads)
        yield from _rank_gauges(loads)

    def _state_gauge(self) -> GaugeMetricFamily:
        gauge = _gauge("replicas", "Schedulers, as this router sees them.", ["model", "state"])
        for model in self._models:
            counts = Counter(_state_of(model, link) for link in model.links)
            for state in _REPLICA_STATES:
                gauge.add_metric([model.name, state], counts[state])
        return gauge

    def _model_gauge(self) -> GaugeMetricFamily:
        gauge = _gauge("model_info", "The model that gets new requests.", ["model", "fingerprint"])
        for model in self._models:
            if model.versions.current:
                gauge.add_metric([model.name, model.versions.current.fingerprint], 1)
        return gauge


def _state_of(model: Deployment, link: SchedulerLink) -> str:
    has_other_model = link.state == "ready" and link.model is not model.versions.current
    if has_other_model or link.is_refused:
        return "other_model"
    return link.state


def _load_gauges(loads: _Loads) -> list[GaugeMetricFamily]:
    labels = ["model", "replica"]
    running = _gauge("requests_running", "Sequences that are in the batch.", labels)
    waiting = _gauge("requests_waiting", "Sequences that are queued or preempted.", labels)
    kv_usage = _gauge("kv_cache_usage_ratio", "The share of KV blocks that are held.", labels)
    for names, load in loads.items():
        running.add_metric(names, load.running)
        waiting.add_metric(names, load.waiting)
        kv_usage.add_metric(names, 1 - load.free_blocks / load.total_blocks)
    return [running, waiting, kv_usage]


def _rank_gauges(loads: _Loads) -> list[GaugeMetricFamily]:
    labels = ["model", "replica", "rank", "device"]
    by_field = {
        "memory_bytes": _gauge("rank_memory_bytes", "The memory in use.", labels),
        "memory_limit_bytes": _gauge("rank_memory_limit_bytes", "The memory limit.", labels),
        "utilization": _gauge("rank_utilization_ratio", "The share of time spent busy.", labels),
    }
    for names, load in loads.items():
        for usage in load.ranks:
            # A rank leaves unset what it cannot measure, and that gets no sample.
            for field, value in usage.ListFields():
                if field.name in by_field:
                    by_field[field.name].add_metric([*names, str(usage.rank), usage.device], value)
    return list(by_field.values())


def _gauge(name: str, description: str, labels: Sequence[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"nanoserve_{name}", description, labels=labels)
