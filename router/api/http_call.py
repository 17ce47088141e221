"""Runs one HTTP call: it reads the body, and sends the reply as JSON or as server-sent events."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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
from nanoserve.router.call_record import CallRecord, as_nanoserve_error
from nanoserve.router.core import Caller, Core
from nanoserve.router.text_threads import TextThreads

Body = dict[str, Any]
# A handler may encode a large body itself, off the event loop. A stream may end with no body.
FinalBody = Body | str | None
Result = TypeVar("Result")

_EVENT_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # keeps nginx from buffering the events
}
# Non-ASCII characters are escaped, because some clients split lines at U+2028 and its like.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one API writes its errors and frames its events."""

    error_body: Callable[[NanoserveError, int], Body]  # takes the HTTP status too
    names_events: bool = False  # each event has an `event:` line that repeats its "type"
    end_of_stream: bytes = b""

    def frame(self, event: Body) -> str:
        name_line = f"event: {event['type']}\n" if self.names_events else ""
        return f"{name_line}data: {to_json(event)}\n\n"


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

    async def process_body(self, caller: Caller, process: Callable[[object], Result]) -> Result:
        """Parses the body as JSON and calls `process` on it, on a thread if the body is large."""

        def parse_and_process() -> Result:
            body = checks.parse_json("the body", self._body)
            self._body = b""  # a long answer must not keep it in memory
            self._spellings = spellings_in(body)
            return process(body)

        return await self._text_threads.run(self.num_bytes, parse_and_process, caller.tenant.name)

    async def send_events(self, events: Sequence[Body]) -> None:
        """The first event also sends the status 200, so an error before it keeps its own status."""
        if not events:
            return
        data = "".join(map(self._dialect.frame, events)).encode()
        self._hold_reply(len(data))
        if not self._is_streaming:
            self._is_streaming = True
            headers = Headers(_EVENT_STREAM_HEADERS | self.record.reply_headers)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, body: FinalBody) -> None:
        """Ends the reply. In a stream, `body` is the last event, if there is one."""
        await self._finish(body, 200, {})

    async def fail(self, error: NanoserveError) -> None:
        """Ends the reply with an error. In a stream, that is the last event."""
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

    async def _finish(self, body: FinalBody, status: int, headers: dict[str, str]) -> None:
        if self._is_streaming:
            if isinstance(body, dict):
                await self.send_events([body])
            await self._send({"type": "http.response.body", "body": self._dialect.end_of_stream})
            return
        content = body if isinstance(body, str) else to_json(body)
        self._hold_reply(len(content))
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


async def _cancel_on_disconnect(work: Awaitable[FinalBody], receive: Receive) -> FinalBody:
    task = asyncio.ensure_future(work)
    # After the body, the only message that can come is the disconnect.
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    finally:
        disconnect.cancel()
