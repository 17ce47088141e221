"""Anthropic's shape of an error."""

from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.http_call import Body, Dialect
from nanoserve.router.api.openai.errors import error_object

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error_body(error: NanoserveError, status: int) -> Body:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": error_object(error, kind)}


ANTHROPIC = Dialect(error_body=anthropic_error_body, names_events=True)
