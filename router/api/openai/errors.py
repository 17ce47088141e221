"""OpenAI's shape of an error, which every route uses unless its API has a shape of its own."""

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.http_call import Body, Dialect

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: NanoserveError, status: int) -> Body:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": error_object(error, kind)}


def error_object(error: NanoserveError, kind: str) -> Body:
    """Returns what a body has under "error". `kind` is the API's own name for the status."""
    message = error.message
    if error.reason == Reason.PROMPT_TOO_LONG:
        # LangChain and Claude Code recognize an overflow by these words, and shorten the chat.
        message = f"prompt is too long: {message}"
    described = {"message": message, "type": kind, "param": error.field, "code": error.reason}
    return described | error.numbers


OPENAI = Dialect(error_body=error_body, end_of_stream=b"data: [DONE]\n\n")
