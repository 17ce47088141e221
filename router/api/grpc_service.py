"""Implements nanoserve.v1.InferenceService, the public gRPC API."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, TypeAlias, TypeVar

import grpc

from nanoserve.common.api import conversion
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.grpc_errors import error_to_status
from nanoserve.common.api.pooling import embedding_request_from_proto, reranking_request_from_proto
from nanoserve.common.cluster.protocol import pooled_values
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.inference_pb2_grpc import InferenceServiceServicer
from nanoserve.router.call_record import as_nanoserve_error
from nanoserve.router.core import Caller, Core
from nanoserve.router.model_info import describe_model
from nanoserve.router.pooling_call import PooledCall, run_pooling
from nanoserve.router.text.pooling import ranking
from nanoserve.router.text_threads import MAX_INLINE_MESSAGES

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Message = TypeVar("Message", pb.GenerateRequest, pb.EmbedRequest, pb.RerankRequest)
Parsed = TypeVar("Parsed")


class InferenceService(InferenceServiceServicer):
    """Converts between the public proto's messages and the core's requests and pieces."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._text_threads = core.text_threads

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._generating(request, context) as pieces:
            answer = join([piece async for _, piece in pieces])
            return conversion.answer_to_proto(answer, self._model_name(request))

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        # This writes its messages and does not yield them. When a client leaves, gRPC cancels a
        # coroutine at once, but it leaves a generator to the garbage collector.
        is_first = True
        async with self._generating(request, context) as pieces:
            model = self._model_name(request)
            async for _, piece in pieces:
                await _write(context, conversion.piece_to_proto(piece, model, is_first))
                is_first = False

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._authorize("embed", request, context) as caller:
            parsed = await self._parse(embedding_request_from_proto, request, caller)
            pooled = await run_pooling(self._core, parsed, request.ByteSize(), caller)
            return await asyncio.to_thread(_embed_response, pooled, parsed.dimensions)

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with self._authorize("rerank", request, context) as caller:
            parsed = await self._parse(reranking_request_from_proto, request, caller)
            pooled = await run_pooling(self._core, parsed, request.ByteSize(), caller)
            ranked = ranking(pooled.inputs, parsed.top_n)
            results = [pb.RerankResult(index=index, score=score) for index, score in ranked]
            return pb.RerankResponse(results=results, **_describe_call(pooled))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        def tokenize() -> pb.TokenizeResponse:
            pipeline = self._core.models.find(request.model).pipeline
            token_ids = pipeline.encode(conversion.prompt_from_proto(request))
            return pb.TokenizeResponse(token_ids=token_ids)

        async with self._authorize("tokenize", request, context) as caller:
            may_be_slow = len(request.chat.messages) > MAX_INLINE_MESSAGES
            return await self._text_threads.run(
                request.ByteSize(), tokenize, caller.tenant.name, may_be_slow
            )

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        def detokenize() -> pb.DetokenizeResponse:
            pipeline = self._core.models.find(request.model).pipeline
            return pb.DetokenizeResponse(text=pipeline.decode(request.token_ids))

        async with self._authorize("detokenize", request, context) as caller:
            return await self._text_threads.run(request.ByteSize(), detokenize, caller.tenant.name)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with self._authorize("model_info", request, context) as caller:
            models = self._core.models
            deployment = models.find(request.model)
            model = deployment.dispatcher.model_for_new_call()
            name = request.model or model.name
            # An adapter's fingerprint may need its files read, which must not block the loop.
            describe = partial(describe_model, model.pipeline, model.capabilities, name)
            info = await self._text_threads.run(
                0, describe, caller.tenant.name, may_be_slow=name != model.name
            )
            info.models[:] = [name for each in models for name in each.names]
            info.adapters[:] = models.adapters_of(deployment)
            return info

    def _model_name(self, request: pb.GenerateRequest) -> str:
        return request.model or self._core.models.find("", "generate").name

    @asynccontextmanager
    async def _authorize(
        self, call_name: str, request: Any, context: Context
    ) -> AsyncIterator[Caller]:
        """Authorizes a call, and turns any error inside the block into the call's status."""
        headers = headers_of(context)
        async with errors_as_status(context, request):
            with self._core.authorize(call_name, headers, context.time_remaining()) as caller:
                yield caller

    @asynccontextmanager
    async def _generating(
        self, message: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[AsyncIterator[tuple[int, Completion]]]:
        """Gives the pieces of the request's answer. Leaving the block cancels the request."""
        async with self._authorize("generate", message, context) as caller:
            request = await self._parse(conversion.request_from_proto, message, caller)
            call = await self._core.prepare([request], message.ByteSize(), caller)
            async with aclosing(self._core.stream(call, caller)) as pieces:
                yield pieces

    async def _parse(
        self, parse: Callable[[Message], Parsed], message: Message, caller: Caller
    ) -> Parsed:
        # The log gets the caller's id even if the rest of the message is refused.
        caller.record.request_id = message.request_id
        work = partial(parse, message)
        return await self._text_threads.run(message.ByteSize(), work, caller.tenant.name)


def _embed_response(pooled: PooledCall, dimensions: int | None) -> pb.EmbedResponse:
    response = pb.EmbedResponse(**_describe_call(pooled))
    for row in pooled.embeddings(dimensions):
        response.embeddings.add(values=pooled_values(row))
    return response


def _describe_call(pooled: PooledCall) -> dict[str, Any]:
    """Returns the fields that EmbedResponse and RerankResponse share."""
    return {
        "request_id": pooled.request_id,
        "model": pooled.model.name,
        "fingerprint": pooled.model.fingerprint,
        "usage": asdict(pooled.usage),
    }


@asynccontextmanager
async def errors_as_status(context: Context, request: Any = None) -> AsyncIterator[None]:
    """Ends the call with the status of any error that the block raises."""
    try:
        yield
    except Exception as error:
        if context.done():  # the client has left, so no status can be sent
            raise asyncio.CancelledError from error
        await context.abort(*error_to_status(as_nanoserve_error(error), request))


def headers_of(context: Context) -> dict[str, str]:
    """Returns a call's headers. If one is repeated, its first value counts."""
    headers: dict[str, str] = {}
    for key, value in context.invocation_metadata() or ():
        headers.setdefault(key, str(value))
    return headers


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters out the traceback that gRPC logs when a client leaves just before its status."""
    return not (record.exc_info and _is_send_failure(record.exc_info[1]))


async def _write(context: Context, message: pb.GenerateStreamResponse) -> None:
    """Sends a message. If the client has left, the call counts as cancelled and not as failed."""
    try:
        await context.write(message)
    except Exception as error:
        if context.done() or _is_send_failure(error):
            raise asyncio.CancelledError from error
        raise


def _is_send_failure(error: BaseException | None) -> bool:
    # gRPC does not export this class, so it is recognized by its name.
    return type(error).__name__ == "ExecuteBatchError"
