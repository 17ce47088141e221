"""Runs a chat model and an embedding model in one server: each busy alone, and then both at once.

Two models that shared the cores without loss would have speeds that add up to 1.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.support.cluster import Cluster
from benchmarks.support.summaries import median_and_range
from nanoserve import Client, SamplingParams

TAKES_SERVER_FLAGS = True

_TEXTS = ["A cat sat on the mat, and it was in no hurry to leave. " * 6] * 16

# A load yields the number of tokens or texts that each of its replies brings, without end.
Load = Callable[[], Iterator[int]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--seconds", type=float, default=4, help="of each measurement; default: %(default)s")


def run(arguments: Namespace) -> None:
    models = [arguments.model, arguments.embedding_model]
    with Cluster(models, *arguments.server_flags) as cluster, Client(cluster.address) as client:
        loads = [partial(_chat, client), partial(_embed, client)]
        _speeds(loads, seconds=0)  # This warms both models up.
        alone = []
        shares = []
        for _ in range(arguments.rounds):
            speeds_alone = [_speeds([load], arguments.seconds)[0] for load in loads]
            together = _speeds(loads, arguments.seconds)
            alone.append(speeds_alone)
            shares.append([a / b for a, b in zip(together, speeds_alone, strict=True)])

    for index, unit in enumerate(("chat tokens/s", "embedded texts/s")):
        speed = median_and_range([each[index] for each in alone])
        share = median_and_range([each[index] for each in shares], ".2f")
        print(f"{unit}: {speed} alone; {share} times that together")
    print(f"the two shares add up to {median_and_range([sum(each) for each in shares], '.2f')}")


def _chat(client: Client) -> Iterator[int]:
    while True:
        for piece in client.stream("Once", SamplingParams(max_tokens=256, ignore_eos=True)):
            yield len(piece.token_ids)


def _embed(client: Client) -> Iterator[int]:
    while True:
        yield len(client.embed(_TEXTS))


def _speeds(loads: Sequence[Load], seconds: float) -> list[float]:
    """Runs the loads at once, and returns how much of each was done in a second."""

    def measure(load: Load) -> float:
        start = time.perf_counter()
        total = 0
        for count in load():
            total += count
            if time.perf_counter() > start + seconds:
                break
        return total / (time.perf_counter() - start)

    with ThreadPoolExecutor(len(loads)) as threads:
        return list(threads.map(measure, loads))
