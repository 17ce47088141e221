"""gRPC's standard services: health, and both versions of reflection.

Their streams stay open while idle. Each ends when the router drains, which would otherwise wait.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nanoserve.router.api.grpc_service import Context

_INFERENCE = "nanoserve.v1.InferenceService"
_LISTED = _INFERENCE, "nanoserve.v1.AdminService", health.SERVICE_NAME, reflection.SERVICE_NAME
# The library has only v1alpha. The messages of v1 are the same, under another package's name.
_REFLECTION_SERVICES = "grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME
_States = health_pb2.HealthCheckResponse


class Health(health.aio.HealthServicer):
    """grpc.health.v1. The service "liveness" always serves, and the others once it is ready."""

    def __init__(self, server: grpc.aio.Server, is_draining: asyncio.Event) -> None:
        super().__init__()
        self._is_draining = is_draining
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    async def set_readiness(self, is_ready: bool) -> None:
        await self.set("liveness", _States.SERVING)
        for service in "", _INFERENCE:
            await self.set(service, _States.SERVING if is_ready else _States.NOT_SERVING)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:
        await _until(self._is_draining, super().Watch(request, context))


def add_reflection(server: grpc.aio.Server, is_draining: asyncio.Event) -> None:
    servicer: Any = reflection.aio.ReflectionServicer(_LISTED)

    async def answer_each(requests: AsyncIterator[object], context: Context) -> None:
        async for response in servicer.ServerReflectionInfo(requests, context):
            await context.write(response)

    async def reflect(requests: AsyncIterator[object], context: Context) -> None:
        await _until(is_draining, answer_each(requests, context))

    handler: Any = grpc.stream_stream_rpc_method_handler(
        reflect,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": handler}
    for name in _REFLECTION_SERVICES:
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])


async def _until(event: asyncio.Event, stream: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(stream), asyncio.ensure_future(event.wait())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
