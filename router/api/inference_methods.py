"""The methods of nanoserve.v1.InferenceService. gRPC, Connect and gRPC-Web all run these.

A transport authorizes the call, passes the request's message, and sends the replies or the error.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from nanoserve.common.api import conversion
from nanoserve.common.api.completion import is_large
from nanoserve.common.api.pooling import embedding_request_from_proto, reranking_request_from_proto
from nanoserve.common.cluster.protocol import pooled_values
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos import inference_pb2 as pb
from nanoserve.router.api.field_count import check_field_count
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.core import Caller, Core
from nanoserve.router.model_info import describe_model
from nanoserve.router.pooling_call import PooledCall, run_pooling
from nanoserve.router.text.pooling import ranking

SERVICE_NAME = "nanoserve.v1.InferenceService"

ModelRequest = TypeVar("ModelRequest", pb.GenerateRequest, pb.EmbedRequest, pb.RerankRequest)
Parsed = TypeVar("Parsed")
Output = TypeVar("Output")


@dataclass(frozen=True)
class RpcMethod(Generic[Output]):
    """One method of the service."""

    name: str
    call_name: str  # as it appears in metrics and logs
    request_type: type[Message]
    run: Callable[[Any, Caller], Output]

    def decode(self, data: bytes) -> Message:
        """Reads a request in protobuf's binary format."""
        check_field_count(data, self.request_type)
        try:
            return self.request_type.FromString(data)
        except DecodeError:
            message = f"the message is not a valid {self.request_type.DESCRIPTOR.full_name}"
            raise NanoserveError(Reason.INVALID_FIELD, message, field=None) from None


class UnaryMethod(RpcMethod[Awaitable[Message]]):
    """A method that has one reply."""


class StreamingMethod(RpcMethod[AsyncGenerator[Message, None]]):
    """A method that yields its replies. Closing the generator cancels the request."""


class InferenceMethods:
    """Converts between the public proto's messages and the core's requests and pieces."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._text_threads = core.text_threads

    def methods(self) -> list[UnaryMethod | StreamingMethod]:
        return [
            UnaryMethod("Generate", "generate", pb.GenerateRequest, self._generate),
            StreamingMethod("GenerateStream", "generate", pb.GenerateRequest, self._stream),
            UnaryMethod("Embed", "embed", pb.EmbedRequest, self._embed),
            UnaryMethod("Rerank", "rerank", pb.RerankRequest, self._rerank),
            UnaryMethod("Tokenize", "tokenize", pb.TokenizeRequest, self._tokenize),
            UnaryMethod("Detokenize", "detokenize", pb.DetokenizeRequest, self._detokenize),
            UnaryMethod("GetModelInfo", "model_info", pb.GetModelInfoRequest, self._model_info),
        ]

    async def _generate(self, request: pb.GenerateRequest, caller: Caller) -> pb.GenerateResponse:
        call = await self._prepare(request, caller)
        if request.resume_receipt:
            self._core.open_receipt(request, call)
        [answer] = await self._core.complete(call)
        write = partial(conversion.answer_to_proto, answer, request.model or call.model.name)
        return await self._write(write, caller) if is_large(answer) else write()

    async def _stream(
        self, request: pb.GenerateRequest, caller: Caller
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        call = await self._prepare(request, caller)
        model = request.model or call.model.name
        receipt = self._core.open_receipt(request, call)
        is_first = True
        async with aclosing(self._core.stream(call, caller)) as pieces:
            async for _, piece in pieces:
                if (piece.logprobs or piece.prompt_logprobs) and is_large(piece):
                    write = partial(conversion.piece_to_proto, piece, model, is_first)
                    response = await self._write(write, caller)
                else:
                    response = conversion.piece_to_proto(piece, model, is_first)
                if receipt:
                    response.receipt = receipt.add(piece.index, piece.token_ids)
                yield response
                is_first = False

    async def _embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        parsed = await self._parse(embedding_request_from_proto, request, caller)
        pooled = await run_pooling(self._core, parsed, request.ByteSize(), caller)
        return await self._write(partial(_embed_response, pooled, parsed.dimensions), caller)

    async def _rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        parsed = await self._parse(reranking_request_from_proto, request, caller)
        pooled = await run_pooling(self._core, parsed, request.ByteSize(), caller)
        ranked = ranking(pooled.inputs, parsed.top_n)
        results = [pb.RerankResult(index=index, score=score) for index, score in ranked]
        return pb.RerankResponse(results=results, **_describe_call(pooled))

    async def _tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        def tokenize() -> pb.TokenizeResponse:
            pipeline = caller.models.find(request.model).pipeline
            token_ids = pipeline.encode(conversion.prompt_from_proto(request))
            return pb.TokenizeResponse(token_ids=token_ids)

        return await self._on_thread(tokenize, request, caller)

    async def _detokenize(
        self, request: pb.DetokenizeRequest, caller: Caller
    ) -> pb.DetokenizeResponse:
        def detokenize() -> pb.DetokenizeResponse:
            pipeline = caller.models.find(request.model).pipeline
            return pb.DetokenizeResponse(text=pipeline.decode(request.token_ids))

        return await self._on_thread(detokenize, request, caller)

    async def _model_info(
        self, request: pb.GetModelInfoRequest, caller: Caller
    ) -> pb.GetModelInfoResponse:
        models = caller.models
        deployment = models.find(request.model)
        model = deployment.dispatcher.model_for_new_call()
        name = request.model or model.name
        # An adapter's fingerprint may need its files read, which must not block the loop.
        describe = partial(describe_model, model.pipeline, model.capabilities, name)
        info = await self._text_threads.run(
            0, describe, caller.tenant.name, may_be_slow=name != model.name
        )
        info.models[:] = [served for each in models for served in each.names]
        info.adapters[:] = models.adapters_of(deployment)
        return info

    async def _on_thread(
        self, work: Callable[[], Output], request: Message, caller: Caller
    ) -> Output:
        """Even a small request may render a chat template, or look for an adapter's folder."""
        num_bytes = request.ByteSize()
        return await self._text_threads.run(num_bytes, work, caller.tenant.name, may_be_slow=True)

    async def _write(self, write: Callable[[], Output], caller: Caller) -> Output:
        return await self._text_threads.write_reply(write, caller.tenant.name)

    async def _prepare(self, message: pb.GenerateRequest, caller: Caller) -> ModelCall:
        request = await self._parse(conversion.request_from_proto, message, caller)
        return await self._core.prepare([request], message.ByteSize(), caller)

    async def _parse(
        self, parse: Callable[[ModelRequest], Parsed], message: ModelRequest, caller: Caller
    ) -> Parsed:
        message.request_id = message.request_id or caller.record.request_id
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
