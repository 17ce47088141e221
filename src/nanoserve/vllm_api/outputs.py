"""What `LLM` returns: our own results, which can also be read as vLLM's are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nanoserve.common.api.completion import Completion, Logprob
from nanoserve.router.text.detokenizer import Detokenizer
from nanoserve.router.text.request_state import RequestState
from nanoserve.router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class RankedLogprob:
    """One token at one position. It has a `rank`, from 1, only if it is among the top tokens."""

    logprob: float
    rank: int | None
    decoded_token: str


class PromptLogprob(Logprob, Mapping[int, RankedLogprob]):
    """A Logprob that is also vLLM's mapping by token id. The prompt's first one is empty."""

    __slots__ = ()

    def __getitem__(self, token_id: int) -> RankedLogprob:
        return _by_token_id(self)[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(_by_token_id(self))

    def __len__(self) -> int:
        return len(_by_token_id(self))

    def __eq__(self, other: object) -> bool:
        """It equals the plain Logprob that a Client returns."""
        return Logprob(self.token_id, self.token, self.logprob, self.top) == other

    __hash__ = Logprob.__hash__


@dataclass
class CompletionOutput:
    """One choice, as vLLM gives it. Its text still holds any reasoning and tool calls."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, RankedLogprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None  # None for the model's own end-of-sequence token

    def finished(self) -> bool:
        return True


@dataclass(kw_only=True)
class RequestOutput(Completion):
    """A whole answer, with its prompt, and with its choices in vLLM's form as `outputs`."""

    prompt: str | None  # None for token ids, and the template's text for a chat
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(repr=False)

    @property
    def finished(self) -> bool:
        return True

    @property
    def num_cached_tokens(self) -> int:
        return self.usage.cached_tokens if self.usage else 0


class EmbeddingOutput(NamedTuple):
    """Where vLLM's scripts look for an embedding."""

    embedding: list[float]


class EmbeddingRequestOutput(list[float]):
    """An embedding. It is the list of its numbers, which vLLM has in `outputs.embedding`."""

    def __init__(self, values: Sequence[float], prompt_token_ids: Sequence[int] = ()) -> None:
        super().__init__(values)
        self.prompt_token_ids = list(prompt_token_ids)

    @property
    def outputs(self) -> EmbeddingOutput:
        return EmbeddingOutput(list(self))


class ScoringOutput(NamedTuple):
    """Where vLLM's scripts look for a score."""

    score: float


@dataclass
class ScoringRequestOutput:
    """The result of `LLM.score` for one pair of texts."""

    outputs: ScoringOutput


def build_output(
    answer: Completion, request: RequestState, text: str | None, chat_tokenizer: Tokenizer | None
) -> RequestOutput:
    """`text` is the prompt's. A chat has none, and gives `chat_tokenizer` to decode it with."""
    prompt_token_ids = list(request.prompt_token_ids)
    prompt_logprobs = tuple(
        PromptLogprob(each.token_id, each.token, each.logprob, each.top)
        for each in answer.prompt_logprobs
    )
    return RequestOutput(
        **vars(replace(answer, prompt_logprobs=prompt_logprobs)),
        prompt=chat_tokenizer.decode(prompt_token_ids) if chat_tokenizer else text,
        prompt_token_ids=prompt_token_ids,
        outputs=[_choice_output(each, request, chat_tokenizer) for each in answer.choices],
    )


def _choice_output(
    choice: Completion, request: RequestState, chat_tokenizer: Tokenizer | None
) -> CompletionOutput:
    params = request.params
    logprobs = None
    cumulative_logprob = None
    if params.logprobs is not None:
        logprobs = [_by_token_id(each) for each in choice.logprobs]
        cumulative_logprob = sum(each.logprob or 0.0 for each in choice.logprobs)
    stop_reason = choice.stop_reason
    if isinstance(stop_reason, int) and stop_reason not in (params.stop_token_ids or ()):
        stop_reason = None
    return CompletionOutput(
        index=choice.index,
        text=_unparsed_text(choice, request, chat_tokenizer) if chat_tokenizer else choice.text,
        token_ids=choice.token_ids,
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason="stop" if choice.finish_reason == "tool_calls" else choice.finish_reason,
        stop_reason=stop_reason,
    )


def _unparsed_text(choice: Completion, request: RequestState, tokenizer: Tokenizer) -> str:
    """Decodes a chat's answer again, because its `text` has lost its reasoning and tool calls."""
    keeps_stop = request.params.include_stop_str_in_output
    stop = choice.stop_reason
    token_ids = choice.token_ids
    if isinstance(stop, int) and not keeps_stop:
        token_ids = token_ids[:-1]
    shown_ids = range(tokenizer.size) if request.params.skip_special_tokens is False else ()
    bytes_of = Detokenizer(tokenizer, (), shown_ids).bytes_of
    text = b"".join(map(bytes_of, token_ids)).decode(errors="replace")
    if isinstance(stop, str):
        # The stop string ends in the last token. It may also have come earlier, before min_tokens.
        last_token = bytes_of(token_ids[-1]).decode(errors="replace")
        start = text.find(stop, max(len(text) - len(last_token) - len(stop) + 1, 0))
        if start >= 0:
            text = text[: start + len(stop) if keeps_stop else start]
    return text


def _by_token_id(entry: Logprob) -> dict[int, RankedLogprob]:
    """The position's own token comes first, and then the top tokens."""
    ranked = {}
    for rank, each in [(None, entry), *enumerate(entry.top, 1)]:
        if each.logprob is not None:
            text = each.token.decode(errors="replace")
            ranked[each.token_id] = RankedLogprob(each.logprob, rank, text)
    return ranked
