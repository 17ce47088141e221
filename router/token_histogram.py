"""A Prometheus histogram that is cheap enough to observe every token.

The library's own takes two locks and searches its buckets one by one. This one belongs to
the event loop's thread, and needs no lock.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.metrics_core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class HistogramSeries:
    """One model's observations."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.counts = [0] * len(bounds)  # those of each bucket alone
        self.total = 0.0
        self._bounds = bounds

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class TokenHistogram(Collector):
    """Has a series for each value of the label `model`."""

    def __init__(self, name: str, description: str, buckets: Sequence[float]) -> None:
        self._name = name
        self._description = description
        self._bounds = *buckets, float("inf")
        self._series: dict[str, HistogramSeries] = {}

    def of(self, model: str) -> HistogramSeries:
        return self._series.setdefault(model, HistogramSeries(self._bounds))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=["model"])
        bounds = list(map(floatToGoString, self._bounds))
        for model, series in self._series.items():
            buckets = list(zip(bounds, accumulate(series.counts), strict=True))
            family.add_metric([model], buckets, series.total)
        yield family
