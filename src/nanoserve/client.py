"""The Python clients. They resume a stream if its router goes away, and do not import torch."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from typing import Any, Self, Unpack

import grpc

from nanoserve.client_core import (
    BaseClient,
    CallOptions,
    EmbedOptions,
    PromptOrMessages,
    RerankOptions,
    ResumableStream,
    RetryingCall,
    detokenize_request,
    embed_request,
    rerank_request,
    tokenize_request,
)
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.pooling import EmbeddingInput, RankedDocument
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.protos import inference_pb2 as pb


class Client(BaseClient[grpc.Channel]):
    """A blocking gRPC client for one or more routers. Threads may share it."""

    _grpc_module = grpc

    def generate(
        self,
        prompt: PromptOrMessages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> Completion:
        """Returns the whole answer. The prompt is text, token ids, chat messages or a Chat."""
        return join(list(self.stream(prompt, sampling_params, **options)))

    def stream(
        self,
        prompt: PromptOrMessages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> Generator[Completion, None, None]:
        """Yields the answer in pieces. Closing the generator cancels the request."""
        return self._stream(ResumableStream(self, prompt, sampling_params, options))

    def embed(
        self, inputs: EmbeddingInput | Iterable[EmbeddingInput], **options: Unpack[EmbedOptions]
    ) -> list[list[float]]:
        """Returns an embedding for each text or list of token ids, in order."""
        response = self._call("Embed", embed_request(inputs, options), options.get("timeout"))
        return [list(embedding.values) for embedding in response.embeddings]

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[RankedDocument]:
        """Scores each document against the query, and returns the best first."""
        request = rerank_request(query, documents, options)
        response = self._call("Rerank", request, options.get("timeout"))
        return [RankedDocument(result.index, result.score) for result in response.results]

    def tokenize(self, prompt: str | Chat | Sequence[Json], model: str = "") -> list[int]:
        return list(self._call("Tokenize", tokenize_request(prompt, model)).token_ids)

    def detokenize(self, token_ids: Sequence[int], model: str = "") -> str:
        return str(self._call("Detokenize", detokenize_request(token_ids, model)).text)

    def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        request = pb.GetModelInfoRequest(model=model)
        info: pb.GetModelInfoResponse = self._call("GetModelInfo", request)
        return info

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, request: object, timeout: float | None = None) -> Any:
        call = RetryingCall(self, method, request, timeout)
        while True:
            try:
                response = call.start_attempt()
            except grpc.RpcError as failure:
                time.sleep(call.retry_delay(failure))
            else:
                call.record_success()
                return response

    def _stream(self, stream: ResumableStream) -> Generator[Completion, None, None]:
        while True:
            grpc_call = stream.start_attempt()
            failure = None
            try:
                for response in grpc_call:
                    piece = stream.receive(response)
                    yield piece
                    if piece.usage:  # only the last piece has it
                        return
            except grpc.RpcError as error:
                failure = error
            finally:
                grpc_call.cancel()
            time.sleep(stream.retry_delay(failure))


class AsyncClient(BaseClient[grpc.aio.Channel]):
    """The asyncio version of Client. The tasks of one event loop may share it."""

    _grpc_module = grpc.aio

    async def generate(
        self,
        prompt: PromptOrMessages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> Completion:
        return join([piece async for piece in self.stream(prompt, sampling_params, **options)])

    def stream(
        self,
        prompt: PromptOrMessages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Completion, None]:
        return self._stream(ResumableStream(self, prompt, sampling_params, options))

    async def embed(
        self, inputs: EmbeddingInput | Iterable[EmbeddingInput], **options: Unpack[EmbedOptions]
    ) -> list[list[float]]:
        response = await self._call("Embed", embed_request(inputs, options), options.get("timeout"))
        return [list(embedding.values) for embedding in response.embeddings]

    async def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[RankedDocument]:
        request = rerank_request(query, documents, options)
        response = await self._call("Rerank", request, options.get("timeout"))
        return [RankedDocument(result.index, result.score) for result in response.results]

    async def tokenize(self, prompt: str | Chat | Sequence[Json], model: str = "") -> list[int]:
        response = await self._call("Tokenize", tokenize_request(prompt, model))
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], model: str = "") -> str:
        response = await self._call("Detokenize", detokenize_request(token_ids, model))
        return str(response.text)

    async def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        request = pb.GetModelInfoRequest(model=model)
        info: pb.GetModelInfoResponse = await self._call("GetModelInfo", request)
        return info

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object, timeout: float | None = None) -> Any:
        call = RetryingCall(self, method, request, timeout)
        while True:
            try:
                response = await call.start_attempt()
            except grpc.RpcError as failure:
                await asyncio.sleep(call.retry_delay(failure))
            else:
                call.record_success()
                return response

    async def _stream(self, stream: ResumableStream) -> AsyncGenerator[Completion, None]:
        while True:
            grpc_call = stream.start_attempt()
            failure = None
            try:
                async for response in grpc_call:
                    piece = stream.receive(response)
                    yield piece
                    if piece.usage:  # only the last piece has it
                        return
            except grpc.RpcError as error:
                failure = error
            finally:
                grpc_call.cancel()
            await asyncio.sleep(stream.retry_delay(failure))
