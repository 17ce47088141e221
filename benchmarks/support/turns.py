"""Compares programs on a machine whose speed drifts, by running them in short turns.

All but one are suspended at any moment, and each is charged only for its own turns. A slow minute
so slows them alike, where whole runs one after the other would differ by 20%.
"""

import math
import signal
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import psutil

_TURN_SECONDS = 0.25  # long beside the few milliseconds in which caches fill again
_ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP
# Student's t for 95%, by degrees of freedom; the last is a little wide for more.
_T = 12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23

# A process, whose children count too, and a call that returns when that has done the work.
# A program whose process is unknown has one turn, as long as it needs.
Side = tuple[psutil.Process | None, Callable[[], object]]


def seconds_in_turns(sides: Sequence[Side]) -> list[float]:
    trees = [[top, *top.children(recursive=True)] if top else [] for top, _ in sides]
    seconds, calls = [0.0] * len(sides), dict[int, Future]()
    # The long turns come first, while no other side has a call open that could time out.
    waiting = sorted(range(len(sides)), key=lambda number: bool(trees[number]))

    # These would end us without running `finally`, and leave servers suspended.
    handlers = {n: signal.signal(n, signal.default_int_handler) for n in _ENDING_SIGNALS}

    def apply(action: Callable[[psutil.Process], None], *numbers: int) -> None:
        for process in (process for number in numbers for process in trees[number]):
            with suppress(psutil.NoSuchProcess):
                action(process)

    pool = ThreadPoolExecutor(len(sides))
    try:
        apply(psutil.Process.suspend, *waiting)
        while waiting:
            number, start = waiting.pop(0), time.perf_counter()
            apply(psutil.Process.resume, number)
            call = calls[number] = calls.get(number) or pool.submit(sides[number][1])
            wait([call], _TURN_SECONDS if trees[number] and waiting else None)
            apply(psutil.Process.suspend, number)
            seconds[number] += time.perf_counter() - start
            if call.done():
                call.result()
            else:
                waiting.append(number)
    finally:
        apply(psutil.Process.resume, *range(len(sides)))
        for number, handler in handlers.items():
            signal.signal(number, handler)
        pool.shutdown(wait=False)  # a failure is reported now, not when the others have finished
    return seconds


def spread(values: Sequence[float], form: str = ".1f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(tops: Sequence[float], bottoms: Sequence[float], form: str = ".2f") -> str:
    """The geometric mean of the pairs' ratios, with its 95% confidence interval."""
    logs = [math.log(top / bottom) for top, bottom in zip(tops, bottoms, strict=True)]
    mean = statistics.fmean(logs)
    if len(logs) == 1:
        return f"{math.exp(mean):{form}}"
    error = _T[min(len(logs) - 2, len(_T) - 1)] * statistics.stdev(logs) / math.sqrt(len(logs))
    middle, low, high = (math.exp(mean + each) for each in (0, -error, error))
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"
