"""Anthropic's shape of an error."""

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.http_call import Body, Dialect

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error_body(error: NanoserveError, status: int) -> Body:
    message = error.message
    if error.reason == Reason.PROMPT_TOO_LONG:
        # Claude Code recognizes this failure by these words, and then compacts its conversation.
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.reason}}


ANTHROPIC = Dialect(error_body=anthropic_error_body, names_events=True)
