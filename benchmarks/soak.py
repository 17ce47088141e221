"""Offers a cluster twice its capacity for a long time. Its memory and throughput must hold steady.

The KV cache has a fixed size, and clients cancel at random. The machine's speed drifts, so the
peak throughput without overload is measured before and after each period of overload.
"""

import argparse
import asyncio
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable
from typing import NamedTuple

import grpc

from benchmarks.support.cluster import MIB, Cluster
from benchmarks.support.models import SMALL_MODEL
from benchmarks.support.targets import NO_SPECULATION
from nanoserve.protos.inference_pb2 import GenerateRequest, SamplingParams, TokenIds
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

_MAX_NUM_SEQS = 32
_CANCELLED_SHARE = 0.2


class ServedRates(NamedTuple):
    """What the cluster served in a second."""

    tokens: float
    requests: float


class SoakTraffic:
    """Sends random requests, and counts their tokens and the ways in which they end."""

    def __init__(self, channel: grpc.aio.Channel, ramp_seconds: float) -> None:
        self.counts: Counter[str] = Counter()
        self._stub = InferenceServiceStub(channel)
        self._rng = random.Random(0)
        self._ramp_seconds = ramp_seconds

    async def measure_peak(self, seconds: float) -> ServedRates:
        """Keeps the batch exactly full, so that no request has to wait."""

        async def send_in_a_loop() -> None:
            while True:
                await self._send_request()

        clients = asyncio.gather(*(send_in_a_loop() for _ in range(_MAX_NUM_SEQS)))
        return await self._measure(clients, seconds)

    async def measure_at_rate(self, requests_per_second: float, seconds: float) -> ServedRates:
        """Sends Poisson arrivals, however many requests are still open."""

        async def send_arrivals() -> None:
            async with asyncio.TaskGroup() as calls:
                due = time.monotonic()
                while True:
                    due += self._rng.expovariate(requests_per_second)
                    await asyncio.sleep(due - time.monotonic())
                    calls.create_task(self._send_request())

        return await self._measure(send_arrivals(), seconds)

    async def _measure(self, load: Awaitable[object], seconds: float) -> ServedRates:
        task = asyncio.ensure_future(load)
        await asyncio.sleep(self._ramp_seconds)
        counts_before = self.counts.copy()
        await asyncio.sleep(seconds)
        served = self.counts - counts_before
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        num_requests = served["finished"] + served["cancelled"]
        return ServedRates(served["tokens"] / seconds, num_requests / seconds)

    async def _send_request(self) -> None:
        prompt = self._rng.choices(range(100, 10_000), k=self._rng.randint(16, 96))
        max_tokens = self._rng.randint(16, 96)
        cancel_after = math.inf
        if self._rng.random() < _CANCELLED_SHARE:
            cancel_after = self._rng.randint(1, max_tokens)
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        request = GenerateRequest(token_ids=TokenIds(ids=prompt), sampling=sampling)

        call = self._stub.GenerateStream(request)
        outcome = "finished"
        num_received = 0
        try:
            async for message in call:
                self.counts["tokens"] += len(message.delta.token_ids)
                num_received += len(message.delta.token_ids)
                if num_received >= cancel_after:
                    outcome = "cancelled"
                    break
        except grpc.aio.AioRpcError as error:
            outcome = error.code().name
        finally:
            call.cancel()
        self.counts[outcome] += 1


async def soak(cluster: Cluster, minutes: float, num_periods: int, ramp_seconds: float) -> None:
    overload_seconds = minutes * 60 / num_periods
    peak_seconds = overload_seconds / 12
    shares_of_peak = []
    async with grpc.aio.insecure_channel(cluster.address) as channel:
        traffic = SoakTraffic(channel, ramp_seconds)
        peak_before = await traffic.measure_peak(peak_seconds)
        for _ in range(num_periods):
            if not peak_before.requests:
                raise SystemExit("no request ended while the peak was measured; raise --minutes")
            overloaded = await traffic.measure_at_rate(2 * peak_before.requests, overload_seconds)
            peak_after = await traffic.measure_peak(peak_seconds)
            share = overloaded.tokens / statistics.mean([peak_before.tokens, peak_after.tokens])
            shares_of_peak.append(share)
            peak_before = peak_after
            print(
                f"{overloaded.tokens:.0f} tokens/s, {share:.0%} of the peak;"
                f" MiB: {_describe_memory(cluster)}",
                flush=True,
            )
    print(f"{statistics.mean(shares_of_peak):.0%} of the peak in all; {dict(traffic.counts)}")


def _describe_memory(cluster: Cluster) -> str:
    processes = {"supervisor": cluster.process, **cluster.services()}
    sizes = [f"{name} {process.memory_info().rss / MIB:.1f}" for name, process in processes.items()]
    return ", ".join(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--minutes", type=float, default=20, help="of overload, in all")
    parser.add_argument("--periods", type=int, default=5, help="that the overload is split into")
    parser.add_argument(
        "--ramp-seconds", type=float, default=4, help="that each load runs before it is measured"
    )
    arguments = parser.parse_args()
    queue_sizes = "--max-num-seqs", _MAX_NUM_SEQS, "--max-waiting", 2 * _MAX_NUM_SEQS
    with Cluster(
        arguments.model, *NO_SPECULATION, *queue_sizes, "--num-kvcache-blocks", 256
    ) as cluster:
        asyncio.run(soak(cluster, arguments.minutes, arguments.periods, arguments.ramp_seconds))
        print(f"{cluster.leaked_blocks()} blocks leaked; {len(cluster.log)} lines logged")


if __name__ == "__main__":
    main()
