"""One HTTP request and its reply, as JSON or as server-sent events."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanoserve.common.cluster.network import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.openai.replies import Body, error_body
from nanoserve.router.call_record import as_known
from nanoserve.router.core import Caller, Core

_UPLOAD_SECONDS = 60
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
# Non-ASCII is escaped: some clients split lines at U+2028 and its like.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class HttpCall:
    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.body = b""
        self.is_streaming = False
        self._send = send

    async def send_event(self, event: Body) -> None:
        """The first one sends the status, 200."""
        if not self.is_streaming:
            self.is_streaming = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
            )
        data = f"data: {_to_json(event)}\n\n".encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, body: Body | None) -> None:
        await self._end(body, 200, {})

    async def fail(self, error: NanoserveError) -> None:
        status = error.reason.http_status
        headers = {"www-authenticate": "Bearer"} if status == 401 else {}
        if error.retry_after is not None:
            headers["retry-after"] = str(math.ceil(error.retry_after))
        if status == 500:  # it would fail the same way again, and OpenAI's clients retry any 500
            headers["x-should-retry"] = "false"
        await self._end(error_body(error), status, headers)

    async def _end(self, body: Body | None, status: int, headers: dict[str, str]) -> None:
        if self.is_streaming:
            if body is not None:
                await self.send_event(body)
            await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
            return
        response = Response(_to_json(body), status, headers, "application/json")
        await response(self.request.scope, self.request.receive, self._send)


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app. It admits the caller, reads the body, and cancels the work on a disconnect."""

    core: Core
    name: str  # of the call, in metrics and logs
    handle: Callable[[HttpCall, Caller], Awaitable[Body | None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http_call = HttpCall(request := Request(scope, receive), send)
        try:
            with self.core.admit(self.name, request.headers) as caller:
                http_call.body = await _read_body(request)
                work = asyncio.ensure_future(self.handle(http_call, caller))
                # After the body, the only message that can come is the disconnect.
                gone = asyncio.ensure_future(receive())
                gone.add_done_callback(lambda _: work.cancel())
                try:
                    body = await work
                finally:
                    gone.cancel()
            await http_call.end(body)
        except asyncio.CancelledError:
            return  # the client has left
        except Exception as failure:
            await http_call.fail(as_known(failure))


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_REQUEST_BYTES:
                    message = f"the body is over the limit of {MAX_REQUEST_BYTES:,} bytes"
                    raise NanoserveError(Reason.PROMPT_TOO_LONG, message)
    except ClientDisconnect as error:
        raise asyncio.CancelledError from error
    except TimeoutError:
        message = f"the body did not arrive within {_UPLOAD_SECONDS} s"
        raise NanoserveError(Reason.INVALID_FIELD, message) from None
    return bytes(body)
