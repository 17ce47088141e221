"""One HTTP/1.1 connection: uvicorn's, with limits on its headers and on how long it may stall."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from nanoserve.common.cluster.connection_table import HANDSHAKE_TIMEOUT_SECONDS, MAX_HEADER_BYTES
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.dialects import error_response
from nanoserve.router.api.http_transfer import CERTIFICATE_NAME, UPLOAD_TIMEOUT_SECONDS
from nanoserve.router.fair_budget import SMALL_BYTES

_UNREAD_REPLY_TIMEOUT_SECONDS = 300
_CLOSE_HEADER = b"connection", b"close"
# h11 takes about 10 µs for each chunk of a body, however short. So whatever may hold chunks is read
# in small portions, and a connection whose portion was expensive pauses.
_FIRST_READ_BYTES = 4 << 10
_CHUNKED_READ_BYTES = 16 << 10
_EXPENSIVE_READ_SECONDS = 0.002
_PAUSE_FOR_EACH_SECOND = 8
# Large bodies together get this share of the time, or each turn of the loop would read them all.
# Those of refused requests, which are discarded, get another such share.
_LARGE_BODY_TIME_SHARE = 1 / 4
_LONGEST_READ_SECONDS = 0.05  # A read seems to take longer only if the process was paused in it.
# Few requests have headers this large, so only so many connections may be in the middle of them.
_LARGE_HEADER_BYTES = 8 << 10
_MAX_LARGE_HEADERS = 256
_REQUEST_PATH = re.compile(rb"\S+ (\S+)")


class ReadingTurns:
    """Spaces out the reads of some connections, so that together they get a bounded share."""

    def __init__(self) -> None:
        self.free_at = 0.0

    def book(self, now: float, seconds: float) -> float:
        """Books a turn that lasts `seconds`, and returns the time at which it begins."""
        start = max(now, self.free_at)
        self.free_at = start + seconds
        return start


@dataclass
class SharedReading:
    """What the connections of a port share when they read."""

    buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(SMALL_BYTES)))
    chunked: ReadingTurns = field(default_factory=ReadingTurns)
    large: ReadingTurns = field(default_factory=ReadingTurns)
    discarded: ReadingTurns = field(default_factory=ReadingTurns)
    in_large_headers: OrderedDict["HttpConnection", None] = field(default_factory=OrderedDict)


class _InterceptedTransport:
    """A transport whose `close` is replaced."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport = transport
        self.write = transport.write
        self.close = close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class HttpConnection(H11Protocol, asyncio.BufferedProtocol):
    """A connection that cannot be held for ever, and whose refusals reach the client.

    It builds on h11, because httptools drops the body of a request that asks to upgrade to h2c.
    """

    def __init__(
        self, shared: SharedReading, should_retire: Callable[[], bool], **uvicorn_arguments: Any
    ) -> None:
        """Once `should_retire` is true, the next reply asks the client to reconnect."""
        super().__init__(**uvicorn_arguments)
        self.finished = asyncio.Event()  # whoever waits for it must then abort the transport
        self.refusal: NanoserveError | None = None  # if set, this answers whatever arrives
        self._shared = shared
        self._should_retire = should_retire
        self._header_bytes = 0  # of the request that is arriving
        self._chunked_read_bytes = _FIRST_READ_BYTES
        self._is_discarding = False
        self._read_started_at = 0.0
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        self._real_transport: asyncio.Transport = transport
        intercepted: Any = _InterceptedTransport(transport, self._close_gently)
        super().connection_made(intercepted)
        self.app_state[CERTIFICATE_NAME] = _common_name(transport.get_extra_info("peercert"))
        # uvicorn starts the idle timer only after a first response.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._stop_read_timer()
        self._stop_write_timer()
        self.finished.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        self._read_started_at = self.loop.time()
        if self._is_discarding:
            return self._shared.buffer
        if self.conn.their_state is not h11.SEND_BODY:
            room = MAX_HEADER_BYTES - self._header_bytes
            return self._shared.buffer[: min(_FIRST_READ_BYTES, room)]
        return self._shared.buffer[: self._chunked_read_bytes if self._is_chunked else None]

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_discarding:
            self._wait_for_turn(self._shared.discarded)
            return
        if self.refusal:
            self.conn.receive_data(bytes(self._shared.buffer[:nbytes]))  # for the error's shape
            self._refuse(self.refusal)
            return
        if self.conn.their_state is h11.IDLE:
            self._header_bytes += nbytes
        cycle = self.cycle
        is_in_chunks = self.conn.their_state is h11.SEND_BODY and self._is_chunked
        started_at = time.thread_time() if is_in_chunks else 0
        self.data_received(bytes(self._shared.buffer[:nbytes]))
        if self._is_discarding:
            return
        if self.cycle is not cycle:
            self._header_bytes = 0
            self._stop_read_timer()
        if self.conn.their_state is h11.SEND_BODY and is_in_chunks:
            self._pace_chunks(time.thread_time() - started_at)
        elif self.conn.their_state is h11.SEND_BODY and nbytes > _FIRST_READ_BYTES:
            self._wait_for_turn(self._shared.large)
        if not self.cycle or self.cycle.response_complete:
            self._wait_for_request()

    def handle_events(self) -> None:
        super().handle_events()
        # Without this, a client's pool would bring its retries back to a router that is draining.
        # We say it in a response's header, because a sudden close could cross the next request.
        if self.cycle and self._should_retire():
            self.cycle.default_headers = [*self.server_state.default_headers, _CLOSE_HEADER]
        if self.cycle and not self.cycle.response_started:
            # If the reply comes before a long body has arrived, the rest is not worth parsing.
            self.cycle.keep_alive = not self._has_long_body_to_come

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_timer()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this for a request that h11 cannot parse."""
        message = "the request is not valid HTTP/1.1"
        self._refuse(NanoserveError(Reason.INVALID_FIELD, message, field=None))

    def _refuse(self, error: NanoserveError) -> None:
        """Answers a request that no route can get, and ends the connection."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            status = HTTPStatus(error.reason.http_status)
            response = error_response(self._scope_so_far(), error, status)
            lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode()]
            lines += map(b": ".join, [*response.raw_headers, _CLOSE_HEADER])
            self._real_transport.write(b"\r\n".join([*lines, b"", response.body]))
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.waiting_for_100_continue = False
            self.cycle.message_event.set()
        self._discard_until_closed()

    @property
    def _is_chunked(self) -> bool:
        return any(name == b"transfer-encoding" for name, _ in self.headers)

    @property
    def _has_long_body_to_come(self) -> bool:
        if self.conn.their_state is not h11.SEND_BODY:
            return False
        if self.conn.they_are_waiting_for_100_continue:
            return True  # a client that is refused may send its body or not
        length = dict(self.headers).get(b"content-length", 0)
        return self._is_chunked or int(length) > SMALL_BYTES

    def _scope_so_far(self) -> dict[str, Any]:
        """As much of the request as the shape of its error depends on."""
        if self.conn.our_state is h11.SEND_RESPONSE and self.scope:
            return dict(self.scope)
        received, _ = self.conn.trailing_data
        path = _REQUEST_PATH.match(received)
        is_anthropic = b"\nanthropic-version:" in received.lower()
        return {
            "type": "http",
            "path": path[1].decode("latin-1") if path else "",
            "headers": [(b"anthropic-version", b"")] if is_anthropic else [],
        }

    def _wait_for_request(self) -> None:
        """Limits the headers that are arriving, or the rest of a body that has had its reply."""
        if self._header_bytes >= MAX_HEADER_BYTES:
            message = f"the request's headers are over the limit of {MAX_HEADER_BYTES:,} bytes"
            self._refuse(NanoserveError(Reason.HEADERS_TOO_LARGE, message, limit=MAX_HEADER_BYTES))
        elif self.conn.their_state is h11.IDLE and not self._header_bytes:
            # That body has ended. Its bytes stopped uvicorn's idle timer, which this starts again.
            self._stop_read_timer()
            self.on_response_complete()
        elif not self._read_timer:
            self._read_timer = self.loop.call_later(HANDSHAKE_TIMEOUT_SECONDS, self.finished.set)
        if self._header_bytes > _LARGE_HEADER_BYTES:
            large = self._shared.in_large_headers
            large[self] = None
            if len(large) > _MAX_LARGE_HEADERS:
                oldest, _ = large.popitem(last=False)
                oldest.finished.set()

    def _pace_chunks(self, seconds_spent: float) -> None:
        if seconds_spent < _EXPENSIVE_READ_SECONDS:
            self._chunked_read_bytes = _CHUNKED_READ_BYTES
            self._wait_for_turn(self._shared.large)
            return
        self._chunked_read_bytes = _FIRST_READ_BYTES
        turns = self._shared.chunked
        turns.book(self.loop.time(), _PAUSE_FOR_EACH_SECOND * seconds_spent)
        self._pause_until(turns.free_at)

    def _wait_for_turn(self, turns: ReadingTurns) -> None:
        """Pauses after a read of a large body, if such reads have had their share of the time."""
        now = self.loop.time()
        seconds = min(now - self._read_started_at, _LONGEST_READ_SECONDS)
        start = turns.book(now, seconds / _LARGE_BODY_TIME_SHARE)
        if start > now + _EXPENSIVE_READ_SECONDS:  # a shorter pause is not worth a timer
            self._pause_until(start)

    def _pause_until(self, end: float) -> None:
        self._real_transport.pause_reading()
        self.loop.call_at(end, self._end_pause)

    def _end_pause(self) -> None:
        is_wanted = self._is_discarding or not self.flow.read_paused
        if is_wanted and not self._real_transport.is_closing():
            self._real_transport.resume_reading()

    def _close_gently(self) -> None:
        if self._is_discarding or self._real_transport.is_closing():
            return
        if self.cycle and self.cycle.response_complete and self.conn.their_state is h11.SEND_BODY:
            self._discard_until_closed()
            return
        self._start_write_timer()  # `close` waits until the client has read everything
        self._real_transport.close()

    def _discard_until_closed(self) -> None:
        """Reads and drops what the client still sends, until it closes the connection itself.

        To close a socket with unread data resets it. Most clients read only once they have sent
        their whole request, so they would see that reset and not our reply.
        """
        self._is_discarding = True
        self._stop_read_timer()
        self._read_timer = self.loop.call_later(UPLOAD_TIMEOUT_SECONDS, self.finished.set)
        # h11 and uvicorn still hold what was received.
        self.conn = h11.Connection(h11.SERVER)
        if self.cycle:
            self.cycle.body = bytearray()
        self._real_transport.resume_reading()
        if self._real_transport.can_write_eof():
            with suppress(OSError):  # the client has left already
                self._real_transport.write_eof()

    def _stop_read_timer(self) -> None:
        self._shared.in_large_headers.pop(self, None)
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _start_write_timer(self) -> None:
        self._stop_write_timer()
        self._write_timer = self.loop.call_later(_UNREAD_REPLY_TIMEOUT_SECONDS, self.finished.set)

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
            self._write_timer = None


def _common_name(certificate: dict[str, Any] | None) -> str:
    """There is a certificate only if the client's was verified."""
    subject = certificate["subject"] if certificate else ()
    names = (value for part in subject for kind, value in part if kind == "commonName")
    return next(names, "")
