"""Runs one Connect or gRPC-Web call through the library."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf.message import Message
from starlette.types import Message as AsgiEvent
from starlette.types import Receive, Scope, Send

from nanoserve.common.api.grpc_errors import retry_trailers
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason, drop_traceback
from nanoserve.router.api.connect.encodings import (
    CODECS,
    COMPRESSIONS,
    MAX_INLINE_REPLY_BYTES,
    Gzipped,
    Payload,
    message_from_json,
    reply_fragments,
    reply_to_json,
)
from nanoserve.router.api.connect.errors import from_library_error, to_connect_error
from nanoserve.router.api.http_transfer import HttpTransfer
from nanoserve.router.api.inference_methods import SERVICE_NAME, StreamingMethod, UnaryMethod
from nanoserve.router.api.large_json import write_parts
from nanoserve.router.call_record import CallRecord
from nanoserve.router.core import Caller, Core

LibraryContext = RequestContext[Payload, bytes]


class _LibraryApp(ConnectASGIApplication[None]):
    """The library's server. Its generated code would make the same subclass."""

    @property
    def path(self) -> str:
        return f"/{SERVICE_NAME}"


class ConnectCall:
    """One call. It is both the library's handler and its interceptor.

    The library calls `on_start` before it reads the body, then the handler, and `on_end` however
    the call ends. It cancels the handler when the deadline passes or the client disconnects.
    """

    # `on_start` sets these. The second is missing if the call is refused there.
    _record: CallRecord
    _caller: Caller

    def __init__(
        self,
        core: Core,
        method: UnaryMethod | StreamingMethod,
        headers: Mapping[str, str],
        transfer: HttpTransfer,
    ) -> None:
        self._core = core
        self._method = method
        self._headers = headers
        self._transfer = transfer
        self._failure: NanoserveError | None = None
        self._request: Message | None = None
        self._authorization = ExitStack()  # the call counts as open until this is closed

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoints = {scope["path"]: self._endpoint()}
        app: Any = _LibraryApp(
            service=None,
            endpoints=lambda _: endpoints,
            interceptors=[self],
            read_max_bytes=MAX_REQUEST_BYTES,
            compressions=COMPRESSIONS,
            codecs=CODECS,
        )

        async def send_with_own_status(event: AsgiEvent) -> None:
            # Connect has 429 for this error's code, which a proxy or a plain client would retry.
            is_too_large = self._failure and self._failure.reason is Reason.REQUEST_TOO_LARGE
            if is_too_large and event.get("status") == 429:
                event["status"] = Reason.REQUEST_TOO_LARGE.http_status
            await send(event)

        try:
            await app(scope, receive, send_with_own_status)
        finally:
            # The library's objects refer to each other, and to this one, until a collection.
            self._request = None
            drop_traceback(self._failure)

    async def on_start(self, context: LibraryContext) -> None:
        timeout = None if context.timeout_ms is None else context.timeout_ms / 1000
        self._record = CallRecord.start(self._headers, timeout)
        self._record.certificate_name = self._transfer.certificate_name
        authorizing = self._core.authorize(self._method.call_name, self._headers, self._record)
        try:
            with ExitStack() as authorization:
                self._caller = authorization.enter_context(authorizing)
                self._transfer.admit(self._core.buffers, self._caller.tenant.name)
                self._authorization = authorization.pop_all()
        except NanoserveError as error:
            raise self._fail(error, context) from None

    async def on_end(self, token: None, context: LibraryContext, error: Exception | None) -> None:
        """Reports how the call ended. What this raises is what the client gets."""
        failure: BaseException | None = error
        code = None
        if isinstance(error, ConnectError) and error.code is Code.CANCELED:
            failure = asyncio.CancelledError()
        elif isinstance(error, ConnectError):
            failure = from_library_error(error)
            # The library calls some faults of a request's framing internal errors.
            code = None if error.code in (Code.INTERNAL, Code.UNKNOWN) else error.code
        try:
            # This also replaces an unexpected exception, whose text the library would send.
            with self._authorization:
                if failure:
                    raise failure
        except NanoserveError as refusal:
            raise self._fail(refusal, context, code) from None
        except asyncio.CancelledError:
            # Either the client has left and reads nothing, or the router is stopping.
            stopped = NanoserveError(Reason.UNAVAILABLE, "this router is shutting down")
            raise self._fail(stopped, context) from None
        context.response_headers.update(self._record.reply_headers)

    def _endpoint(self) -> Any:
        method = self._method
        describe = partial(
            MethodInfo,
            name=method.name,
            service_name=SERVICE_NAME,
            input=Payload,
            output=bytes,
            idempotency_level=IdempotencyLevel.UNKNOWN,
        )
        if isinstance(method, StreamingMethod):
            info = describe(stream_type=StreamType.SERVER_STREAM)
            return Endpoint.server_stream(info, partial(self._run_streaming, method))
        info = describe(stream_type=StreamType.UNARY)
        return Endpoint.unary(info, partial(self._run_unary, method))

    async def _run_unary(
        self, method: UnaryMethod, payload: Payload, context: LibraryContext
    ) -> bytes:
        reply = await method.run(await self._decode(payload), self._caller)
        return await self._encode(reply, payload.is_json)

    async def _run_streaming(
        self, method: StreamingMethod, payload: Payload, context: LibraryContext
    ) -> AsyncIterator[bytes]:
        async with aclosing(method.run(await self._decode(payload), self._caller)) as replies:
            is_first = True
            async for reply in replies:
                if is_first:
                    context.response_headers.update(self._record.reply_headers)
                    is_first = False
                yield await self._encode(reply, payload.is_json)

    async def _encode(self, reply: Message, is_json: bool) -> bytes:
        hold_reply = self._transfer.buffers.hold_reply
        if not is_json or reply.ByteSize() <= MAX_INLINE_REPLY_BYTES:
            data = reply_to_json(reply).encode() if is_json else reply.SerializeToString()
            hold_reply(len(data))
            return data
        written = bytearray()
        tenant = self._caller.tenant.name
        async for part, _ in write_parts(reply_fragments(reply), self._core.text_threads, tenant):
            written += part
            hold_reply(len(written))
        return bytes(written)

    async def _decode(self, payload: Payload) -> Message:
        run = partial(self._core.text_threads.run, tenant=self._caller.tenant.name)
        data = payload.data
        if isinstance(data, Gzipped):
            self._transfer.buffers.expect_request(data.unpacked_size)
            data = await run(data.unpacked_size, data.unpack)
        self._transfer.buffers.keep_request(len(data))
        if payload.is_json:
            parse = partial(message_from_json, data, self._method.request_type)
            self._request = await run(len(data), parse)
        else:
            self._request = await run(len(data), partial(self._method.decode, data))
        return self._request

    def _fail(
        self, error: NanoserveError, context: LibraryContext, code: Code | None = None
    ) -> ConnectError:
        """Sets the headers and trailers of a failed call, and returns the error to raise."""
        self._failure = error
        context.response_headers.update(self._record.reply_headers)
        if error.retry_after is not None:
            context.response_headers["retry-after"] = str(math.ceil(error.retry_after))
        context.response_trailers.update(retry_trailers(error))
        return to_connect_error(error, self._request, code)
