"""Errors to and from gRPC's statuses."""

import math
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from nanoserve.common.errors import NanoserveError, Reason, first_line

_ERROR_DOMAIN = "nanoserve"
_PUSHBACK = "grpc-retry-pushback-ms"
# Failures that come from gRPC itself.
_TRANSPORT_REASONS = {
    "UNAVAILABLE": Reason.UNAVAILABLE,
    "CANCELLED": Reason.UNAVAILABLE,  # by a server that has run out of time to drain
    "DEADLINE_EXCEEDED": Reason.DEADLINE_EXCEEDED,
    "RESOURCE_EXHAUSTED": Reason.PROMPT_TOO_LONG,  # a message over the size limit
}


def error_to_status(error: NanoserveError) -> tuple[grpc.StatusCode, str, tuple[Any, ...]]:
    """The code, the message and the trailers."""
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=_ERROR_DOMAIN))
    code = grpc.StatusCode[error.reason.status]
    status = status_pb2.Status(code=code.value[0], message=error.message, details=[detail])
    trailers: tuple[Any, ...] = tuple(rpc_status.to_status(status).trailing_metadata)
    if error.retry_after is not None:
        trailers += ((_PUSHBACK, str(math.ceil(error.retry_after * 1000))),)
    return code, error.message, trailers


def error_from_call(call: Any, address: str) -> NanoserveError:
    """From the error that a call raised, with or without asyncio."""
    trailers: dict[str, Any] = dict(iter(call.trailing_metadata() or ()))
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    info = error_details_pb2.ErrorInfo()
    retry_after = int(trailers[_PUSHBACK]) / 1000 if _PUSHBACK in trailers else None
    for detail in status.details:
        if detail.Unpack(info) and info.domain == _ERROR_DOMAIN and info.reason in list(Reason):
            return NanoserveError(Reason(info.reason), call.details(), retry_after)
    reason = _TRANSPORT_REASONS.get(call.code().name, Reason.INTERNAL)
    cause = first_line(Exception(call.details() or call.code().name))
    return NanoserveError(reason, f"the call to {address} failed: {cause}")
