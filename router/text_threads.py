"""Moves the parsing and tokenizing of large requests off the event loop.

On the loop, that work would stall every open stream. There are two threads, so that a very large
request does not hold up the medium ones behind it.
"""

import asyncio
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import overloaded

_MAX_INLINE_BYTES = 4096  # about a millisecond of tokenizing
MAX_INLINE_MESSAGES = 32  # a chat template's time can grow with the square of their number
_MAX_MEDIUM_BYTES = 256 << 10
_MAX_QUEUED_BYTES = 4 * MAX_REQUEST_BYTES  # for each tenant and thread
_LARGE_THREAD_NICENESS = 10

Result = TypeVar("Result")


class TextThreads:
    """Runs a piece of text work inline or on one of two threads, depending on its size."""

    def __init__(self) -> None:
        # Otherwise the tokenizer hands its work to threads of its own, on every core.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._medium = _QueuedThread("medium")
        self._large = _QueuedThread("large", initializer=_lower_thread_priority)

    async def run(
        self,
        num_bytes: int,
        work: Callable[[], Result],
        tenant: str = "",
        may_be_slow: bool = False,
    ) -> Result:
        """`may_be_slow` sends the work to a thread however small its input is."""
        if may_be_slow:
            # It also counts for some bytes, so that the limit on the queue applies to it.
            num_bytes += _MAX_INLINE_BYTES
        elif num_bytes <= _MAX_INLINE_BYTES:
            return work()
        thread = self._medium if num_bytes <= _MAX_MEDIUM_BYTES else self._large
        return await thread.run(num_bytes, work, tenant)


class _QueuedThread:
    """One thread with a bounded queue.

    Work waits on a lock and not in the executor's own queue, which would keep a cancelled call's
    text in memory until its turn came.
    """

    def __init__(self, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._executor = ThreadPoolExecutor(1, name, initializer)
        self._busy = asyncio.Lock()
        self._queued_bytes: Counter[str] = Counter()  # by tenant

    async def run(self, num_bytes: int, work: Callable[[], Result], tenant: str) -> Result:
        if self._queued_bytes[tenant] + num_bytes > _MAX_QUEUED_BYTES:
            raise overloaded("too much text is waiting to be tokenized")
        self._queued_bytes[tenant] += num_bytes
        try:
            await self._busy.acquire()
            # A thread cannot be interrupted, so the lock is held until the work ends, even if
            # the call is cancelled before that.
            future = asyncio.wrap_future(self._executor.submit(work))
            future.add_done_callback(lambda _: self._busy.release())
            return await asyncio.shield(future)
        finally:
            self._queued_bytes[tenant] -= num_bytes


def _lower_thread_priority() -> None:
    # On other systems, a priority applies to the whole process.
    if sys.platform == "linux":
        niceness = max(_LARGE_THREAD_NICENESS, os.nice(0))
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)
