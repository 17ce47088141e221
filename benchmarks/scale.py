"""Measures what a request costs as the load grows tenfold, and what a bad client costs others."""

import argparse
import asyncio
import statistics
import time
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import grpc
import psutil

from benchmarks.support.cluster import Cluster
from benchmarks.support.models import SMALL_MODEL, TINY_MODEL
from benchmarks.support.targets import NO_SPECULATION
from nanoserve.protos.inference_pb2 import GenerateRequest, SamplingParams, TokenIds
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

# The limits are so high that no request is refused, and that a suspended worker is not replaced.
_COST_RUN_FLAGS = (
    *("--load-format", "dummy", "--max-num-batched-tokens", 2048),
    *("--max-streams", 20_000, "--max-waiting", 20_000, "--heartbeat-timeout", 600),
)
# With these options, the server's writes stall as soon as the client stops reading.
_SMALL_WINDOW = [("grpc.http2.lookahead_bytes", 64), ("grpc.http2.bdp_probe", 0)]


class _ResourceUse(NamedTuple):
    """What a process has used so far."""

    cpu_seconds: float
    memory_bytes: int


async def measure_cost(name: str, num_requests: int, max_num_seqs: int, max_tokens: int) -> None:
    """Opens all the requests at once, and reports what each costs the router and the scheduler.

    The model is tiny, so that only the router's and the scheduler's work shows.
    """
    with Cluster(
        TINY_MODEL, *NO_SPECULATION, *_COST_RUN_FLAGS, "--max-num-seqs", max_num_seqs
    ) as cluster:
        services = cluster.services()
        async with grpc.aio.insecure_channel(cluster.address) as channel:
            stub = InferenceServiceStub(channel)

            async def count_tokens() -> int:
                call = stub.GenerateStream(_request(max_tokens))
                return sum([len(message.delta.token_ids) async for message in call])

            await count_tokens()  # The first request warms the services up.
            before = {each: _resource_use(services[each]) for each in ("router", "scheduler")}
            start = time.perf_counter()
            calls = asyncio.gather(*(count_tokens() for _ in range(num_requests)))
            # The worker is held back, so that no request ends before the last one is open.
            services["worker 0"].suspend()
            while (await asyncio.to_thread(cluster.status)).open_streams < num_requests:
                await asyncio.sleep(0.05)
            services["worker 0"].resume()
            token_counts = await calls
            assert sum(token_counts) == num_requests * max_tokens
        seconds = time.perf_counter() - start

        costs = []
        for service, old in before.items():
            new = _resource_use(services[service])
            cpu_ms = 1000 * (new.cpu_seconds - old.cpu_seconds) / num_requests
            kibibytes = (new.memory_bytes - old.memory_bytes) / 1024 / num_requests
            costs.append(f"the {service} {cpu_ms:.2f} ms and {kibibytes:.1f} KiB")
    print(f"{num_requests:,} {name}: {seconds:.1f} s; each costs {', '.join(costs)}", flush=True)


async def measure_neighbours(address: str, num_rounds: int) -> None:
    """Reports the gaps between one stream's tokens beside each kind of neighbouring client."""
    neighbours = {
        "does nothing": _do_nothing,
        "sends megabytes": _send_megabytes,
        "reads": _read_stream,
        "never reads": _never_read_stream,
    }
    gaps_ms: dict[str, list[float]] = {name: [] for name in neighbours}
    async with (
        grpc.aio.insecure_channel(address) as channel,
        grpc.aio.insecure_channel(address, _SMALL_WINDOW) as slow_channel,
    ):
        stub = InferenceServiceStub(channel)
        for _ in range(num_rounds):
            for name, neighbour in neighbours.items():
                # Only the neighbours that receive a stream need the small window.
                own_channel = channel if neighbour is _send_megabytes else slow_channel
                task = asyncio.create_task(neighbour(own_channel))
                times = [time.perf_counter() async for _ in stub.GenerateStream(_request(200))]
                gaps_ms[name] += [1000 * (later - earlier) for earlier, later in pairwise(times)]
                task.cancel()
                await asyncio.sleep(1)  # The server needs a moment to drop the neighbour's work.
    for name, gaps in gaps_ms.items():
        mean = statistics.mean(gaps)
        p99 = statistics.quantiles(gaps, n=100)[-1]
        print(f"beside a client that {name}: mean gap {mean:.1f} ms, p99 {p99:.1f} ms")


async def _do_nothing(channel: grpc.aio.Channel) -> None:
    await asyncio.Event().wait()


async def _send_megabytes(channel: grpc.aio.Channel) -> None:
    """The server tokenizes each prompt, and then refuses it as too long."""
    stub = InferenceServiceStub(channel)
    request = GenerateRequest(prompt="A megabyte of words. " * 50_000)
    while True:
        with suppress(grpc.aio.AioRpcError):
            await stub.Generate(request)


async def _read_stream(channel: grpc.aio.Channel) -> None:
    async for _ in InferenceServiceStub(channel).GenerateStream(_request(2000)):
        pass


async def _never_read_stream(channel: grpc.aio.Channel) -> None:
    call = InferenceServiceStub(channel).GenerateStream(_request(2000))
    try:
        await asyncio.Event().wait()
    finally:
        call.cancel()


def _request(max_tokens: int) -> GenerateRequest:
    sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    return GenerateRequest(token_ids=TokenIds(ids=[5] * 15), sampling=sampling)


def _resource_use(process: psutil.Process) -> _ResourceUse:
    cpu_times = process.cpu_times()
    return _ResourceUse(cpu_times.user + cpu_times.system, process.memory_info().rss)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--waiting",
        type=int,
        nargs="*",
        default=[1000, 10_000],
        help="numbers of short requests, of which 32 run at once",
    )
    parser.add_argument(
        "--streams",
        type=int,
        nargs="*",
        default=[100, 1000],
        help="numbers of long requests, of which up to 1,000 run at once",
    )
    parser.add_argument("--model", default=SMALL_MODEL, help="for the runs beside other clients")
    parser.add_argument("--rounds", type=int, default=4, help="of the runs beside other clients")
    arguments = parser.parse_args()
    for num_requests in arguments.waiting:
        await measure_cost("waiting", num_requests, max_num_seqs=32, max_tokens=8)
    for num_requests in arguments.streams:
        await measure_cost("streams", num_requests, max_num_seqs=1000, max_tokens=200)
    with Cluster(arguments.model, *NO_SPECULATION) as cluster:
        await measure_neighbours(cluster.address, arguments.rounds)


if __name__ == "__main__":
    asyncio.run(main())
