"""Serves nanoserve.v1.InferenceService over gRPC."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from nanoserve.common.api.grpc_errors import error_to_status
from nanoserve.common.errors import NanoserveError, Reason, drop_traceback
from nanoserve.router.api.grpc_uploads import Context, GrpcUploads
from nanoserve.router.api.inference_methods import (
    SERVICE_NAME,
    InferenceMethods,
    RpcMethod,
    StreamingMethod,
    UnaryMethod,
)
from nanoserve.router.api.ports.grpc_connections import GrpcConnections
from nanoserve.router.call_record import CallRecord, as_nanoserve_error
from nanoserve.router.core import Caller, Core
from nanoserve.router.fair_budget import CallBuffers


def add_inference_service(
    server: grpc.aio.Server, core: Core, connections: GrpcConnections
) -> None:
    # The handlers take streams of bytes, though each call has one message. Otherwise gRPC would
    # read and decode it before the key had been checked, and answer a malformed one with the
    # exception's text.
    calls = _GrpcCalls(core, connections, GrpcUploads())
    handlers: dict[str, Any] = {}
    for method in InferenceMethods(core).methods():
        if isinstance(method, StreamingMethod):
            stream: Any = partial(calls.run_streaming, method)
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(stream)
        else:
            unary: Any = partial(calls.run_unary, method)
            handlers[method.name] = grpc.stream_unary_rpc_method_handler(unary)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])


@dataclass(frozen=True)
class _GrpcCalls:
    """Runs the calls of the inference service."""

    core: Core
    connections: GrpcConnections
    uploads: GrpcUploads

    async def run_unary(self, method: UnaryMethod, _: object, context: Context) -> bytes:
        async with self._open(method, context) as (request, caller, buffers):
            data = (await method.run(request, caller)).SerializeToString()
            buffers.hold_reply(len(data))
            await _send_headers(context, caller.record)
            return data

    async def run_streaming(self, method: StreamingMethod, _: object, context: Context) -> None:
        # This writes its messages and does not yield them. When a client leaves, gRPC cancels a
        # coroutine at once, but it leaves a generator to the garbage collector.
        async with (
            self._open(method, context) as (request, caller, buffers),
            aclosing(method.run(request, caller)) as replies,
        ):
            is_first = True
            async for reply in replies:
                data = reply.SerializeToString()
                buffers.hold_reply(len(data))
                # The headers wait for the first reply, as gRPC retries only calls that got none.
                if is_first:
                    await _send_headers(context, caller.record)
                    is_first = False
                await _send(context, context.write(data))

    @asynccontextmanager
    async def _open(
        self, method: RpcMethod[Any], context: Context
    ) -> AsyncIterator[tuple[Message, Caller, CallBuffers]]:
        """Authorizes a call, reads its request, and turns an error in the block into its status."""
        headers = headers_of(context)
        record = CallRecord.start(headers, context.time_remaining())
        record.certificate_name = _certificate_name(context)
        # gRPC sends a unary reply after the handler returns, and the call holds these until then.
        held = ExitStack()
        _when_done(context, held.close)
        request = None
        try:
            with self.core.authorize(method.call_name, headers, record) as caller:
                key = caller.tenant.name
                held.enter_context(self.connections.claim(key, context.peer()))
                buffers = CallBuffers(self.core.buffers, key)
                held.callback(buffers.release)
                request = await self._read_request(method, context, key, buffers)
                yield request, caller, buffers
        except Exception as error:
            await _abort(context, error, request, *record.reply_headers.items())

    async def _read_request(
        self, method: RpcMethod[Any], context: Context, key: str, buffers: CallBuffers
    ) -> Message:
        data = await self.uploads.read(context, key, buffers)
        if data is None:
            raise no_message()
        return await self.core.text_threads.run(len(data), partial(method.decode, data), key)


def no_message() -> NanoserveError:
    """gRPC also ends a read with no message if it is over the size limit, or its client leaves."""
    message = "the call has no message that can be read"
    return NanoserveError(Reason.INVALID_FIELD, message, field=None)


def _certificate_name(context: Context) -> str:
    """The common name in the client's certificate, which gRPC has only if it verified one."""
    names = context.auth_context().get("x509_common_name", ())
    return next(iter(names), b"").decode(errors="replace")


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of any error that the block raises."""
    try:
        yield
    except Exception as error:
        await _abort(context, error, None)


def headers_of(context: Context) -> dict[str, str]:
    """Returns a call's headers. If one is repeated, its first value counts."""
    headers: dict[str, str] = {}
    for key, value in context.invocation_metadata() or ():
        headers.setdefault(key, str(value))
    return headers


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters out the traceback that gRPC logs when a client leaves just before its status."""
    return not (record.exc_info and _is_send_failure(record.exc_info[1]))


async def _abort(
    context: Context, error: Exception, request: Message | None, *more_trailers: tuple[str, str]
) -> None:
    if context.done():  # the client has left, so no status can be sent
        raise asyncio.CancelledError from error
    code, message, trailers = error_to_status(as_nanoserve_error(error), request)
    try:
        await context.abort(code, message, (*trailers, *more_trailers))
    except BaseException as aborted:
        _when_done(context, partial(drop_traceback, aborted))
        raise


def _when_done(context: Context, action: Callable[[], object]) -> None:
    """Runs `action` once the call has ended, and gRPC has sent all that it is going to."""
    callback: Any = lambda _: action()  # noqa: E731
    context.add_done_callback(callback)


async def _send_headers(context: Context, record: CallRecord) -> None:
    await _send(context, context.send_initial_metadata(tuple(record.reply_headers.items())))


async def _send(context: Context, sending: Awaitable[None]) -> None:
    """If the client has left, the call counts as cancelled and not as failed."""
    try:
        await sending
    except Exception as error:
        if context.done() or _is_send_failure(error):
            raise asyncio.CancelledError from error
        raise


def _is_send_failure(error: BaseException | None) -> bool:
    # gRPC does not export this class, so it is recognized by its name.
    return type(error).__name__ == "ExecuteBatchError"
