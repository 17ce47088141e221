"""An answer, or a piece of one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nanoserve.common.errors import NanoserveError, Reason

FinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    token: bytes  # UTF-8, perhaps a part of a character
    logprob: float | None  # None for a prompt's first token
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class ToolCall:
    """In a stream, a call's first piece has its id and name, and later ones add arguments."""

    index: int
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer, or what is new in one of its choices. Also read as `completion["text"]`."""

    request_id: str
    seed: int
    fingerprint: str = ""  # of the model that answered
    index: int = 0
    text: str
    token_ids: list[int]
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()
    # On a choice's last piece. The stop reason is the string or the token id that matched.
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    # On the request's first piece.
    prompt_logprobs: Sequence[Logprob] = ()
    dropped_messages: int = 0
    # On the request's last piece. `error` goes with the finish reason "error".
    usage: Usage | None = None
    error: NanoserveError | None = None
    _other_choices: Sequence["Completion"] = field(default=(), repr=False)

    @property
    def choices(self) -> list["Completion"]:
        """Of a whole answer: all `n`, of which this is the first."""
        return [self, *self._other_choices]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class GenerationError(NanoserveError):
    """Some requests of a call to an LLM failed. The reason is that of the first."""

    def __init__(self, reason: Reason, message: str, answers: list[Completion]) -> None:
        super().__init__(reason, message)
        self.args = reason, message, answers  # so that it can cross between processes
        self.answers = answers  # one for each prompt; those that failed have an `error`


def join(pieces: Sequence[Completion]) -> Completion:
    """The whole answer, from one request's pieces."""
    by_choice: defaultdict[int, list[Completion]] = defaultdict(list)
    for piece in pieces:
        by_choice[piece.index].append(piece)
    first, *others = (
        replace(
            own[-1],
            text="".join(piece.text for piece in own),
            token_ids=[token for piece in own for token in piece.token_ids],
            reasoning="".join(piece.reasoning for piece in own),
            tool_calls=join_calls(call for piece in own for call in piece.tool_calls),
            logprobs=tuple(each for piece in own for each in piece.logprobs),
            finish_reason=own[-1].finish_reason or ("error" if pieces[-1].error else None),
            prompt_logprobs=pieces[0].prompt_logprobs,
            dropped_messages=pieces[0].dropped_messages,
            usage=pieces[-1].usage,
            error=pieces[-1].error,
        )
        for _, own in sorted(by_choice.items())
    )
    return replace(first, _other_choices=tuple(others))


def join_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    by_call: defaultdict[int, list[ToolCall]] = defaultdict(list)
    for piece in pieces:
        by_call[piece.index].append(piece)
    return tuple(
        replace(own[0], arguments="".join(piece.arguments for piece in own))
        for own in by_call.values()
    )
