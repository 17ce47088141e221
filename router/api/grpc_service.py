"""Serves nanoserve.v1.InferenceService over gRPC."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from nanoserve.common.api.grpc_errors import error_to_status
from nanoserve.router.api.inference_methods import (
    SERVICE_NAME,
    InferenceMethods,
    RpcMethod,
    StreamingMethod,
    UnaryMethod,
)
from nanoserve.router.call_record import CallRecord, as_nanoserve_error
from nanoserve.router.core import Caller, Core

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def add_inference_service(server: grpc.aio.Server, core: Core) -> None:
    # The handlers take and give bytes. If gRPC decoded a request itself, it would answer a
    # malformed one with the exception's text, before the key had been checked.
    handlers: dict[str, Any] = {}
    for method in InferenceMethods(core).methods():
        if isinstance(method, StreamingMethod):
            stream: Any = partial(_run_streaming, core, method)
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(stream)
        else:
            unary: Any = partial(_run_unary, core, method)
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(unary)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])


async def _run_unary(core: Core, method: UnaryMethod, data: bytes, context: Context) -> bytes:
    async with _open_call(core, method, data, context) as (request, caller):
        reply = await method.run(request, caller)
        await _send_headers(context, caller.record)
        return reply.SerializeToString()


async def _run_streaming(
    core: Core, method: StreamingMethod, data: bytes, context: Context
) -> None:
    # This writes its messages and does not yield them. When a client leaves, gRPC cancels a
    # coroutine at once, but it leaves a generator to the garbage collector.
    async with (
        _open_call(core, method, data, context) as (request, caller),
        aclosing(method.run(request, caller)) as replies,
    ):
        is_first = True
        async for reply in replies:
            # The headers wait for the first reply, because gRPC retries only calls that got none.
            if is_first:
                await _send_headers(context, caller.record)
                is_first = False
            await _send(context, context.write(reply.SerializeToString()))


@asynccontextmanager
async def _open_call(
    core: Core, method: RpcMethod[Any], data: bytes, context: Context
) -> AsyncIterator[tuple[Message, Caller]]:
    """Authorizes a call, decodes its request, and turns any error in the block into its status."""
    headers = headers_of(context)
    record = CallRecord.start(headers, context.time_remaining())
    request = None
    try:
        with core.authorize(method.call_name, headers, record) as caller:
            request = method.decode(data)
            yield request, caller
    except Exception as error:
        await _abort(context, error, request, *record.reply_headers.items())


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
    await context.abort(code, message, (*trailers, *more_trailers))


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
