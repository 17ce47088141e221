"""The ways in which a key loads the server. `make_noise` runs in a process of its own."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from benchmarks.neighbours.calls import ANSWERED, Reply, call, encode_post, random_text

# A client that is refused waits this long before it tries again.
_RETRY_SECONDS = 0.1


@dataclass
class Tally:
    """What one key sent and got."""

    port: int
    rates_from: float  # the time at which the load has ramped up
    replies: list[Reply] = field(default_factory=list)
    num_sent: int = 0
    num_tokens_lately: int = 0  # of the calls that ended after `rates_from`

    async def send(self, request: bytes, reads_answer: bool = True) -> Reply:
        self.num_sent += 1
        reply = await call(self.port, request, reads_answer)
        self.replies.append(reply)
        if time.monotonic() > self.rates_from:
            self.num_tokens_lately += reply.num_tokens
        return reply


class Noise(Protocol):
    """A load, which goes on until it is cancelled."""

    async def run(self, tally: Tally) -> None: ...


@dataclass(frozen=True)
class Repeated:
    """Each client sends the requests in turn, and waits for each reply."""

    requests: Sequence[bytes]
    num_clients: int = 1

    async def run(self, tally: Tally) -> None:
        async def send_in_turn() -> None:
            for request in itertools.cycle(self.requests):
                reply = await tally.send(request)
                if reply.outcome != ANSWERED:
                    await asyncio.sleep(_RETRY_SECONDS)

        await asyncio.gather(*(send_in_turn() for _ in range(self.num_clients)))


@dataclass(frozen=True)
class Held:
    """Opens connections, sends the same bytes on each, and reads no answer."""

    request: bytes
    num_connections: int
    seconds_apart: float = 0

    async def run(self, tally: Tally) -> None:
        async with asyncio.TaskGroup() as calls:
            for _ in range(self.num_connections):
                calls.create_task(tally.send(self.request, reads_answer=False))
                await asyncio.sleep(self.seconds_apart)


@dataclass(frozen=True)
class Ordinary:
    """Ordinary work: random prompts, and answers of 0.5 to 1.5 times `output_tokens`."""

    key: str
    prompt_tokens: int
    output_tokens: int

    @property
    def num_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def request(self, num_prompts: int) -> bytes:
        body = {
            "prompt": [random_text(self.prompt_tokens) for _ in range(num_prompts)],
            "max_tokens": round(self.output_tokens * random.uniform(0.5, 1.5)),
            "ignore_eos": True,
        }
        return encode_post(self.key, "/v1/completions", body)


@dataclass(frozen=True)
class Steady:
    """Keeps a fixed number of ordinary sequences open."""

    work: Ordinary
    num_sequences: int
    # With several prompts in a call, the load needs fewer than 256 connections.
    prompts_per_call: int = 4

    async def run(self, tally: Tally) -> None:
        async def send_in_a_loop() -> None:
            while True:
                reply = await tally.send(self.work.request(self.prompts_per_call))
                if reply.outcome != ANSWERED:
                    await asyncio.sleep(_RETRY_SECONDS)

        num_clients = self.num_sequences // self.prompts_per_call
        await asyncio.gather(*(send_in_a_loop() for _ in range(num_clients)))


@dataclass(frozen=True)
class Flood:
    """Sends ordinary requests as Poisson arrivals, however many are open or were refused."""

    work: Ordinary
    tokens_per_second: float

    async def run(self, tally: Tally) -> None:
        rate = self.tokens_per_second / self.work.num_tokens
        async with asyncio.TaskGroup() as calls:
            due = time.monotonic()
            while True:
                due += random.expovariate(rate)
                if due > time.monotonic():
                    await asyncio.sleep(due - time.monotonic())
                calls.create_task(tally.send(self.work.request(1)))


def make_noise(port: int, loads: Sequence[Noise], rates_from: float, until: float) -> list[Tally]:
    """Runs the loads together. The times are of `time.monotonic`, which processes share."""
    tallies = [Tally(port, rates_from) for _ in loads]

    async def run_all() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                pairs = zip(loads, tallies, strict=True)
                await asyncio.gather(*(load.run(tally) for load, tally in pairs))

    asyncio.run(run_all())
    return tallies
