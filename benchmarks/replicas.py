"""Multi-turn chats over eight replicas and two routers, against one replica eight times as big."""

import argparse
import asyncio
import random
import urllib.request
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.simulated import SimulatedCluster
from nanoserve import AsyncClient, SamplingParams

_REPLICAS, _ROUTERS = 8, 2
_STEP_SECONDS = 0.1  # slow enough for two cores to run ten services
_TOKENS_PER_USER = 4096  # of KV cache: about three whole chats
_WORDS = "the of and to in is that for it as with was on be by at this not are from or have".split()  # noqa: SIM905


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    loads: Counter[str] = field(default_factory=Counter)  # by replica, summed over samples

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens


def _text(rng: random.Random, fewest: int, most: int) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(fewest, most)))


async def _chat(number: int, clients: list[AsyncClient], tally: Tally) -> None:
    """One of four system messages, then 3 to 10 turns, each through any router."""
    rng = random.Random(number)
    messages = [{"role": "system", "content": _text(random.Random(-(number % 4)), 100, 200)}]
    for _ in range(rng.randint(3, 10)):
        messages.append({"role": "user", "content": _text(rng, 20, 200)})
        params = SamplingParams(max_tokens=rng.randint(4, 16), ignore_eos=True)
        answer = await rng.choice(clients).generate(messages, params)
        messages.append({"role": "assistant", "content": answer.text})
        tally.prompt_tokens += answer.usage.prompt_tokens
        tally.cached_tokens += answer.usage.cached_tokens
        await asyncio.sleep(rng.expovariate(1 / 0.3))


def _read_loads(http_address: str) -> Counter[str]:
    loads: Counter[str] = Counter()
    with urllib.request.urlopen(f"http://{http_address}/metrics") as reply:
        for family in text_string_to_metric_families(reply.read().decode()):
            if family.name in ("nanoserve_requests_running", "nanoserve_requests_waiting"):
                loads.update({each.labels["replica"]: each.value for each in family.samples})
    return loads


async def _run(num_replicas: int, num_users: int, num_chats: int) -> Tally:
    tally, numbers = Tally(), iter(range(num_chats))
    sizes = {"block_size": 16, "max_seq_len": 4096, "max_num_batched_tokens": 8192}
    with SimulatedCluster() as cluster:
        for _ in range(num_replicas):
            blocks = num_users * _TOKENS_PER_USER // 16 // num_replicas
            cluster.add_replica(_STEP_SECONDS, num_blocks=blocks, max_num_seqs=num_users, **sizes)
        routers = [cluster.add_router() for _ in range(_ROUTERS)]
        while any(len(_read_loads(http)) < num_replicas for *_, http in routers):
            await asyncio.sleep(0.1)
        clients = [AsyncClient(address) for _, address, _ in routers]

        async def user() -> None:
            for number in numbers:
                await _chat(number, clients, tally)

        users = asyncio.gather(*(user() for _ in range(num_users)))
        while not users.done():
            tally.loads.update(await asyncio.to_thread(_read_loads, routers[0][2]))
            await asyncio.sleep(0.2)
        await users
        for client in clients:
            await client.close()
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[64, 192], help="chats at once")
    parser.add_argument("--chats-per-user", type=int, default=4)
    arguments = parser.parse_args()
    for users in arguments.users:
        chats = users * arguments.chats_per_user
        one, many = (asyncio.run(_run(count, users, chats)) for count in (1, _REPLICAS))
        print(
            f"{users} users, {chats} chats: hit rate {many.hit_rate:.1%} against {one.hit_rate:.1%}"
            f" ({many.hit_rate / one.hit_rate:.1%} of it); the busiest replica had"
            f" {max(many.loads.values()) * _REPLICAS / many.loads.total():.2f} times the mean load",
            flush=True,
        )


if __name__ == "__main__":
    main()
