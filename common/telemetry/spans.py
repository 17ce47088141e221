"""Spans of time: the one mechanism behind both profiles and OpenTelemetry traces.

A span on a `track` goes into the profiles that are being recorded. A span with a `parent` goes to
the trace collector, if there is one. While neither is on, timing a block costs one `if`.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

if TYPE_CHECKING:
    from nanoserve.common.telemetry.otlp import Collector

# The names of the spans that a profile adds up.
Stage = Literal["tokenize", "schedule", "transport", "prefill", "decode", "sample", "detokenize"]

MAX_SPANS = 200_000  # a profile keeps the latest ones: about 30,000 steps, in 50 MiB

_NOT_TIMED = nullcontext()


class Span(NamedTuple):
    """A span that has ended."""

    track: str  # its row in a profile's timeline; the spans of one track never overlap
    name: str
    start: float  # Unix time, so that the spans of different hosts can be compared
    seconds: float
    attributes: Mapping[str, Any] | None = None


class OpenSpan:
    """A span that has started. End it with `end`, or use it as a context manager."""

    def __init__(
        self,
        recorder: "Recorder",
        name: str,
        start: float,
        track: str,
        parent: Mapping[str, str] | None,
        is_call: bool,
    ) -> None:
        self._recorder = recorder
        self._name = name
        self._start = start
        # The offset is read once, so that a jump of the wall clock cannot change the span's length.
        self._unix_offset = time.time() - time.monotonic()
        self._track = track
        self._traced = None
        if recorder.collector and parent is not None:
            self._traced = recorder.collector.start(
                name, start + self._unix_offset, parent, is_call
            )

    @property
    def trace_id(self) -> str | None:
        return self._traced.trace_id if self._traced else None

    @property
    def trace_context(self) -> Mapping[str, str]:
        """The `parent` for this span's children. It is empty if the trace is not being sampled."""
        return self._traced.headers if self._traced else {}

    def end(
        self, now: float, attributes: Mapping[str, Any] | None = None, error: str | None = None
    ) -> None:
        start = self._start + self._unix_offset
        span = Span(self._track, self._name, start, now - self._start, attributes)
        if self._track:
            for profile in self._recorder.profiles:
                profile.append(span)
        if self._traced:
            self._traced.end(now + self._unix_offset, attributes or {}, error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.end(time.monotonic())


class Recorder:
    """Creates one process's spans. Callers give it times from `time.monotonic()`."""

    def __init__(self, always_profiles: bool = False, collector: "Collector | None" = None) -> None:
        self.collector = collector
        self._kept: deque[Span] | None = None
        if always_profiles:
            self._kept = deque(maxlen=MAX_SPANS)
        # The profiles being recorded. The list is replaced whole, so reading it needs no lock.
        self.profiles = [] if self._kept is None else [self._kept]
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        """Whether a profile is being recorded."""
        return bool(self.profiles)

    @property
    def kept(self) -> deque[Span]:
        """The profile since the start, which the `profile` setting turns on."""
        if self._kept is None:
            raise NanoserveError(Reason.INVALID_FIELD, "nothing is recorded unless profile is set")
        return self._kept

    @contextmanager
    def recording(self) -> Iterator[deque[Span]]:
        """Gives a profile that gathers the spans that end while the block runs."""
        profile: deque[Span] = deque(maxlen=MAX_SPANS)
        with self._lock:
            self.profiles = [*self.profiles, profile]
        try:
            yield profile
        finally:
            with self._lock:
                self.profiles = [each for each in self.profiles if each is not profile]

    def start(
        self,
        name: str,
        now: float,
        *,
        track: str = "",
        parent: Mapping[str, str] | None = None,
        is_call: bool = False,
    ) -> OpenSpan:
        """Starts a span.

        `parent` holds W3C trace headers; without valid ones, the span begins a new trace. `is_call`
        marks the span of a client's whole call, which OpenTelemetry calls a server span.
        """
        return OpenSpan(self, name, now, track, parent, is_call)

    def span(self, track: str, stage: Stage) -> AbstractContextManager[None]:
        """Times a block for the profile."""
        if not self.profiles:
            return _NOT_TIMED
        return self.start(stage, time.monotonic(), track=track)


@contextmanager
def open_recorder(settings: Settings, service: str) -> Iterator[Recorder]:
    """Gives a service its recorder. On exit, the spans still queued are sent to the collector."""
    collector = _connect(settings.otlp_endpoint, service) if settings.otlp_endpoint else None
    try:
        yield Recorder(settings.profile, collector)
    finally:
        if collector:
            collector.close()


def _connect(endpoint: str, service: str) -> "Collector":
    if not _is_url(endpoint):
        expected = "like http://HOST:4317 or https://..."
        message = f"otlp_endpoint must be {expected}, not {quote(endpoint)}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    try:
        # OpenTelemetry's libraries are an optional extra, so they are imported only on use.
        from nanoserve.common.telemetry.otlp import Collector

        return Collector(endpoint, service)
    except ValueError as error:
        message = f"an OTEL_ variable is wrong: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    except ImportError as error:
        message = f"otlp_endpoint needs {error.name}: install nanoserve with its extra, otel"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
