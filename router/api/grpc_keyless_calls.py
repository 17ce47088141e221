"""Bounds the messages of the gRPC services that take no API key: health, reflection and admin.

gRPC would read a message in full before their handlers run, for anyone who can connect.
"""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from nanoserve.common.errors import NanoserveError, Reason, overloaded
from nanoserve.router.api.grpc_service import errors_as_status, no_message
from nanoserve.router.api.grpc_uploads import Context, GrpcUploads
from nanoserve.router.api.inference_methods import SERVICE_NAME
from nanoserve.router.fair_budget import SMALL_BYTES, CallBuffers, buffer_budget

_BUDGET_MIB = 64
_MAX_WAITING_MESSAGES = 256
_MAX_WAITING_ON_A_CONNECTION = 64  # or one silent client could fail every health check


class KeylessCalls(grpc.aio.ServerInterceptor):
    """Gives each of those methods a handler that reads its messages through GrpcUploads."""

    def __init__(self) -> None:
        # These are their own, so that callers without a key can take nothing from those with one.
        self._uploads = GrpcUploads(patience_seconds=0)  # health checks would wait behind it
        self._budget = buffer_budget(_BUDGET_MIB)
        self._num_waiting: Counter[str] = Counter()  # for each connection

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith(f"/{SERVICE_NAME}/"):
            return handler

        async def each_request(context: Context) -> AsyncIterator[object]:
            while (request := await self._read(handler, context)) is not None:
                yield request

        async def run(_: object, context: Context) -> Any:
            if handler.request_streaming:
                return await handler.stream_stream(each_request(context), context)
            method = handler.unary_stream or handler.unary_unary
            return await method(await self._read(handler, context), context)

        make_handler: Any = grpc.stream_unary_rpc_method_handler
        if handler.response_streaming:
            make_handler = grpc.stream_stream_rpc_method_handler
        return make_handler(run, response_serializer=handler.response_serializer)

    async def _read(self, handler: Any, context: Context) -> object:
        """Returns the next request, or None at the end of a stream of them."""
        async with errors_as_status(context):
            data = await self._read_bytes(context)
            if data is None and handler.request_streaming:
                return None
            if data is None:
                raise no_message()
            if len(data) > SMALL_BYTES:
                message = f"this method's request is over the limit of {SMALL_BYTES:,} bytes"
                raise NanoserveError(Reason.REQUEST_TOO_LARGE, message, limit=SMALL_BYTES)
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                message = "the message is not valid"
                raise NanoserveError(Reason.INVALID_FIELD, message, field=None) from None

    async def _read_bytes(self, context: Context) -> bytes | None:
        peer = context.peer()
        is_full = self._num_waiting.total() >= _MAX_WAITING_MESSAGES
        if is_full or self._num_waiting[peer] >= _MAX_WAITING_ON_A_CONNECTION:
            raise overloaded("too many calls without a key are sending their messages")
        buffers = CallBuffers(self._budget, key="")
        self._num_waiting[peer] += 1
        try:
            return await self._uploads.read(context, "", buffers)
        finally:
            self._num_waiting -= Counter([peer])  # this also drops a count of zero
            buffers.release()
