"""Measures how many tokens one router can relay to 256 streams, over gRPC and over HTTP.

A simulated worker makes the tokens.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import closing
from itertools import pairwise

import psutil

from benchmarks.support.light_clients import Messages, grpc_messages, http_messages
from benchmarks.support.simulated_cluster import SimulatedCluster
from nanoserve.protos.worker_pb2 import Capabilities

_NUM_STREAMS = 256
_WORKER_LIMITS = Capabilities(
    block_size=256,
    num_blocks=32 * _NUM_STREAMS,
    max_seq_len=8192,
    max_num_seqs=_NUM_STREAMS,
    max_num_batched_tokens=8192,
)


def measure(
    messages: Messages, router: psutil.Process, warm_up_seconds: float, seconds: float
) -> str:
    start = time.perf_counter() + warm_up_seconds
    arrival_times: dict[int, list[float]] = defaultdict(list)  # by stream
    total_tokens = 0
    for stream_id, num_tokens in messages:
        now = time.perf_counter()
        if now > start + seconds:
            break
        if now > start:
            if not arrival_times:
                router.cpu_percent()  # The next call reports the use since this one.
            arrival_times[stream_id].append(now)
            total_tokens += num_tokens
    router_cpu_percent = router.cpu_percent()
    assert len(arrival_times) == _NUM_STREAMS, "some streams received nothing"

    num_messages = 0
    gaps_ms = []
    for times in arrival_times.values():
        num_messages += len(times)
        gaps_ms += [1000 * (later - earlier) for earlier, later in pairwise(times)]
    return (
        f"{total_tokens / seconds:,.0f} tokens/s in {num_messages / seconds:,.0f} messages/s;"
        f" gap median {statistics.median(gaps_ms):.1f} ms,"
        f" p99 {statistics.quantiles(gaps_ms, n=100)[-1]:.1f} ms;"
        f" router at {router_cpu_percent:.0f}% of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens-per-second", type=float, default=40_000, help="that the worker offers"
    )
    parser.add_argument("--seconds", type=float, default=10, help="that each round is measured")
    parser.add_argument("--warm-up-seconds", type=float, default=3, help="before each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with SimulatedCluster() as cluster:
        step_seconds = _NUM_STREAMS / arguments.tokens_per_second
        cluster.add_replica(step_seconds, _WORKER_LIMITS)
        router = cluster.add_router()
        for _ in range(arguments.rounds):
            clients = {
                "gRPC": grpc_messages(router.grpc_address, _NUM_STREAMS),
                "HTTP": http_messages(router.http_address, _NUM_STREAMS),
            }
            for name, messages in clients.items():
                with closing(messages):
                    figures = measure(
                        messages, router.process, arguments.warm_up_seconds, arguments.seconds
                    )
                print(f"{name}: {figures}", flush=True)
                time.sleep(1)  # The router needs a moment to cancel the streams.


if __name__ == "__main__":
    main()
