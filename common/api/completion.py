"""The result of a request: a whole answer, or one piece of a streamed answer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

from nanoserve.common.errors import NanoserveError, Reason

FinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True)
class Usage:
    """A request's token counts. `cached_tokens` are the prompt tokens that hit the prefix cache."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability. `top` holds the likeliest tokens at its position."""

    token_id: int
    token: bytes  # UTF-8, which may be only a part of a character
    logprob: float | None  # None for a prompt's first token
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True, slots=True)
class TextToken:
    """A token that is in a choice's text, wholly or in part."""

    position: int  # among all of the choice's token ids, and so among its logprobs
    text: bytes  # those of its bytes that are in the text


@dataclass(frozen=True)
class ToolCall:
    """A function call that the model wrote.

    In a stream, a call's first piece has its id and name, and later pieces add to its arguments.
    """

    index: int
    id: str
    name: str
    arguments: str  # JSON text


# A stream makes one of these for each token, and a frozen class would take four times as long.
@dataclass(kw_only=True)
class Completion:
    """A whole answer or, in a stream, a piece: what is new in one of the answer's choices.

    Fields can also be read by key, as in `completion["text"]`.
    """

    request_id: str
    seed: int
    fingerprint: str = ""  # identifies the model that answered
    index: int = 0  # which of the request's `n` choices this is
    text: str
    token_ids: list[int]
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()
    text_tokens: Sequence[TextToken] = ()  # only in a chat with logprobs; they may lag the text
    # A choice's last piece has these. The stop reason is the string or the token id that matched.
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    # The request's first piece has these.
    prompt_logprobs: Sequence[Logprob] = ()
    dropped_messages: int = 0
    # The request's last piece has these. `error` goes with the finish reason "error".
    usage: Usage | None = None
    error: NanoserveError | None = None
    _other_choices: Sequence["Completion"] = field(default=(), repr=False)

    @property
    def choices(self) -> list["Completion"]:
        """All `n` choices of a whole answer. This completion is the first of them."""
        return [self, *self._other_choices]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class GenerationError(NanoserveError):
    """Raised by `LLM` when some of a call's prompts failed. It has the first failure's reason."""

    def __init__(self, reason: Reason, message: str, answers: list[Completion]) -> None:
        super().__init__(reason, message)
        self.args = reason, message, answers  # lets the error be pickled
        self.answers = answers  # one for each prompt; those that failed have an `error`


def is_large(piece: Completion) -> bool:
    """Whether writing an answer or a piece could take more than about a millisecond."""
    num_tokens = 0
    num_scored_tokens = len(piece.prompt_logprobs)
    for choice in piece.choices:
        num_tokens += len(choice.token_ids)
        num_scored_tokens += len(choice.logprobs)
    return num_tokens > 8192 or num_scored_tokens > 16


def join(pieces: Sequence[Completion]) -> Completion:
    """Builds the whole answer from all the pieces of one request."""
    pieces_by_choice: defaultdict[int, list[Completion]] = defaultdict(list)
    for piece in pieces:
        pieces_by_choice[piece.index].append(piece)
    choices = [
        _join_choice(pieces_by_choice[index], first=pieces[0], last=pieces[-1])
        for index in sorted(pieces_by_choice)
    ]
    return replace(choices[0], _other_choices=tuple(choices[1:]))


def _join_choice(pieces: Sequence[Completion], first: Completion, last: Completion) -> Completion:
    """`first` and `last` are the request's outermost pieces, whose fields all choices share."""
    finish_reason = pieces[-1].finish_reason
    if finish_reason is None and last.error:
        finish_reason = "error"
    logprobs = pieces[0].logprobs  # The router's are packed, and one piece's stay so.
    if len(pieces) > 1:
        logprobs = tuple(logprob for piece in pieces for logprob in piece.logprobs)
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=list(chain.from_iterable(piece.token_ids for piece in pieces)),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=join_calls(call for piece in pieces for call in piece.tool_calls),
        logprobs=logprobs,
        text_tokens=tuple(token for piece in pieces for token in piece.text_tokens),
        finish_reason=finish_reason,
        prompt_logprobs=first.prompt_logprobs,
        dropped_messages=first.dropped_messages,
        usage=last.usage,
        error=last.error,
    )


def join_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    """Builds whole tool calls from their streamed pieces."""
    pieces_by_call: defaultdict[int, list[ToolCall]] = defaultdict(list)
    for piece in pieces:
        pieces_by_call[piece.index].append(piece)
    calls = []
    for call_pieces in pieces_by_call.values():
        arguments = "".join(piece.arguments for piece in call_pieces)
        calls.append(replace(call_pieces[0], arguments=arguments))
    return tuple(calls)
