"""Records spans of time for a profile. While nothing is recorded, a span costs one test."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, NamedTuple

from nanoserve.common.errors import NanoserveError, Reason

Stage = Literal["tokenize", "schedule", "transport", "prefill", "decode", "sample", "detokenize"]

MAX_SPANS = 200_000  # the latest are kept: about 30,000 steps, in 50 MiB

_NOTHING = nullcontext()


class Span(NamedTuple):
    """As the message of that name in scheduler.proto, in less memory."""

    track: str
    stage: str
    start: float
    seconds: float
    sizes: Mapping[str, int] | None = None


def unix_offset() -> float:
    """Turns `time.monotonic()` into Unix time, in which hosts can be compared."""
    return time.time() - time.monotonic()


class Recorder:
    def __init__(self, is_always_on: bool = False) -> None:
        self._kept: deque[Span] | None = deque(maxlen=MAX_SPANS) if is_always_on else None
        self._recordings = [] if self._kept is None else [self._kept]
        self._offset = unix_offset()
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return bool(self._recordings)

    @property
    def kept(self) -> deque[Span]:
        """What has been recorded since the start."""
        if self._kept is None:
            raise NanoserveError(Reason.INVALID_FIELD, "nothing is recorded unless profile is set")
        return self._kept

    @contextmanager
    def recording(self) -> Iterator[deque[Span]]:
        spans: deque[Span] = deque(maxlen=MAX_SPANS)
        with self._lock:  # the list is replaced whole, so that `add` needs no lock
            self._recordings = [*self._recordings, spans]
        try:
            yield spans
        finally:
            with self._lock:
                self._recordings = [each for each in self._recordings if each is not spans]

    def span(self, track: str, stage: Stage) -> AbstractContextManager[None]:
        return self._timing(track, stage) if self._recordings else _NOTHING

    def add(
        self,
        track: str,
        stage: Stage,
        start: float,
        seconds: float,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`start` is monotonic time."""
        span = Span(track, stage, start + self._offset, seconds, sizes)
        for spans in self._recordings:
            spans.append(span)

    @contextmanager
    def _timing(self, track: str, stage: Stage) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add(track, stage, start, time.monotonic() - start)
