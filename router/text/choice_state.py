"""One choice on its way: the scheduler's updates go in, and pieces of text come out."""

from collections.abc import Iterable
from typing import Any

from nanoserve.common.api.completion import FinishReason, Logprob, join_calls
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.protocol import logprob_rows
from nanoserve.common.errors import NanoserveError, Reason, overloaded
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Logprobs
from nanoserve.router.cluster.placement import Affinity
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.detokenizer import Detokenizer, StopStrings
from nanoserve.router.text.tokenizer import Tokenizer

_FINISHES: dict[int, FinishReason] = {
    Ending.ENDING_STOP_TOKEN: "stop",
    Ending.ENDING_LENGTH: "length",
}
_FAILURES = {
    Ending.ENDING_DEADLINE: (Reason.DEADLINE_EXCEEDED, "the request's deadline passed"),
    Ending.ENDING_NOT_FINITE: (Reason.NOT_FINITE, "the model produced NaN or infinite logits"),
    Ending.ENDING_DECLINED: (
        Reason.DECLINED,
        "the scheduling policy refused the request, as when its first token cannot come in time",
    ),
    Ending.ENDING_BAD_ADAPTER: (Reason.BAD_ADAPTER, "the adapter cannot be loaded"),
    Ending.ENDING_GRAMMAR_FAILED: (
        Reason.INVALID_GRAMMAR,
        "the constraint allows no next token, or is too complex to follow",
    ),
}
_REFUSED = Reason.INTERNAL, "the scheduler refused the request"
_UTF8_LOOK_BACK = 3  # tokens; an incomplete character has three bytes at most


class Generation:
    """`submission` grows with the answer, so that it can be submitted again at any time."""

    def __init__(
        self,
        submission: Submission,
        params: SamplingParams,
        stop: StopStrings,
        tokenizer: Tokenizer,
        parser: AnswerParser | None,
    ) -> None:
        self.submission = submission
        self.affinity = Affinity()
        self.has_news = False
        self.finish_reason: FinishReason | None = None
        self.error: NanoserveError | None = None
        self.num_cached_tokens: int | None = None  # as of the first attempt
        self.prompt_logprobs: tuple[Logprob, ...] = ()
        self._params, self._tokenizer, self._parser = params, tokenizer, parser
        self._stop_reason: str | int | None = None
        self._text = parser.text if parser else []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._num_read = 0

        end = submission.num_prompt_tokens
        tail = submission.token_ids[max(end - _UTF8_LOOK_BACK, 0) : end]
        self._detokenizer = Detokenizer(b"".join(map(tokenizer.token_bytes, tail)), stop)

    def replay(self, token_ids: Iterable[int]) -> None:
        """Reading again what a client already has brings back the text that was being held."""
        stop_ids = set(self.submission.stop_token_ids)
        for token_id in token_ids:
            self._read(token_id, Ending.ENDING_UNSPECIFIED)
            if self.finish_reason or token_id in stop_ids:
                message = "the resumed ids hold a stop, so that answer is complete"
                raise NanoserveError(Reason.INVALID_FIELD, message)
        self.take()

    def advance(self, update: Update) -> None:
        """If this finishes the answer and the update has no ending, the caller must cancel it."""
        if not update.HasField("token_id"):
            reason, usual = _FAILURES.get(update.ending, _REFUSED)
            failure = NanoserveError(reason, update.cause or usual)
            is_shed = update.ending == Ending.ENDING_SHED
            self.fail(overloaded("its queue is full") if is_shed else failure)
            return
        self.has_news = True
        if self.num_cached_tokens is None:
            self._begin(update)
        if self._params.max_tokens == 0:  # the token was drawn only because every sequence draws
            self.finish_reason = "length"
            return
        if self._params.logprobs is not None:
            self._logprobs += self._scored([update.token_id], update.logprobs)
        self._read(update.token_id, update.ending)

    def fail(self, error: NanoserveError) -> None:
        self.finish_reason, self.error, self.has_news = "error", error, True

    @property
    def room_needed(self) -> int:
        """Without max_tokens, an answer makes do with the context of the engine that it is on."""
        if self._params.max_tokens is None:
            return len(self.submission.token_ids) + 1
        return self.submission.max_length

    def take(self) -> dict[str, Any]:
        """All that is new since the last call, as fields of a Completion."""
        news: dict[str, Any] = {
            "text": "".join(self._text),
            "token_ids": self._token_ids,
            "logprobs": tuple(self._logprobs),
            "finish_reason": self.finish_reason,
            "stop_reason": self._stop_reason,
        }
        self._text.clear()
        self._token_ids, self._logprobs, self.has_news = [], [], False
        if parser := self._parser:
            news |= {"reasoning": "".join(parser.reasoning), "tool_calls": join_calls(parser.calls)}
            parser.reasoning.clear()
            parser.calls.clear()
        return news

    def _begin(self, update: Update) -> None:
        self.num_cached_tokens = update.num_cached_tokens
        if self.submission.HasField("prompt_logprobs"):
            self.submission.ClearField("prompt_logprobs")  # a later attempt need not score again
            first, *rest = self.submission.token_ids
            unscored = Logprob(first, self._tokenizer.token_name(first), None)
            self.prompt_logprobs = unscored, *self._scored(rest, update.prompt_logprobs)

    def _read(self, token_id: int, ending: int) -> None:
        self.submission.token_ids.append(token_id)
        self._token_ids.append(token_id)
        self._num_read += 1
        is_stop_id = ending == Ending.ENDING_STOP_TOKEN
        text = self._detokenizer.push(
            b"" if is_stop_id else self._tokenizer.token_bytes(token_id),
            final=bool(ending),
            may_stop=self._num_read > (self._params.min_tokens or 0),
            token_id=None if is_stop_id else token_id,
        )
        if stop_string := self._detokenizer.matched_stop:
            self.finish_reason, self._stop_reason = "stop", stop_string
        elif ending:
            self.finish_reason = _FINISHES[ending]
            self._stop_reason = token_id if is_stop_id else None
        if (parser := self._parser) is None:
            self._text.append(text)
            return
        parser.push(text, final=self.finish_reason is not None)
        has_whole_calls = parser.num_calls and not parser.is_in_arguments
        if parser.is_complete or (has_whole_calls and self.finish_reason == "stop"):
            self.finish_reason = "tool_calls"

    def _scored(self, token_ids: list[int], scores: Logprobs) -> list[Logprob]:
        def entry(token_id: int, logprob: float, top: Iterable[Logprob] = ()) -> Logprob:
            return Logprob(token_id, self._tokenizer.token_name(token_id), logprob, tuple(top))

        return [
            entry(token_id, logprob, map(entry, ids, logprobs))
            for token_id, (logprob, ids, logprobs) in zip(
                token_ids, logprob_rows(scores), strict=True
            )
        ]
