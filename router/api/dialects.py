"""Chooses the shape of an error for a request whose route belongs to no API, or to several."""

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.types import Scope

from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.anthropic.errors import ANTHROPIC
from nanoserve.router.api.connect.errors import CONNECT
from nanoserve.router.api.http_call import Dialect
from nanoserve.router.api.openai.errors import OPENAI
from nanoserve.router.request_ids import REQUEST_ID_HEADER, request_id_in


def dialect_of(scope: Scope) -> Dialect:
    if scope["path"].startswith("/nanoserve.v1."):
        return CONNECT
    # Anthropic's clients send their version header with every request.
    has_header = "anthropic-version" in HttpRequest(scope).headers
    return ANTHROPIC if has_header or scope["path"].startswith("/v1/messages") else OPENAI


def error_response(scope: Scope, error: NanoserveError, status: int) -> JSONResponse:
    """Answers a request that never becomes a call, and so has no id unless it brought one."""
    request_id = request_id_in(HttpRequest(scope).headers)
    headers = {REQUEST_ID_HEADER: request_id} if request_id else None
    return JSONResponse(dialect_of(scope).error_body(error, status), status, headers)
