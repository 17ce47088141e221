"""nanoserve.v1.InferenceService."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

import grpc

from nanoserve.common.api import conversion
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.grpc_errors import error_to_status
from nanoserve.common.api.sampling_params import sampling_to_proto
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.inference_pb2_grpc import InferenceServiceServicer
from nanoserve.router.call_record import as_known
from nanoserve.router.core import Caller, Core
from nanoserve.router.text_threads import LIGHT_BYTES

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class GrpcFront(InferenceServiceServicer):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._heavy_work = core.heavy_work

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._generating(request, context) as pieces:
            answer = join([piece async for _, piece in pieces])
            return conversion.answer_to_proto(answer, request.model or self._core.model_name)

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        # It writes: gRPC cancels a coroutine at once, but leaves a generator to the collector.
        is_first, model = True, request.model or self._core.model_name
        async with self._generating(request, context) as pieces:
            async for _, piece in pieces:
                await _write(context, conversion.piece_to_proto(piece, model, is_first))
                is_first = False

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        def tokenize() -> pb.TokenizeResponse:
            self._core.pipeline.check_model(request.model)
            token_ids = self._core.pipeline.encode(conversion.prompt_from_proto(request))
            return pb.TokenizeResponse(token_ids=token_ids)

        async with self._call("tokenize", context) as (tenant, _):
            return await self._heavy_work.run(request.ByteSize(), tokenize, tenant.name)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        def detokenize() -> pb.DetokenizeResponse:
            self._core.pipeline.check_model(request.model)
            return pb.DetokenizeResponse(text=self._core.pipeline.decode(request.token_ids))

        async with self._call("detokenize", context) as (tenant, _):
            return await self._heavy_work.run(request.ByteSize(), detokenize, tenant.name)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with self._call("model_info", context) as (tenant, _):
            served = self._core.dispatcher.model()
            pipeline, engine = served.pipeline, served.engine
            name = pipeline.check_model(request.model)
            # An adapter's files may have to be read.
            size = 0 if name == pipeline.model_name else LIGHT_BYTES + 1
            identify = partial(pipeline.fingerprint, engine, name)
            return pb.GetModelInfoResponse(
                model=name,
                fingerprint=await self._heavy_work.run(size, identify, tenant.name),
                adapters=pipeline.adapter_names,
                max_seq_len=engine.max_seq_len,
                vocab_size=pipeline.vocab_size,
                eos_token_ids=pipeline.generation.eos_token_ids,
                default_sampling=sampling_to_proto(pipeline.generation.defaults),
                has_chat_template=pipeline.template.source is not None,
                dtype=engine.dtype,
                kernels=engine.kernels,
                batch_invariant=engine.batch_invariant,
                tensor_parallel_size=engine.tensor_parallel_size,
                pipeline_parallel_size=engine.pipeline_parallel_size,
                max_num_seqs=engine.max_num_seqs,
                kvcache_block_size=engine.block_size,
                num_kvcache_blocks=engine.num_blocks,
            )

    @asynccontextmanager
    async def _call(self, name: str, context: Context) -> AsyncIterator[Caller]:
        async with errors_as_status(context):
            with self._core.admit(name, headers_of(context), context.time_remaining()) as caller:
                yield caller

    @asynccontextmanager
    async def _generating(
        self, message: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[AsyncIterator[tuple[int, Completion]]]:
        async with self._call("generate", context) as caller:
            caller.record.request_id = message.request_id
            size, parse = message.ByteSize(), partial(conversion.request_from_proto, message)
            request = await self._heavy_work.run(size, parse, caller.tenant.name)
            prepared = await self._core.prepare([request], size, caller)
            async with aclosing(self._core.stream(prepared, caller)) as pieces:
                yield pieces


def is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a client leaves just before the last status can be sent."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "ExecuteBatchError"


def headers_of(context: Context) -> dict[str, str]:
    """Of a header that is repeated, the first."""
    return {key: str(value) for key, value in reversed(list(context.invocation_metadata() or ()))}


async def _write(context: Context, message: pb.GenerateStreamResponse) -> None:
    try:
        await context.write(message)
    except Exception as error:
        if context.done() or type(error).__name__ == "ExecuteBatchError":  # the client has left
            raise asyncio.CancelledError from error
        raise


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        if context.done():
            raise asyncio.CancelledError from error
        await context.abort(*error_to_status(as_known(error)))
