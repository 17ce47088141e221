"""Sends a workload to a server, and times every chunk of every answer."""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from nanoserve.bench.streams import Stream
from nanoserve.bench.workloads import MAX_IN_FLIGHT, Job, Workload
from nanoserve.common.errors import NanoserveError

# Times in ms, by "p50", "p90", "p99" and "max". It is empty if nothing was timed.
Percentiles = dict[str, float]

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


@dataclass(frozen=True)
class Figures:
    """One run's results, as the JSON output has them. Rates and times count only whole answers."""

    concurrency: int | None
    rate: float | None
    seconds: float
    completed: int
    errors: dict[str, int]  # how many requests failed with each message
    output_tokens: int
    output_tokens_per_second: float
    requests_per_second: float
    first_token_ms: Percentiles
    token_gap_ms: Percentiles
    request_ms: Percentiles
    client_cpu_share: float  # of one core; near 1, the client was the bottleneck

    @property
    def load(self) -> str:
        """The run's label in the table and the plot."""
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"

    @property
    def num_failed(self) -> int:
        return sum(self.errors.values())


@dataclass
class _TimedRequest:
    """A job, with the times at which it was sent and at which its chunks arrived."""

    job: Job
    sent_at: float = 0
    chunk_times: list[float] = field(default_factory=list)
    error: str | None = "the request did not end"

    def send(self, stream: Stream) -> None:
        try:
            for _ in stream(self.job):
                self.chunk_times.append(time.perf_counter())
        except NanoserveError as error:
            self.error = str(error)
            return
        # Over HTTP only chunks with text count, and an answer may have no text at all.
        if not self.chunk_times:
            self.chunk_times.append(time.perf_counter())
        self.error = None


def run_load(
    stream: Stream,
    workload: Workload,
    concurrency: int = MAX_IN_FLIGHT,
    rate: float | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> Figures:
    """Keeps `concurrency` requests in flight or, if `rate` is given, sends that many a second.

    With a rate, the arrivals are a Poisson process, which is the same in every run. A request's
    latency then counts from when it was due, so that a slow client cannot hide queueing.
    """
    if workload.prefix_warm_up:
        list(stream(workload.prefix_warm_up))
    requests = [_TimedRequest(job) for job in workload.jobs]
    in_flight = threading.Semaphore(len(requests) if rate else concurrency)

    def send(request: _TimedRequest) -> None:
        try:
            request.send(stream)
            on_done()
        finally:
            in_flight.release()

    start = time.perf_counter()
    cpu_start = time.process_time()
    threads = []
    for request, offset in zip(requests, _arrivals(len(requests), rate), strict=True):
        due_at = start + offset
        time.sleep(max(0, due_at - time.perf_counter()))
        in_flight.acquire()
        request.sent_at = due_at if rate else time.perf_counter()
        # The threads are daemons, so that Ctrl-C does not wait for the answers.
        thread = threading.Thread(target=send, args=(request,), daemon=True)
        thread.start()
        threads.append(thread)
    for thread in threads:
        thread.join()
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start

    completed = [request for request in requests if request.error is None]
    output_tokens = sum(request.job.output_tokens for request in completed)
    gaps: list[float] = []
    for request in completed:
        gaps.extend(later - earlier for earlier, later in pairwise(request.chunk_times))
    return Figures(
        concurrency=None if rate else min(concurrency, len(requests)),
        rate=rate,
        seconds=seconds,
        completed=len(completed),
        errors=dict(Counter(request.error for request in requests if request.error is not None)),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        requests_per_second=len(completed) / seconds,
        first_token_ms=percentiles([each.chunk_times[0] - each.sent_at for each in completed]),
        token_gap_ms=percentiles(gaps),
        request_ms=percentiles([each.chunk_times[-1] - each.sent_at for each in completed]),
        client_cpu_share=cpu_seconds / seconds,
    )


def percentiles(seconds: Sequence[float]) -> Percentiles:
    """Does not interpolate, so each percentile is a time that was really measured."""
    ordered = sorted(seconds)
    if not ordered:
        return {}
    result = {}
    for name, quantile in _QUANTILES.items():
        index = math.ceil(quantile * len(ordered)) - 1
        result[name] = 1000 * ordered[index]
    return result


def _arrivals(count: int, rate: float | None) -> list[float]:
    """The time at which each request is due, in seconds from the start."""
    if not rate:
        return [0.0] * count
    generator = random.Random(0)
    gaps = [generator.expovariate(1) for _ in range(count)]
    *times, end = accumulate(gaps, initial=0.0)
    # The times are scaled, so that even a short run has exactly the requested rate.
    return [each / end * count / rate for each in times]
