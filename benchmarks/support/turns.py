"""Times several programs on a machine whose speed drifts, by running them in short turns.

At any moment all the programs but one are suspended, and each is charged only for its own turns.
A slow minute therefore slows them all alike. Whole runs, one after the other, would differ by 20%.
"""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

# A turn is long compared with the few milliseconds that the CPU's caches take to fill again.
_TURN_SECONDS = 0.25


class TimedCall(NamedTuple):
    """A piece of work to time, and the process that does it."""

    # It is suspended between turns, with its children. With None, the call has one long turn.
    process: psutil.Process | None
    call: Callable[[], object]  # returns when the work is done


def seconds_in_turns(calls: Sequence[TimedCall]) -> list[float]:
    """Makes each call once, and returns the seconds that each one's turns took."""
    trees = [_process_tree(each.process) for each in calls]
    seconds = [0.0] * len(calls)
    unfinished: deque[int] = deque()
    futures: dict[int, Future[object]] = {}

    with _suspended(trees), _threads(len(calls)) as threads:
        # The long turns come first, while no other program has a request open that could time out.
        for index, (process, call) in enumerate(calls):
            if process:
                unfinished.append(index)
                continue
            start = time.perf_counter()
            call()
            seconds[index] = time.perf_counter() - start

        while unfinished:
            index = unfinished.popleft()
            start = time.perf_counter()
            _send_signal(trees[index], signal.SIGCONT)
            if index not in futures:
                futures[index] = threads.submit(calls[index].call)
            wait([futures[index]], _TURN_SECONDS if unfinished else None)
            _send_signal(trees[index], signal.SIGSTOP)
            seconds[index] += time.perf_counter() - start
            if futures[index].done():
                futures[index].result()  # This raises the call's error, if it had one.
            else:
                unfinished.append(index)
    return seconds


def _process_tree(process: psutil.Process | None) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)] if process else []


def _send_signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def _suspended(trees: Sequence[list[psutil.Process]]) -> Iterator[None]:
    """Suspends the processes, and resumes them all however the block ends."""
    # By default these signals end Python without running `finally`. Here they act like Ctrl-C.
    old_handlers = {}
    for number in signal.SIGTERM, signal.SIGHUP:
        old_handlers[number] = signal.signal(number, signal.default_int_handler)
    processes = [process for tree in trees for process in tree]
    try:
        _send_signal(processes, signal.SIGSTOP)
        yield
    finally:
        _send_signal(processes, signal.SIGCONT)
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Gives a pool that is not waited for, so that one call's failure is reported at once."""
    threads = ThreadPoolExecutor(count)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False)
