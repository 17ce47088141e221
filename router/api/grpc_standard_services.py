"""gRPC's standard services: health, and both versions of reflection.

Their streams stay open while they are idle, and a drain would wait for them. So each stream ends
when the router sets the event `end_streams`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.rpc import error_details_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nanoserve.protos import admin_pb2, inference_pb2
from nanoserve.router.api.grpc_uploads import Context
from nanoserve.router.api.inference_methods import SERVICE_NAME

_LISTED_SERVICES = (
    SERVICE_NAME,
    "nanoserve.v1.AdminService",
    health.SERVICE_NAME,
    reflection.SERVICE_NAME,
)
# The library has only v1alpha. The messages of v1 are the same, under another package's name.
_REFLECTION_SERVICES = "grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME
_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


class HealthService(health.aio.HealthServicer):
    """Implements grpc.health.v1. "liveness" is always serving, and the others only when ready."""

    def __init__(self, server: grpc.aio.Server, end_streams: asyncio.Event) -> None:
        super().__init__()
        self._end_streams = end_streams
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    async def set_readiness(self, is_ready: bool) -> None:
        await self.set("liveness", _SERVING)
        for service in "", SERVICE_NAME:
            await self.set(service, _SERVING if is_ready else _NOT_SERVING)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:
        await _run_until(self._end_streams, super().Watch(request, context))


def add_reflection(server: grpc.aio.Server, end_streams: asyncio.Event) -> None:
    servicer: Any = reflection.aio.ReflectionServicer(_LISTED_SERVICES, _public_files())

    async def answer_each(requests: AsyncIterator[object], context: Context) -> None:
        async for response in servicer.ServerReflectionInfo(requests, context):
            await context.write(response)

    async def reflect(requests: AsyncIterator[object], context: Context) -> None:
        await _run_until(end_streams, answer_each(requests, context))

    handler: Any = grpc.stream_stream_rpc_method_handler(
        reflect,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": handler}
    for name in _REFLECTION_SERVICES:
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])


def _public_files() -> DescriptorPool:
    """Our stubs and the library's are in different pools, and reflection reads only one."""
    pool = DescriptorPool()
    for module in inference_pb2, admin_pb2, health_pb2, reflection_pb2, error_details_pb2:
        _add_file(pool, module.DESCRIPTOR)
    return pool


def _add_file(pool: DescriptorPool, file: FileDescriptor) -> None:
    for dependency in file.dependencies:
        _add_file(pool, dependency)
    pool.AddSerializedFile(file.serialized_pb)


async def _run_until(event: asyncio.Event, work: Awaitable[object]) -> None:
    """Awaits `work`, but cancels it as soon as the event is set."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(event.wait())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()  # raises if the work failed
    finally:
        for task in tasks:
            task.cancel()
