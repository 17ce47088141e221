"""Sends the standard workloads to an engine: to a server, ours or a peer's, or to an `LLM`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

import psutil

from benchmarks.support.cluster import Cluster
from benchmarks.support.comparison import Side
from nanoserve import LLM, Client, SamplingParams
from nanoserve.bench.load import Figures, run_load
from nanoserve.bench.streams import GrpcStream, Stream
from nanoserve.bench.workloads import SHAPES, Job, Workload

CPU_WORKLOADS = "single", "mixed", "prefix", "long"
# Every timeout is this long, because a server may be suspended for most of a round.
TIMEOUT_SECONDS = 86_400
NO_GAP_LIMIT = ["--max-token-gap-ms", "3600000"]
# A greedy answer to random tokens repeats itself, so drafts would gain far more than on real text.
NO_SPECULATION = ["--speculative-model", "none"]


@dataclass(frozen=True)
class LoadTarget:
    """A running server that the load generator can send requests to."""

    stream: Stream
    process: psutil.Process | None  # None if we did not start it and were not told its process id

    def run(self, jobs: list[Job], rate: float | None = None) -> Figures:
        """Exits if any request fails, because the figures would then mislead."""
        figures = run_load(self.stream, Workload(jobs), rate=rate)
        if figures.errors:
            raise SystemExit(f"requests failed: {figures.errors}")
        return figures

    def warm_up(self) -> None:
        """Runs batches of several sizes, because some engines compile code for each new size."""
        self.run([Job([100 + index] * 16, 2 + index) for index in range(8)])

    def as_side(self, name: str, baseline: str | None = None) -> Side[Workload]:
        return Side(name, self._run_workload, baseline, self.process, self._cache_shared_prefix)

    def _run_workload(self, workload: Workload) -> int:
        return self.run(workload.jobs).output_tokens

    def _cache_shared_prefix(self, workload: Workload) -> None:
        if workload.prefix_warm_up:
            self.run([workload.prefix_warm_up])


@dataclass(frozen=True)
class NanoserveTarget(LoadTarget):
    """A nanoserve cluster, which can also be called directly through `client`."""

    client: Client


@contextmanager
def serve_nanoserve(
    model: str,
    *flags: object,
    python: str = sys.executable,
    has_gap_limit: bool = False,
    temperature: float = 0,
    top_p: float = 1,
    top_k: int | None = None,
) -> Iterator[NanoserveTarget]:
    """Starts a whole cluster and warms it up. The load reaches it as streaming gRPC calls.

    The limit on gaps is off unless `has_gap_limit` is set. A step seems slow if the cluster is
    suspended during it, and the limit would then shrink the next steps.
    """
    timeouts = "--heartbeat-timeout", TIMEOUT_SECONDS, "--step-timeout", TIMEOUT_SECONDS
    defaults = NO_SPECULATION if has_gap_limit else NO_SPECULATION + NO_GAP_LIMIT
    with (
        Cluster(model, *timeouts, *defaults, *flags, python=python) as cluster,
        Client(cluster.address) as client,
    ):
        stream = GrpcStream(client, temperature=temperature, top_p=top_p, top_k=top_k)
        target = NanoserveTarget(stream, cluster.process, client)
        target.warm_up()
        yield target


def run_on_llm(llm: LLM, workload: Workload, adapters: Sequence[str] = ("",)) -> int:
    """Runs a workload greedily, and returns the number of output tokens.

    The requests cycle through `adapters`, in which "" stands for the base model.
    """
    jobs = workload.jobs
    prompts = [job.prompt for job in jobs]
    params = [
        SamplingParams(temperature=0, max_tokens=job.output_tokens, ignore_eos=True) for job in jobs
    ]
    models = list(islice(cycle(adapters), len(jobs)))
    answers = llm.generate(prompts, params, use_tqdm=False, model=models)
    assert [len(answer.token_ids) for answer in answers] == [job.output_tokens for job in jobs]
    return workload.output_tokens


def workload_rounds(name: str, num_rounds: int) -> list[Workload]:
    """Returns a standard workload for each round: the same lengths, with different token ids."""
    return [SHAPES[name].make_workload(seed) for seed in range(num_rounds)]
