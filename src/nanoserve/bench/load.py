"""Sends a workload, and times every piece of every answer."""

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

Percentiles = dict[str, float]  # in ms, by "p50", "p90", "p99" and "max"; empty without values

_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


@dataclass(frozen=True)
class Figures:
    """Its fields are those of the JSON output. Only whole answers count in rates and times."""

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
    client_cpu_share: float  # of one core; near 1, this process was the limit

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


@dataclass
class _Call:
    job: Job
    sent: float = 0
    pieces: list[float] = field(default_factory=list)
    error: str | None = "the request did not end"

    def make(self, stream: Stream, sent: float) -> None:
        self.sent = sent
        try:
            self.pieces.extend(time.perf_counter() for _ in stream(self.job))
            self.pieces = self.pieces or [time.perf_counter()]  # an answer that prints as nothing
            self.error = None
        except NanoserveError as error:
            self.error = str(error)


def run_load(
    stream: Stream,
    workload: Workload,
    concurrency: int = MAX_IN_FLIGHT,
    rate: float | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> Figures:
    """Keeps `concurrency` requests in flight. With `rate`, sends that many a second instead.

    Those come as a Poisson process, the same in every run. Their times count from when they were
    due, so that a client which falls behind cannot hide a queue.
    """
    if workload.seen_before:
        list(stream(workload.seen_before))
    calls = [_Call(job) for job in workload.jobs]
    seats = threading.Semaphore(len(calls) if rate else concurrency)

    def make(call: _Call, sent: float) -> None:
        try:
            call.make(stream, sent)
            on_done()
        finally:
            seats.release()

    start, start_cpu, threads = time.perf_counter(), time.process_time(), []
    for call, offset in zip(calls, _arrivals(len(calls), rate), strict=True):
        time.sleep(max(0, start + offset - time.perf_counter()))
        seats.acquire()
        sent = start + offset if rate else time.perf_counter()
        # Daemons, so that Ctrl-C does not wait for the answers.
        threads.append(threading.Thread(target=make, args=(call, sent), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu

    whole = [call for call in calls if call.error is None]
    output_tokens = sum(call.job.output_tokens for call in whole)
    return Figures(
        concurrency=None if rate else min(concurrency, len(calls)),
        rate=rate,
        seconds=seconds,
        completed=len(whole),
        errors=dict(Counter(call.error for call in calls if call.error is not None)),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        requests_per_second=len(whole) / seconds,
        first_token_ms=percentiles([call.pieces[0] - call.sent for call in whole]),
        token_gap_ms=percentiles([b - a for call in whole for a, b in pairwise(call.pieces)]),
        request_ms=percentiles([call.pieces[-1] - call.sent for call in whole]),
        client_cpu_share=cpu_seconds / seconds,
    )


def percentiles(seconds: Sequence[float]) -> Percentiles:
    """By nearest rank, so that each is a time that some request had."""
    ranked = sorted(seconds)
    ranks = {name: math.ceil(share * len(ranked)) for name, share in _SHARES.items()}
    return {name: 1000 * ranked[rank - 1] for name, rank in ranks.items() if ranked}


def _arrivals(count: int, rate: float | None) -> list[float]:
    """Seconds from the start. The gaps are scaled, so that a short run too has the rate asked."""
    draws = random.Random(0)
    sums = [0, *accumulate(draws.expovariate(1) for _ in range(count))]
    return [each / sums[-1] * count / rate if rate else 0 for each in sums[:-1]]
