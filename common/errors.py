"""The one exception type, its stable reasons and their statuses, and helpers for messages."""

import copy
import difflib
import random
from collections.abc import Iterable, Iterator
from enum import StrEnum

# From this length on, a misspelt word may have more than one slip.
_LONG_WORD = 12


class Reason(StrEnum):
    """Why something failed. Clients match on these names, and docs/api.md explains each."""

    # These reasons end one request.
    INVALID_FIELD = "INVALID_FIELD"
    EMPTY_PROMPT = "EMPTY_PROMPT"
    PROMPT_TOO_LONG = "PROMPT_TOO_LONG"
    REQUEST_TOO_LARGE = "REQUEST_TOO_LARGE"
    HEADERS_TOO_LARGE = "HEADERS_TOO_LARGE"
    TOKEN_OUT_OF_RANGE = "TOKEN_OUT_OF_RANGE"
    CHAT_TEMPLATE = "CHAT_TEMPLATE"
    INVALID_GRAMMAR = "INVALID_GRAMMAR"
    UNKNOWN_MODEL = "UNKNOWN_MODEL"
    MODEL_CHANGED = "MODEL_CHANGED"
    BAD_ADAPTER = "BAD_ADAPTER"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    OVERLOADED = "OVERLOADED"
    RATE_LIMITED = "RATE_LIMITED"
    DECLINED = "DECLINED"
    NOT_FINITE = "NOT_FINITE"
    CRASHES_WORKERS = "CRASHES_WORKERS"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"
    # These reasons stop a service from starting, or a command from finishing.
    INVALID_SETTING = "INVALID_SETTING"
    BAD_CHECKPOINT = "BAD_CHECKPOINT"
    UNSUPPORTED_MODEL = "UNSUPPORTED_MODEL"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    CANNOT_LISTEN = "CANNOT_LISTEN"
    MISMATCH = "MISMATCH"
    BAD_FILE = "BAD_FILE"

    @property
    def status(self) -> str:
        """The name of the gRPC status code."""
        return _GRPC_STATUSES.get(self, "INTERNAL")

    @property
    def http_status(self) -> int:
        return _OWN_HTTP_STATUSES.get(self) or _HTTP_STATUSES[self.status]


# A request that fails with one of these was rejected before any work was spent on it.
REJECTED_BEFORE_WORK = Reason.OVERLOADED, Reason.DECLINED

_GRPC_STATUSES = {
    Reason.INVALID_FIELD: "INVALID_ARGUMENT",
    Reason.EMPTY_PROMPT: "INVALID_ARGUMENT",
    Reason.PROMPT_TOO_LONG: "INVALID_ARGUMENT",
    Reason.REQUEST_TOO_LARGE: "RESOURCE_EXHAUSTED",  # as gRPC itself answers these two
    Reason.HEADERS_TOO_LARGE: "RESOURCE_EXHAUSTED",
    Reason.TOKEN_OUT_OF_RANGE: "INVALID_ARGUMENT",
    Reason.CHAT_TEMPLATE: "INVALID_ARGUMENT",
    Reason.INVALID_GRAMMAR: "INVALID_ARGUMENT",
    Reason.UNKNOWN_MODEL: "NOT_FOUND",
    Reason.MODEL_CHANGED: "FAILED_PRECONDITION",
    Reason.DEADLINE_EXCEEDED: "DEADLINE_EXCEEDED",
    Reason.UNAUTHENTICATED: "UNAUTHENTICATED",
    Reason.PERMISSION_DENIED: "PERMISSION_DENIED",
    Reason.OVERLOADED: "RESOURCE_EXHAUSTED",
    Reason.RATE_LIMITED: "RESOURCE_EXHAUSTED",
    Reason.DECLINED: "RESOURCE_EXHAUSTED",
    Reason.UNAVAILABLE: "UNAVAILABLE",
}
# Clients would retry a 429, and these requests would fail again.
_OWN_HTTP_STATUSES = {Reason.REQUEST_TOO_LARGE: 413, Reason.HEADERS_TOO_LARGE: 431}
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "FAILED_PRECONDITION": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class NanoserveError(Exception):
    """An error with a known cause. Each attribute after `message` is None where it does not apply.

    message: one line, fit to show to a user.
    retry_after: the seconds to wait, if the server is too busy.
    field: the path of the request's field that is at fault, such as "messages[0].role".
    limit: the bound that was passed.
    value: the number, length or count that passed it. It is never a caller's text.
    """

    def __init__(
        self,
        reason: Reason,
        message: str,
        retry_after: float | None = None,
        *,
        field: str | None = None,
        limit: float | None = None,
        value: float | None = None,
    ) -> None:
        super().__init__(reason, message, retry_after)
        self.reason = reason
        self.message = message
        self.retry_after = retry_after
        self.field = field
        self.limit = limit
        # JSON has no NaN or infinity, and a huge integer would swell the reply.
        self.value = value if value is not None and abs(value) < 2**64 else None

    def __str__(self) -> str:
        return self.message

    @property
    def numbers(self) -> dict[str, float]:
        """Those of `limit` and `value` that are known, by name."""
        both = {"limit": self.limit, "value": self.value}
        return {name: number for name, number in both.items() if number is not None}

    def reworded(self, message: str) -> "NanoserveError":
        """Returns a copy with another message, and the same reason and data."""
        error = copy.copy(self)
        error.message = message
        error.args = self.reason, message, self.retry_after
        return error

    def renamed(self, field: str | None) -> "NanoserveError":
        """Returns a copy that blames another field."""
        error = copy.copy(self)
        error.field = field
        return error


def invalid_setting(message: str) -> NanoserveError:
    return NanoserveError(Reason.INVALID_SETTING, message)


def overloaded(cause: str, limit: int | None = None) -> NanoserveError:
    # The wait is random, so that clients that were rejected together do not retry together.
    retry_after = random.uniform(0.5, 1.5)
    message = f"the server is overloaded: {cause}"
    return NanoserveError(Reason.OVERLOADED, message, retry_after, limit=limit)


def drop_traceback(error: BaseException | None) -> None:
    """Call this on an error that has been handled, if its frames may hold a large request.

    The frames usually refer to the error too, so only a garbage collection would free them.
    """
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


def quote(value: object, limit: int = 120) -> str:
    """Makes untrusted data safe for a message: short, on one line, control characters escaped."""
    text = ""
    for fragment in _repr_fragments(value, limit):
        text += fragment
        if len(text) > limit:
            return f"{text[:limit]}..."
    return text


def _repr_fragments(value: object, limit: int) -> Iterator[str]:
    """Yields `repr(value)` bit by bit, because the whole of a huge JSON value would be slow."""
    if type(value) is list:
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _repr_fragments(item, limit)
        yield "]"
    elif type(value) is dict:
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{quote(key, limit)}: "
            yield from _repr_fragments(item, limit)
        yield "}"
    else:
        yield repr(value[: limit + 1] if isinstance(value, str) else value)


def first_line(error: BaseException) -> str:
    """Shortens another library's exception to one printable line, or else names its type."""
    line = str(error).strip().partition("\n")[0][:300]
    printable = "".join(char if char.isprintable() else "?" for char in line)
    return printable or type(error).__name__


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns "; did you mean ...?" if a known word is only a slip away, and "" if none is."""
    # A wrong letter and a swap each count twice, as one letter too many and one missing.
    max_differences = 2 if len(word) < _LONG_WORD else 3
    typed = _plain(word)
    candidates = []
    for name in known:
        meant = _plain(name)
        if abs(len(typed) - len(meant)) > max_differences:
            continue
        blocks = difflib.SequenceMatcher(None, typed, meant).get_matching_blocks()
        num_shared = sum(block.size for block in blocks)
        num_differences = len(typed) + len(meant) - 2 * num_shared
        if num_differences <= max_differences and num_differences < num_shared:
            candidates.append((num_differences, name))
    return f"; did you mean {min(candidates)[1]}?" if candidates else ""


def _plain(word: str) -> str:
    """The word without case and separators, so that maxTokens equals max_tokens."""
    return word.lower().replace("_", "").replace("-", "")
