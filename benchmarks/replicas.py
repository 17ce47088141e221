"""Measures prefix-aware routing: multi-turn chats over eight replicas, behind two routers.

The baseline is one replica whose KV cache is as large as all eight together.
"""

import argparse
import asyncio
import random
import urllib.request
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support.simulated_cluster import SimulatedCluster
from nanoserve import AsyncClient, SamplingParams
from nanoserve.protos.worker_pb2 import Capabilities

_NUM_ROUTERS = 2
_NUM_SYSTEM_MESSAGES = 4
_MEAN_SECONDS_BETWEEN_TURNS = 0.3
_BLOCK_SIZE = 16
_KV_TOKENS_PER_USER = 4096  # enough for about three whole chats
_LOAD_METRICS = "nanoserve_requests_running", "nanoserve_requests_waiting"
_WORDS = "the of and to in is that for it as with was on be by at this not are from or have"


@dataclass
class RoutingTotals:
    """How well the prefix caches were used in one run, and how evenly the replicas were loaded."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    # Each replica's running and waiting requests, summed over all the readings.
    loads: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def busiest_over_mean(self) -> float:
        mean_load = sum(self.loads.values()) / len(self.loads)
        return max(self.loads.values()) / mean_load


async def measure(
    num_replicas: int, num_users: int, num_chats: int, step_seconds: float
) -> RoutingTotals:
    totals = RoutingTotals()
    limits = Capabilities(
        block_size=_BLOCK_SIZE,
        num_blocks=num_users * _KV_TOKENS_PER_USER // _BLOCK_SIZE // num_replicas,
        max_seq_len=4096,
        max_num_seqs=num_users,
        max_num_batched_tokens=8192,
    )
    with SimulatedCluster() as cluster:
        for _ in range(num_replicas):
            cluster.add_replica(step_seconds, limits)
        routers = [cluster.add_router() for _ in range(_NUM_ROUTERS)]
        for router in routers:
            while len(_read_loads(router.http_address)) < num_replicas:
                await asyncio.sleep(0.1)
        clients = [AsyncClient(router.grpc_address) for router in routers]
        chat_numbers = iter(range(num_chats))  # The users share it, so each chat runs once.

        async def run_user() -> None:
            for chat_number in chat_numbers:
                await _run_chat(chat_number, clients, totals)

        users = asyncio.gather(*(run_user() for _ in range(num_users)))
        while not users.done():
            loads = await asyncio.to_thread(_read_loads, routers[0].http_address)
            for replica, load in loads.items():
                totals.loads[replica] += load
            await asyncio.sleep(0.2)
        await users
        for client in clients:
            await client.close()
    return totals


async def _run_chat(chat_number: int, clients: list[AsyncClient], totals: RoutingTotals) -> None:
    """Sends a shared system message and 3 to 10 turns. Each turn goes to a random router."""
    system_rng = random.Random(chat_number % _NUM_SYSTEM_MESSAGES)
    messages = [{"role": "system", "content": _random_text(system_rng, 100, 200)}]
    rng = random.Random(chat_number)
    for _ in range(rng.randint(3, 10)):
        messages.append({"role": "user", "content": _random_text(rng, 20, 200)})
        params = SamplingParams(max_tokens=rng.randint(4, 16), ignore_eos=True)
        answer = await rng.choice(clients).generate(messages, params)
        messages.append({"role": "assistant", "content": answer.text})
        assert answer.usage
        totals.prompt_tokens += answer.usage.prompt_tokens
        totals.cached_tokens += answer.usage.cached_tokens
        await asyncio.sleep(rng.expovariate(1 / _MEAN_SECONDS_BETWEEN_TURNS))


def _random_text(rng: random.Random, min_words: int, max_words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=rng.randint(min_words, max_words)))


def _read_loads(http_address: str) -> dict[str, float]:
    """Returns each replica's running plus waiting requests, from a router's metrics."""
    with urllib.request.urlopen(f"http://{http_address}/metrics") as response:
        metrics = response.read().decode()
    loads: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(metrics):
        if family.name in _LOAD_METRICS:
            for sample in family.samples:
                loads[sample.labels["replica"]] += sample.value
    return loads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[64, 192], help="chats at once")
    parser.add_argument("--chats-per-user", type=int, default=4)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument(
        "--step-seconds",
        type=float,
        default=0.1,
        help="of a simulated worker; the default is slow enough for two cores to run ten services",
    )
    arguments = parser.parse_args()
    for num_users in arguments.users:
        num_chats = num_users * arguments.chats_per_user
        one = asyncio.run(measure(1, num_users, num_chats, arguments.step_seconds))
        many = asyncio.run(
            measure(arguments.replicas, num_users, num_chats, arguments.step_seconds)
        )
        print(
            f"{num_users} users, {num_chats} chats: hit rate {many.hit_rate:.1%}"
            f" against {one.hit_rate:.1%} ({many.hit_rate / one.hit_rate:.1%} of it);"
            f" the busiest replica had {many.busiest_over_mean:.2f} times the mean load",
            flush=True,
        )


if __name__ == "__main__":
    main()
