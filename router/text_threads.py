"""Keeps large requests' text work from slowing the streams, or the small requests behind them."""

import asyncio
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nanoserve.common.cluster.network import MAX_REQUEST_BYTES
from nanoserve.common.errors import overloaded

LIGHT_BYTES = 4096  # about a millisecond of tokenizing
_MAX_QUEUED_BYTES = 4 * MAX_REQUEST_BYTES
_LARGE_BYTES = 256 << 10
_LARGE_NICENESS = 10

Result = TypeVar("Result")


class _Lane:
    """One thread. Work waits outside its executor, where a cancelled call leaves nothing behind."""

    def __init__(self, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, name, initializer)
        self._turn = asyncio.Lock()
        self._queued_bytes: Counter[str] = Counter()  # by tenant

    async def run(self, size: int, work: Callable[[], Result], tenant: str) -> Result:
        if self._queued_bytes[tenant] + size > _MAX_QUEUED_BYTES:
            raise overloaded("too much text is waiting to be tokenized")
        self._queued_bytes[tenant] += size
        try:
            await self._turn.acquire()
            running = asyncio.wrap_future(self._thread.submit(work))
            running.add_done_callback(lambda _: self._turn.release())
            return await asyncio.shield(running)
        finally:
            self._queued_bytes[tenant] -= size


class HeavyWork:
    def __init__(self) -> None:
        # Otherwise the tokenizer hands its work to threads of its own, on every core.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._medium, self._large = _Lane("medium"), _Lane("large", _give_way)

    async def run(self, size: int, work: Callable[[], Result], tenant: str = "") -> Result:
        if size <= LIGHT_BYTES:
            return work()
        return await (self._large if size > _LARGE_BYTES else self._medium).run(size, work, tenant)


def _give_way() -> None:
    if sys.platform == "linux":  # elsewhere, a priority is the whole process's
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(_LARGE_NICENESS, os.nice(0)))
