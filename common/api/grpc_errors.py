"""Converts a NanoserveError to a gRPC status in the router, and back again in a client."""

import json
import math
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from nanoserve.common.api.proto_paths import field_from_proto, field_to_proto
from nanoserve.common.errors import NanoserveError, Reason, first_line

_ERROR_DOMAIN = "nanoserve"
# gRPC's standard trailer that tells a client how long to wait before it retries.
_PUSHBACK_TRAILER = "grpc-retry-pushback-ms"
# Clients drop a status whose trailers pass 8 KiB. They hold the message once with up to three
# characters for each byte, and twice more in base64.
_MAX_MESSAGE_BYTES = 1000
# The reasons that we give to failures of gRPC itself, by status code.
_TRANSPORT_REASONS = {
    "UNAVAILABLE": Reason.UNAVAILABLE,
    "CANCELLED": Reason.UNAVAILABLE,  # the server ran out of time to drain
    "DEADLINE_EXCEEDED": Reason.DEADLINE_EXCEEDED,
    "RESOURCE_EXHAUSTED": Reason.REQUEST_TOO_LARGE,  # the message is over the size limit
}


def error_status(error: NanoserveError, request: Message | None = None) -> status_pb2.Status:
    """Returns the status with its details. A field at fault is named by its path in `request`."""
    message = _shortened(error.message)
    metadata = {name: json.dumps(number) for name, number in error.numbers.items()}
    details: list[Message] = [
        error_details_pb2.ErrorInfo(reason=error.reason, domain=_ERROR_DOMAIN, metadata=metadata)
    ]
    if error.field is not None:
        path = error.field if request is None else field_to_proto(error.field, request)
        violation = {"field": path, "description": message}
        details.append(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.retry_after is not None:
        retry_info = error_details_pb2.RetryInfo()
        retry_info.retry_delay.FromMilliseconds(_milliseconds(error.retry_after))
        details.append(retry_info)

    code = grpc.StatusCode[error.reason.status]
    status = status_pb2.Status(code=code.value[0], message=message)
    for detail in details:
        status.details.add().Pack(detail)
    return status


def error_to_status(
    error: NanoserveError, request: Message | None = None
) -> tuple[grpc.StatusCode, str, tuple[Any, ...]]:
    """Returns the arguments for `context.abort`: the code, the message and the trailers."""
    status = error_status(error, request)
    trailers = *rpc_status.to_status(status).trailing_metadata, *retry_trailers(error).items()
    return grpc.StatusCode[error.reason.status], status.message, trailers


def retry_trailers(error: NanoserveError) -> dict[str, str]:
    if error.retry_after is None:
        return {}
    return {_PUSHBACK_TRAILER: str(_milliseconds(error.retry_after))}


def error_from_call(call: Any, address: str) -> NanoserveError:
    """`call` is the RpcError that a blocking or an asyncio call raised."""
    trailers: dict[str, Any] = dict(iter(call.trailing_metadata() or ()))
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    info = error_details_pb2.ErrorInfo()
    bad_request = error_details_pb2.BadRequest()
    for detail in status.details:
        # Unpack does nothing if the detail is of another type.
        detail.Unpack(info)
        detail.Unpack(bad_request)
    if info.domain != _ERROR_DOMAIN or info.reason not in list(Reason):
        reason = _TRANSPORT_REASONS.get(call.code().name, Reason.INTERNAL)
        if reason is Reason.REQUEST_TOO_LARGE and "metadata size" in (call.details() or ""):
            reason = Reason.HEADERS_TOO_LARGE
        if _is_http_address(address, call.details() or ""):
            advice = "give the gRPC address from the server's line 'ready', such as 127.0.0.1:50051"
            message = f"{address} is an HTTP address; {advice}"
            return NanoserveError(reason, message, field="address")
        cause = first_line(Exception(call.details() or call.code().name))
        return NanoserveError(reason, f"the call to {address} failed: {cause}")

    violations = bad_request.field_violations
    pushback = trailers.get(_PUSHBACK_TRAILER)
    return NanoserveError(
        Reason(info.reason),
        call.details(),
        retry_after=None if pushback is None else int(pushback) / 1000,
        field=field_from_proto(violations[0].field) if violations else None,
        limit=json.loads(info.metadata.get("limit", "null")),
        value=json.loads(info.metadata.get("value", "null")),
    )


def _shortened(message: str) -> str:
    encoded = message.encode(errors="replace")
    ending = "..." if len(encoded) > _MAX_MESSAGE_BYTES else ""
    return encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore") + ending


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _is_http_address(address: str, details: str) -> bool:
    """Whether it is a URL, or gRPC met a server that speaks only HTTP/1, with or without TLS."""
    is_url = address.startswith(("http://", "https://"))
    return is_url or "http1.x server" in details or "missing selected ALPN" in details
