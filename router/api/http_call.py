"""Runs one HTTP call: it reads the body, and sends the reply as JSON or as server-sent events."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError, drop_traceback
from nanoserve.router.api.field_spellings import respell, spellings_in
from nanoserve.router.api.http_transfer import HttpTransfer
from nanoserve.router.api.large_json import json_fragments, to_json, write_parts
from nanoserve.router.call_record import CallRecord, as_nanoserve_error
from nanoserve.router.core import Caller, Core
from nanoserve.router.text_threads import TextThreads

Body = dict[str, Any]
Result = TypeVar("Result")

_EVENT_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # keeps nginx from buffering the events
}


class LargeBody(NamedTuple):
    """A reply that is written off the event loop, a part at a time, as the client reads it."""

    body: Body
    num_bytes: int  # about how much memory it keeps until then


FinalBody = Body | LargeBody | None  # A stream may end with no body.


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one API writes its errors and frames its events."""

    error_body: Callable[[NanoserveError, int], Body]  # takes the HTTP status too
    names_events: bool = False  # each event has an `event:` line that repeats its "type"
    end_of_stream: bytes = b""

    def frame(self, event: Body) -> str:
        return f"{self._opening(event)}{to_json(event)}\n\n"

    def fragments(self, events: Sequence[Body]) -> Iterator[str]:
        """Is `frame` for events that are large."""
        for event in events:
            yield self._opening(event)
            yield from json_fragments(event)
            yield "\n\n"

    def _opening(self, event: Body) -> str:
        return f"event: {event['type']}\ndata: " if self.names_events else "data: "


class HttpCall:
    """One HTTP request and its reply, which becomes an event stream once an event is sent."""

    def __init__(
        self, scope: Scope, transfer: HttpTransfer, dialect: Dialect, text_threads: TextThreads
    ) -> None:
        self.request = HttpRequest(scope, transfer.receive)
        self.record = CallRecord.start(self.request.headers)
        self.record.certificate_name = transfer.certificate_name
        self.num_bytes = 0  # of the body
        # A handler sets this if a stream that fails should end with more than the error's body.
        self.error_events: Callable[[NanoserveError], list[Body]] | None = None
        self._is_streaming = False
        self._spellings: dict[str, str] = {}
        self._body = b""
        self._has_failed = False
        self._is_sending_parts = False
        self._transfer = transfer
        self._send = transfer.send
        self._dialect = dialect
        self._text_threads = text_threads

    async def read_body(self) -> None:
        try:
            self._body = b"".join([part async for part in self.request.stream()])
        except ClientDisconnect as error:
            raise asyncio.CancelledError from error
        self.num_bytes = len(self._body)
        self._transfer.buffers.keep_request(self.num_bytes)

    async def process_body(
        self, caller: Caller, process: Callable[[object], Result], may_be_slow: bool = False
    ) -> Result:
        """Parses the body as JSON and calls `process` on it, on a thread if that may take long."""

        def parse_and_process() -> Result:
            body = checks.parse_json("the body", self._body)
            self._body = b""  # a long answer must not keep it in memory
            self._spellings = spellings_in(body)
            return process(body)

        tenant = caller.tenant.name
        return await self._text_threads.run(self.num_bytes, parse_and_process, tenant, may_be_slow)

    async def send_events(self, events: Sequence[Body], is_large: bool = False) -> None:
        """The first event also sends the status 200, so an error before it keeps its own status."""
        if not events:
            return
        if not is_large:
            data = "".join(map(self._dialect.frame, events)).encode()
            self._hold_reply(len(data))
            await self._send_in_stream(data)
            return
        # These parts are not charged, because a refusal could not go in the middle of an event.
        async for part, _ in self._parts(self._dialect.fragments(events)):
            await self._send_in_stream(part)

    async def finish(self, body: FinalBody) -> None:
        """Ends the reply. In a stream, `body` is the last event, if there is one."""
        if isinstance(body, LargeBody):
            await self._finish_in_parts(body)
        else:
            await self._finish(body, 200, {})

    async def fail(self, error: NanoserveError) -> None:
        """Ends the reply with an error. In a stream, that is the last event."""
        if self._is_sending_parts:
            return  # The server closes the connection, which tells the client.
        self._has_failed = True
        error = respell(error, self._spellings)
        if self._is_streaming and self.error_events:
            await self.send_events(self.error_events(error))
            await self.finish(None)
            return
        status = error.reason.http_status
        headers = {}
        if status == 401:
            headers["www-authenticate"] = "Bearer"
        if error.retry_after is not None:
            headers["retry-after"] = str(math.ceil(error.retry_after))
        if status == 500:
            # OpenAI's and Anthropic's clients retry any 500, and it would fail again.
            headers["x-should-retry"] = "false"
        await self._finish(self._dialect.error_body(error, status), status, headers)

    async def _send_in_stream(self, data: bytes) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            headers = Headers(_EVENT_STREAM_HEADERS | self.record.reply_headers)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _finish(self, body: Body | None, status: int, headers: dict[str, str]) -> None:
        if self._is_streaming:
            if body is not None:
                await self.send_events([body])
            await self._send({"type": "http.response.body", "body": self._dialect.end_of_stream})
            return
        content = to_json(body).encode()
        self._hold_reply(len(content))
        await self._send_whole(content, status, headers)

    async def _finish_in_parts(self, large: LargeBody) -> None:
        self._hold_reply(large.num_bytes)
        parts = self._parts(json_fragments(large.body))
        first, is_last = await anext(parts)
        if is_last:
            await self._send_whole(first, 200, {})
            return
        self._is_sending_parts = True
        headers = Headers({"content-type": "application/json"} | self.record.reply_headers)
        await self._send({"type": "http.response.start", "status": 200, "headers": headers.raw})

        async def send_all() -> None:
            await self._send({"type": "http.response.body", "body": first, "more_body": True})
            async for part, _ in parts:
                await self._send({"type": "http.response.body", "body": part, "more_body": True})

        await _cancel_on_disconnect(send_all(), self.request.receive)
        await self._send({"type": "http.response.body", "body": b""})

    def _parts(self, fragments: Iterator[str]) -> AsyncIterator[tuple[bytes, bool]]:
        return write_parts(fragments, self._text_threads, self.record.tenant.name)

    async def _send_whole(self, content: bytes, status: int, headers: dict[str, str]) -> None:
        headers |= self.record.reply_headers
        response = Response(content, status, headers, "application/json")
        await response(self.request.scope, self.request.receive, self._send)

    def _hold_reply(self, size: int) -> None:
        if not self._has_failed:  # an error is sent in any case
            self._transfer.buffers.hold_reply(size)


# Answers one route. It may send events, and returns the body to finish the call with.
HttpHandler = Callable[[HttpCall, Caller], Awaitable[FinalBody]]


@dataclass(frozen=True)
class Endpoint:
    """One route's ASGI app. It authorizes the caller, reads the body, and runs the handler."""

    core: Core
    call_name: str  # as it appears in metrics and logs
    handler: HttpHandler
    dialect: Dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with HttpTransfer(scope, receive, send) as transfer:
            http_call = HttpCall(scope, transfer, self.dialect, self.core.text_threads)
            headers = http_call.request.headers
            try:
                with self.core.authorize(self.call_name, headers, http_call.record) as caller:
                    transfer.admit(self.core.buffers, caller.tenant.name)
                    await http_call.read_body()
                    reply = await _cancel_on_disconnect(self.handler(http_call, caller), receive)
                    await http_call.finish(reply)
            except asyncio.CancelledError:
                return  # the client has left
            except Exception as error:
                await http_call.fail(as_nanoserve_error(error))
                drop_traceback(error)


def post_route(
    core: Core, path: str, call_name: str, handler: HttpHandler, dialect: Dialect
) -> Route:
    return Route(path, Endpoint(core, call_name, handler, dialect), methods=["POST"])


async def _cancel_on_disconnect(work: Awaitable[Result], receive: Receive) -> Result:
    task = asyncio.ensure_future(work)
    # After the body, the only message that can come is the disconnect.
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    finally:
        disconnect.cancel()
