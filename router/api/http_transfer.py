"""Bounds what one HTTP call holds while its body arrives, and while its reply leaves."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.fair_budget import SMALL_BYTES, CallBuffers, FairBudget

UPLOAD_TIMEOUT_SECONDS = 60
# The server puts these in each request's state.
CLAIM_CONNECTION = "claim_connection"
CERTIFICATE_NAME = "certificate_name"
ClaimConnection = Callable[[str], AbstractContextManager[None]]


def request_too_large(size: int | None = None) -> NanoserveError:
    message = f"the request is over the limit of {MAX_REQUEST_BYTES:,} bytes"
    return NanoserveError(Reason.REQUEST_TOO_LARGE, message, limit=MAX_REQUEST_BYTES, value=size)


def upload_too_slow() -> NanoserveError:
    message = f"the body did not arrive within {UPLOAD_TIMEOUT_SECONDS} s"
    return NanoserveError(Reason.INVALID_FIELD, message, field=None)


class HttpTransfer:
    """One call's `receive` and `send`, with limits. Leaving its block frees what the call held."""

    buffers: CallBuffers  # `admit` sets this

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, max_bytes: int = MAX_REQUEST_BYTES
    ) -> None:
        """`max_bytes` is larger than a request's limit if the body has framing around it."""
        state = scope.get("state", {})
        self.certificate_name: str = state.get(CERTIFICATE_NAME, "")
        self._claim: ClaimConnection | None = state.get(CLAIM_CONNECTION)
        self._headers = Headers(scope=scope)
        self._receive = receive
        self._send = send
        self._max_bytes = max_bytes
        self._num_received = 0
        self._deadline: float | None = asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS
        self._held = ExitStack()

    def __enter__(self) -> "HttpTransfer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def admit(self, budget: FairBudget, key: str) -> None:
        """Call this once the key is known. It refuses a body by its declared length, unread."""
        self.buffers = CallBuffers(budget, key)
        self._held.callback(self.buffers.release)
        if self._claim:
            self._held.enter_context(self._claim(key))
        self._expect(int(self._headers.get("content-length", 0)))

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                event = await self._receive()
        except TimeoutError:
            raise upload_too_slow() from None
        if event["type"] == "http.request":
            self._num_received += len(event.get("body", b""))
            self._expect(self._num_received)  # a chunked body declares no length
        if not event.get("more_body"):
            self._deadline = None  # The wait for a disconnect may last as long as the reply.
        return event

    async def send(self, event: Message) -> None:
        """Sends a large body in slices. The call then lasts, and is charged, until it is read."""
        body = event.get("body", b"")
        if len(body) <= SMALL_BYTES:
            await self._send(event)
            return
        for start in range(0, len(body), SMALL_BYTES):
            part = body[start : start + SMALL_BYTES]
            await self._send({**event, "body": part, "more_body": True})
            await asyncio.sleep(0)  # a fast reader never makes `send` wait
        if not event.get("more_body"):
            await self._send({**event, "body": b""})

    def _expect(self, size: int) -> None:
        if size > self._max_bytes:
            raise request_too_large(size)
        self.buffers.expect_request(size)
