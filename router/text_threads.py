"""Moves text work off the event loop, where it would stall every open stream.

Small, medium and large requests each have a pool of threads, so that a large one does not hold up
smaller ones, and so do replies. A key uses one thread of each pool at a time, and keys take turns.
"""

import asyncio
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import overloaded

MAX_SMALL_BYTES = 4096  # about a millisecond of tokenizing
_MAX_MEDIUM_BYTES = 256 << 10
_MAX_QUEUED_BYTES = 4 * MAX_REQUEST_BYTES  # for each key and pool
_NUM_THREADS = 8
_NUM_LARGE_THREADS = 3  # One of these may need 100 MiB.
# The loop waits this long for a busy thread's GIL after every system call. The default is 5 ms.
_GIL_SWITCH_SECONDS = 0.0002

Result = TypeVar("Result")


class TextThreads:
    """Runs a piece of text work inline or on a thread, depending on its size."""

    def __init__(self) -> None:
        # Otherwise the tokenizer hands its work to threads of its own, on every core.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        self._small = _FairPool("small", _NUM_THREADS)
        self._medium = _FairPool("medium", _NUM_THREADS)
        self._large = _FairPool("large", _NUM_LARGE_THREADS)
        self._replies = _FairPool("replies", _NUM_THREADS)

    async def run(
        self,
        num_bytes: int,
        work: Callable[[], Result],
        tenant: str = "",
        may_be_slow: bool = False,
    ) -> Result:
        """`may_be_slow` sends the work to a thread however small its input is."""
        if num_bytes > MAX_SMALL_BYTES:
            pool = self._medium if num_bytes <= _MAX_MEDIUM_BYTES else self._large
            return await pool.run(num_bytes, work, tenant)
        if may_be_slow:
            # It counts for some bytes, so that the limit on the queue applies to it.
            return await self._small.run(MAX_SMALL_BYTES, work, tenant)
        return work()

    async def write_reply(self, work: Callable[[], Result], tenant: str) -> Result:
        """Builds a large reply, or a part of one. The call has run, so this is never refused."""
        return await self._replies.run(0, work, tenant)


@dataclass
class _KeyQueue:
    """One key's work in one pool. Only the holder of `turn` runs, or waits for a thread."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    num_bytes: int = 0


class _FairPool:
    """Threads that keys get in rotation, because asyncio's locks are first come, first served.

    Work waits on those locks and not in the executor's own queue, which would keep a cancelled
    call's text in memory until its turn came.
    """

    def __init__(self, name: str, num_threads: int) -> None:
        # Their priority stays, because on a busy host a lowered thread would sit on the GIL.
        self._executor = ThreadPoolExecutor(num_threads, name)
        self._free_threads = asyncio.Semaphore(num_threads)
        self._queues: defaultdict[str, _KeyQueue] = defaultdict(_KeyQueue)

    async def run(self, num_bytes: int, work: Callable[[], Result], tenant: str) -> Result:
        queue = self._queues[tenant]
        if queue.num_bytes + num_bytes > _MAX_QUEUED_BYTES:
            raise overloaded("too much text is waiting to be tokenized")
        queue.num_bytes += num_bytes
        try:
            await self._wait_for_thread(queue)
            # The future has no name here. An error's traceback would form a cycle with it, and
            # keep a refused call's text in memory until the garbage collector ran.
            return await asyncio.shield(self._start(work, queue))
        finally:
            queue.num_bytes -= num_bytes

    async def _wait_for_thread(self, queue: _KeyQueue) -> None:
        await queue.turn.acquire()
        try:
            await self._free_threads.acquire()
        except asyncio.CancelledError:
            queue.turn.release()
            raise

    def _start(self, work: Callable[[], Result], queue: _KeyQueue) -> asyncio.Future[Result]:
        """A thread cannot be interrupted, so even a cancelled call's work keeps the locks."""

        def release(_: object) -> None:
            self._free_threads.release()
            queue.turn.release()

        future = asyncio.wrap_future(self._executor.submit(work))
        future.add_done_callback(release)
        return future
