"""Converts a NanoserveError to a gRPC status in the router, and back again in a client."""

import math
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from nanoserve.common.errors import NanoserveError, Reason, first_line

_ERROR_DOMAIN = "nanoserve"
# gRPC's standard trailer that tells a client how long to wait before it retries.
_PUSHBACK_TRAILER = "grpc-retry-pushback-ms"
# The reasons that we give to failures of gRPC itself, by status code.
_TRANSPORT_REASONS = {
    "UNAVAILABLE": Reason.UNAVAILABLE,
    "CANCELLED": Reason.UNAVAILABLE,  # the server ran out of time to drain
    "DEADLINE_EXCEEDED": Reason.DEADLINE_EXCEEDED,
    "RESOURCE_EXHAUSTED": Reason.PROMPT_TOO_LONG,  # the message is over the size limit
}


def error_to_status(error: NanoserveError) -> tuple[grpc.StatusCode, str, tuple[Any, ...]]:
    """Returns the arguments for `context.abort`: the code, the message and the trailers."""
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=_ERROR_DOMAIN))
    code = grpc.StatusCode[error.reason.status]
    status = status_pb2.Status(code=code.value[0], message=error.message, details=[detail])
    trailers: tuple[Any, ...] = tuple(rpc_status.to_status(status).trailing_metadata)
    if error.retry_after is not None:
        milliseconds = math.ceil(error.retry_after * 1000)
        trailers += ((_PUSHBACK_TRAILER, str(milliseconds)),)
    return code, error.message, trailers


def error_from_call(call: Any, address: str) -> NanoserveError:
    """`call` is the RpcError that a blocking or an asyncio call raised."""
    trailers: dict[str, Any] = dict(iter(call.trailing_metadata() or ()))
    retry_after = None
    if _PUSHBACK_TRAILER in trailers:
        retry_after = int(trailers[_PUSHBACK_TRAILER]) / 1000
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    info = error_details_pb2.ErrorInfo()
    for detail in status.details:
        is_ours = detail.Unpack(info) and info.domain == _ERROR_DOMAIN
        if is_ours and info.reason in list(Reason):
            return NanoserveError(Reason(info.reason), call.details(), retry_after)
    reason = _TRANSPORT_REASONS.get(call.code().name, Reason.INTERNAL)
    cause = first_line(Exception(call.details() or call.code().name))
    return NanoserveError(reason, f"the call to {address} failed: {cause}")
