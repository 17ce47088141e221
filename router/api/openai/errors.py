"""OpenAI's shape of an error, which every route uses unless its API has a shape of its own."""

from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.http_call import Body, Dialect

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: NanoserveError, status: int) -> Body:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.reason}}


OPENAI = Dialect(error_body=error_body, end_of_stream=b"data: [DONE]\n\n")
