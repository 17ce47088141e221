"""Bounds the memory of gRPC messages that are still arriving.

gRPC gives no size before a message is complete. But until we ask for a message, flow control lets
its client send only 64 KiB of it. So we ask for only a few at a time, and one that is not there
almost at once is charged as if it had the largest size.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.http_transfer import UPLOAD_TIMEOUT_SECONDS, upload_too_slow
from nanoserve.router.fair_budget import CallBuffers

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_READS_AT_ONCE = 4
# The wait is in parts, so that a busy event loop does not make a quick message look slow.
_QUICK_READ_WAITS = (0.01,) * 5


class GrpcUploads:
    """Reads the messages of gRPC calls, a few at a time for each key."""

    def __init__(self, patience_seconds: float = 2) -> None:
        """A slow message waits for room if another of its key's got some within that patience."""
        self._patience_seconds = patience_seconds
        self._turns: dict[Hashable, asyncio.Semaphore] = {}
        self._num_users: Counter[Hashable] = Counter()
        self._last_charged_at: dict[str, float] = {}  # for each key

    async def read(self, context: Context, key: str, buffers: CallBuffers) -> bytes | None:
        """Returns the call's next message, or None if the client sends no more."""
        # The calls of one connection wait for each other. So a client on a slow network, which
        # has many messages on their way, is charged for only a few and is not refused.
        connection = key, context.peer()
        try:
            async with self._turn(connection), asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                # This task is never cancelled, because gRPC frees a message only by delivering it.
                async with self._turn(key):
                    reading = asyncio.ensure_future(context.read())
                    reading.add_done_callback(_ignore_failure)
                    await self._charge_if_slow(reading, key, buffers)
                message = await asyncio.shield(reading)
        except TimeoutError:
            raise upload_too_slow() from None
        if not isinstance(message, bytes):
            return None
        buffers.keep_request(len(message))
        return message

    async def _charge_if_slow(
        self, reading: asyncio.Future[Any], key: str, buffers: CallBuffers
    ) -> None:
        """Raises OVERLOADED only if the key's room is taken by messages that have stalled."""
        while not await _ends_quickly(reading):
            now = asyncio.get_running_loop().time()
            try:
                buffers.expect_request(MAX_REQUEST_BYTES)
            except NanoserveError:
                if now > self._last_charged_at.get(key, -math.inf) + self._patience_seconds:
                    raise
            else:
                self._last_charged_at[key] = now
                return

    @asynccontextmanager
    async def _turn(self, group: Hashable) -> AsyncIterator[None]:
        if group not in self._turns:
            self._turns[group] = asyncio.Semaphore(_READS_AT_ONCE)
        self._num_users[group] += 1
        try:
            async with self._turns[group]:
                yield
        finally:
            self._num_users[group] -= 1
            if not self._num_users[group]:
                del self._num_users[group], self._turns[group]


async def _ends_quickly(reading: asyncio.Future[Any]) -> bool:
    for seconds in _QUICK_READ_WAITS:
        await asyncio.wait([reading], timeout=seconds)
        if reading.done():
            return True
    return False


def _ignore_failure(reading: asyncio.Future[Any]) -> None:
    """A read may fail after its call has ended, and asyncio would log that."""
    if not reading.cancelled():
        reading.exception()
