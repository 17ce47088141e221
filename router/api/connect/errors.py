"""Connect's shape of an error. Its code, message and details are those that gRPC would send."""

import base64

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from google.protobuf.message import Message
from protobuf import wkt

from nanoserve.common.api.grpc_errors import error_status
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.router.api.http_call import Body, Dialect
from nanoserve.router.api.http_transfer import request_too_large


def to_connect_error(
    error: NanoserveError, request: Message | None = None, code: Code | None = None
) -> ConnectError:
    """`code` replaces the one that the error's reason has."""
    status = error_status(error, request)
    details = [wkt.Any(type_url=each.type_url, value=each.value) for each in status.details]
    return ConnectError(code or Code[error.reason.status], status.message, details)


def from_library_error(error: ConnectError) -> NanoserveError:
    """Gives a reason to an error with which the library itself has ended a call."""
    if error.code is Code.DEADLINE_EXCEEDED:
        return NanoserveError(Reason.DEADLINE_EXCEEDED, "the request's deadline passed")
    if error.code is Code.RESOURCE_EXHAUSTED:
        return request_too_large()
    # The others say what is wrong with the framing or the compression of the request.
    return NanoserveError(Reason.INVALID_FIELD, first_line(error), field=None)


def _error_body(error: NanoserveError, status: int) -> Body:
    """Writes an error for a request that does not get as far as the library."""
    converted = to_connect_error(error, code=Code.UNIMPLEMENTED if status == 404 else None)
    details = [
        {"type": each.type_name, "value": base64.b64encode(each.message_bytes).decode().rstrip("=")}
        for each in converted.details
    ]
    return {"code": converted.code.value, "message": converted.message, "details": details}


CONNECT = Dialect(error_body=_error_body)
