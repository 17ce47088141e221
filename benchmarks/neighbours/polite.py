"""The polite key: one stream that is always open, and short requests at a fixed rate."""

import asyncio
import bisect
import itertools
import math
import re
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.neighbours.calls import encode_post, random_text, read_status, sent
from benchmarks.neighbours.server import POLITE_KEY

_REQUESTS_PER_SECOND = 20
_QUANTILE = 0.95
# After the last request is sent, those that are open get this long to have their first token.
GRACE_SECONDS = 0.5
# A token that is only a part of a character has no text, so the ids are asked for.
_STREAMED = {"stream": True, "return_token_ids": True}
_TOKEN_IDS = re.compile(rb'"token_ids":\[\d')


class Delay(NamedTuple):
    """The statistic of some waits, and the longest of them, in seconds."""

    p95: float
    longest: float


@dataclass
class PoliteKey:
    """Measures what a well-behaved key sees. A wait that never ends counts as far as it went."""

    port: int
    first_token_waits: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    num_failures: int = 0

    async def measure(self, seconds: float) -> None:
        """Sends each request when it is due, so a stall delays all those that it overlaps."""
        start = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds + GRACE_SECONDS), asyncio.TaskGroup() as calls:
                calls.create_task(self._stream_until(start + seconds))
                for index in range(math.ceil(seconds * _REQUESTS_PER_SECOND)):
                    due = start + index / _REQUESTS_PER_SECOND
                    await asyncio.sleep(due - time.monotonic())
                    calls.create_task(self._send(_short_request(index), due))

    @property
    def first_token(self) -> Delay:
        return delay_of(self.first_token_waits)

    @property
    def gap(self) -> Delay:
        """Each gap weighs as much as it is long, or one stall would hide among many short gaps."""
        return delay_of(self.gaps, weights=self.gaps)

    async def _send(self, request: bytes, due: float) -> None:
        async with aclosing(self._chunks(request)) as chunks:
            try:
                await anext(chunks, None)
            finally:
                self.first_token_waits.append(time.monotonic() - due)
            async for _ in chunks:
                pass

    async def _stream_until(self, end: float) -> None:
        """The wait for an answer's first token counts as a gap only if no token comes at all."""
        last_at = time.monotonic()
        try:
            while time.monotonic() < end:
                body = {"prompt": random_text(32), "max_tokens": 1000, "ignore_eos": True}
                request = encode_post(POLITE_KEY, "/v1/completions", body | _STREAMED)
                is_first = True
                async with aclosing(self._chunks(request)) as chunks:
                    async for arrived_at in chunks:
                        if not is_first:
                            self.gaps.append(arrived_at - last_at)
                        is_first = False
                        last_at = arrived_at
                        if arrived_at > end:
                            break
                await asyncio.sleep(1 / _REQUESTS_PER_SECOND if is_first else 0)
        finally:
            self.gaps.append(time.monotonic() - last_at)

    async def _chunks(self, request: bytes) -> AsyncGenerator[float, None]:
        """Yields the time of each event that has tokens. A stream that fails is counted."""
        has_failed = False
        try:
            async with sent(self.port, request) as (reader, _):
                has_failed = await read_status(reader) != "200"
                async for line in reader:
                    has_failed |= line.startswith(b'data: {"error"')
                    if _TOKEN_IDS.search(line):
                        yield time.monotonic()
        except ConnectionError:
            has_failed = True
        self.num_failures += has_failed


def _short_request(index: int) -> bytes:
    """Takes turns among a completion, a chat and a grammar, because each has a path of its own."""
    text = random_text(32)
    bodies: list[tuple[str, dict[str, object]]] = [
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
        ("/v1/completions", {"prompt": text, "guided_choice": ["yes", "no"]}),
    ]
    path, body = bodies[index % len(bodies)]
    return encode_post(POLITE_KEY, path, body | {"max_tokens": 4} | _STREAMED)


def delay_of(waits: Sequence[float], weights: Sequence[float] | None = None) -> Delay:
    """Does not interpolate, so the percentile is a time that was really measured."""
    ordered = sorted(zip(waits, weights or [1] * len(waits), strict=True))
    totals = list(itertools.accumulate(weight for _, weight in ordered))
    index = bisect.bisect_left(totals, _QUANTILE * totals[-1])
    return Delay(ordered[index][0], ordered[-1][0])
