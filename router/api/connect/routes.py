"""The routes of Connect and gRPC-Web: one for each method of the inference service."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.connect.call import ConnectCall
from nanoserve.router.api.connect.grpc_web_text import TEXT_TYPE, TextFormatCall
from nanoserve.router.api.dialects import error_response
from nanoserve.router.api.http_transfer import HttpTransfer
from nanoserve.router.api.inference_methods import (
    SERVICE_NAME,
    InferenceMethods,
    StreamingMethod,
    UnaryMethod,
)
from nanoserve.router.core import Core

_ENVELOPE_BYTES = 5  # before a message in a stream, or in gRPC-Web
_UNARY_TYPES = "application/json", "application/proto"
_STREAMING_TYPES = "application/connect+json", "application/connect+proto"
_GRPC_WEB_TYPES = (
    "application/grpc-web",
    "application/grpc-web+proto",
    "application/grpc-web+json",
    TEXT_TYPE,
    f"{TEXT_TYPE}+proto",
)
# The library gets only these headers. Without those that accept compression, it compresses no
# reply, as gRPC does not. That would stall the event loop, and make a stream's messages larger.
_PROTOCOL_HEADERS = (
    "connect-protocol-version",
    "connect-timeout-ms",
    "grpc-timeout",
    "content-length",
    "content-encoding",
    "connect-content-encoding",
    "grpc-encoding",
)


def connect_routes(core: Core) -> list[Route]:
    return [
        Route(f"/{SERVICE_NAME}/{method.name}", _ConnectEndpoint(core, method), methods=["POST"])
        for method in InferenceMethods(core).methods()
    ]


@dataclass(frozen=True)
class _ConnectEndpoint:
    """One method's ASGI app."""

    core: Core
    method: UnaryMethod | StreamingMethod

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if content_type not in self._content_types:
            await self._unsupported(scope, content_type)(scope, receive, send)
            return

        scope = {**scope, "headers": _headers_for_library(headers, content_type)}
        is_text = content_type.startswith(TEXT_TYPE)
        max_bytes = MAX_REQUEST_BYTES + _ENVELOPE_BYTES
        if is_text:
            max_bytes += max_bytes // 2  # base64 adds a third, and some padding
        # When the router stops, it cancels the open calls, and uvicorn would log each as a failure.
        with (
            HttpTransfer(scope, receive, send, max_bytes) as transfer,
            suppress(asyncio.CancelledError),
        ):
            call = ConnectCall(self.core, self.method, headers, transfer)
            if is_text:
                await TextFormatCall(transfer.receive, transfer.send).run(call.run, scope)
            else:
                await call.run(scope, transfer.receive, transfer.send)

    @property
    def _content_types(self) -> tuple[str, ...]:
        is_streaming = isinstance(self.method, StreamingMethod)
        return *(_STREAMING_TYPES if is_streaming else _UNARY_TYPES), *_GRPC_WEB_TYPES

    def _unsupported(self, scope: Scope, content_type: str) -> JSONResponse:
        accepted = ", ".join(self._content_types)
        message = f"{self.method.name} takes the Content-Type {accepted}, not {quote(content_type)}"
        if content_type.partition("+")[0] == "application/grpc":
            message = "this is the HTTP port, which has Connect and gRPC-Web; gRPC is on grpc_port"
        error = NanoserveError(Reason.INVALID_FIELD, message, field=None)
        response = error_response(scope, error, 415)
        response.headers["accept-post"] = accepted
        return response


def _headers_for_library(headers: Headers, content_type: str) -> list[tuple[bytes, bytes]]:
    kept = {name: headers[name] for name in _PROTOCOL_HEADERS if name in headers}
    kept["content-type"] = content_type
    # The library would fail on bytes that are not UTF-8.
    return [(name.encode(), value.encode("ascii", "replace")) for name, value in kept.items()]
