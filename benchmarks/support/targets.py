"""Running engines, ours and others, that one load generator drives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import psutil

from benchmarks.cluster import Cluster
from benchmarks.turns import seconds_in_turns
from nanoserve import Client
from nanoserve.bench.load import Figures, run_load
from nanoserve.bench.streams import GrpcStream, Stream
from nanoserve.bench.workloads import Job, Workload

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORKLOADS = "single", "mixed", "prefix", "long"
PATIENCE_SECONDS = 86_400  # for every timeout, as an engine may be suspended for most of a round


@dataclass(frozen=True)
class Contender:
    stream: Stream
    process: psutil.Process | None

    def run(self, jobs: list[Job], rate: float | None = None) -> Figures:
        figures = run_load(self.stream, Workload(jobs), rate=rate)
        if figures.errors:
            raise SystemExit(f"requests failed: {figures.errors}")
        return figures

    def warmed_up(self) -> "Contender":
        """Some engines compile code for a batch when they first meet one."""
        self.run([Job([100 + number] * 16, 2 + number) for number in range(8)])
        return self


@contextmanager
def nanoserve(model: str, *flags: object, **sampling: float) -> Iterator[Contender]:
    """A whole cluster, driven by streaming gRPC calls."""
    patience = "--heartbeat-timeout", PATIENCE_SECONDS, "--step-timeout", PATIENCE_SECONDS
    with Cluster(model, *patience, *flags) as cluster, Client(cluster.address) as client:
        yield Contender(GrpcStream(client, **sampling), cluster.process).warmed_up()


def speeds(contenders: Sequence[Contender], workload: Workload) -> list[float]:
    """Output tokens/s, prefill included."""
    if workload.seen_before:
        for each in contenders:
            each.run([workload.seen_before])
    sides = [(each.process, partial(each.run, workload.jobs)) for each in contenders]
    return [workload.output_tokens / seconds for seconds in seconds_in_turns(sides)]
