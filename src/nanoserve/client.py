"""gRPC clients that resume a stream when its router goes away. They import no torch."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Self, Unpack

import grpc

from nanoserve.client_core import (
    Attempts,
    CallOptions,
    PromptOrMessages,
    Routers,
    StreamAttempts,
    detokenize_request,
    tokenize_request,
)
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.protos import inference_pb2 as pb


class Client(Routers[grpc.Channel]):
    """Safe to share between threads."""

    _library = grpc

    def generate(
        self,
        prompt: PromptOrMessages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> Completion:
        """The whole answer to text, token ids, chat messages or a Chat."""
        return join(list(self.stream(prompt, sampling_params, **options)))

    def stream(
        self,
        prompt: PromptOrMessages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> Generator[Completion, None, None]:
        """The answer in pieces. Close it to cancel."""
        return self._stream(StreamAttempts(self, prompt, sampling_params, options))

    def tokenize(self, prompt: str | Chat | Sequence[Json]) -> list[int]:
        return list(self._call("Tokenize", tokenize_request(prompt)).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._call("Detokenize", detokenize_request(token_ids)).text)

    def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        info: pb.GetModelInfoResponse = self._call(
            "GetModelInfo", pb.GetModelInfoRequest(model=model)
        )
        return info

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, request: object) -> Any:
        attempts = Attempts(self, method, request, timeout=None)
        while True:
            try:
                response = attempts.start()
            except grpc.RpcError as failure:
                time.sleep(attempts.failed(failure))
            else:
                attempts.succeeded()
                return response

    def _stream(self, attempts: StreamAttempts) -> Generator[Completion, None, None]:
        while True:
            call, failure = attempts.start(), None
            try:
                for response in call:
                    yield (piece := attempts.receive(response))
                    if piece.usage:
                        return
            except grpc.RpcError as error:
                failure = error
            finally:
                call.cancel()
            time.sleep(attempts.failed(failure))


class AsyncClient(Routers[grpc.aio.Channel]):
    """As Client, for the tasks of one event loop."""

    _library = grpc.aio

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
        return self._stream(StreamAttempts(self, prompt, sampling_params, options))

    async def tokenize(self, prompt: str | Chat | Sequence[Json]) -> list[int]:
        return list((await self._call("Tokenize", tokenize_request(prompt))).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((await self._call("Detokenize", detokenize_request(token_ids))).text)

    async def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        info: pb.GetModelInfoResponse = await self._call(
            "GetModelInfo", pb.GetModelInfoRequest(model=model)
        )
        return info

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object) -> Any:
        attempts = Attempts(self, method, request, timeout=None)
        while True:
            try:
                response = await attempts.start()
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.failed(failure))
            else:
                attempts.succeeded()
                return response

    async def _stream(self, attempts: StreamAttempts) -> AsyncGenerator[Completion, None]:
        while True:
            call, failure = attempts.start(), None
            try:
                async for response in call:
                    yield (piece := attempts.receive(response))
                    if piece.usage:
                        return
            except grpc.RpcError as error:
                failure = error
            finally:
                call.cancel()
            await asyncio.sleep(attempts.failed(failure))
