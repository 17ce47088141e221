"""Chooses the shape of an error for a request whose route belongs to no API, or to several."""

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.types import Scope

from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.anthropic.errors import ANTHROPIC
from nanoserve.router.api.http_call import Dialect
from nanoserve.router.api.openai.errors import OPENAI


def dialect_of(scope: Scope) -> Dialect:
    """Anthropic's clients send their version header with every request."""
    has_header = "anthropic-version" in HttpRequest(scope).headers
    return ANTHROPIC if has_header or scope["path"].startswith("/v1/messages") else OPENAI


def error_response(scope: Scope, error: NanoserveError, status: int) -> JSONResponse:
    return JSONResponse(dialect_of(scope).error_body(error, status), status)
