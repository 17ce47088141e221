"""One choice while it runs. The scheduler's updates go in, and pieces of text come out."""

from collections.abc import Container, Iterable, Sequence
from copy import copy

from nanoserve.common.api.completion import (
    Completion,
    FinishReason,
    Logprob,
    TextToken,
    ToolCall,
    join_calls,
)
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason, overloaded
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.protos.worker_pb2 import Logprobs
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.detokenizer import Detokenizer
from nanoserve.router.text.packed_logprobs import PackedLogprobs
from nanoserve.router.text.stop_strings import StopMatcher, StopStrings
from nanoserve.router.text.text_tokens import TextTokenFinder
from nanoserve.router.text.tokenizer import Tokenizer

_FINISH_REASONS: dict[int, FinishReason] = {
    Ending.ENDING_STOP_TOKEN: "stop",
    Ending.ENDING_LENGTH: "length",
}
# The reason and the default message for each ending that comes without a token.
_FAILURES = {
    Ending.ENDING_TIMEOUT: (Reason.DEADLINE_EXCEEDED, "the request's deadline passed"),
    Ending.ENDING_NOT_FINITE: (Reason.NOT_FINITE, "the model produced NaN or infinite values"),
    Ending.ENDING_REFUSED_BY_POLICY: (
        Reason.DECLINED,
        "the scheduling policy refused the request, as when its first token cannot come in time",
    ),
    Ending.ENDING_BAD_ADAPTER: (Reason.BAD_ADAPTER, "the adapter cannot be loaded"),
    Ending.ENDING_GRAMMAR_FAILED: (
        Reason.INVALID_GRAMMAR,
        "the constraint, bad_words and allowed_token_ids leave no next token, "
        "or the constraint is too complex to follow",
    ),
}
_OTHER_FAILURE = Reason.INTERNAL, "the scheduler refused the request"


class ChoiceState:
    """One of a request's `n` answers: its tokens so far, and the output that is not yet taken."""

    def __init__(
        self,
        *,
        request_id: str,
        request_seed: int,
        index: int,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        needs_prompt_logprobs: bool,
        tokenizer: Tokenizer,
        stop_strings: StopStrings,
        parser: AnswerParser | None,
        needs_text_tokens: bool = False,
        logprobs_end: int | None = None,
    ) -> None:
        """`parser` is None if the answer can hold neither reasoning nor tool calls."""
        self.index = index
        self.output_token_ids: list[int] = []
        self.num_tokens = len(prompt_token_ids)  # the prompt's and the output's together
        self.num_cached_tokens: int | None = None  # as reported with the first token
        self.num_reasoning_tokens = 0  # the output's tokens up to the last that added reasoning
        self.needs_prompt_logprobs = needs_prompt_logprobs  # until they have come
        self.prompt_logprobs: Sequence[Logprob] = ()
        self.pooled = b""  # the embedding or score, which a model that pools gives instead
        self.has_output = False  # `take` has something new
        self.finish_reason: FinishReason | None = None
        self.error: NanoserveError | None = None

        self._request_id = request_id
        self._request_seed = request_seed
        self._prompt_token_ids = prompt_token_ids
        self._params = params
        self._tokenizer = tokenizer
        shown_ids: Container[int] = parser.markers if parser else ()
        if params.skip_special_tokens is False:
            shown_ids = range(tokenizer.size)
        self._detokenizer = Detokenizer(tokenizer, prompt_token_ids, shown_ids)
        self._keeps_stop = bool(params.include_stop_str_in_output)
        self._stop_matcher = None
        if stop_strings.by_pattern:
            self._stop_matcher = StopMatcher(stop_strings, self._keeps_stop)
        self._parser = parser
        self._text_token_finder = None
        if needs_text_tokens:
            self._text_token_finder = TextTokenFinder(self._detokenizer.incomplete_character)
        self._text_length = 0  # in characters; a parser keeps its own count
        self._stop_reason: str | int | None = None
        self._logprobs_end = logprobs_end  # the length at which the call's limit on them ends it
        # These gather until the next `take`. A parser writes its plain text into the same list.
        self._new_text = parser.text if parser else []
        self._new_token_ids: list[int] = []
        self._new_logprobs = None if params.logprobs is None else Logprobs()
        self._new_text_tokens: list[TextToken] = []

    def advance(self, update: Update) -> None:
        """Applies one update from the scheduler.

        A stop string or a tool call can finish the choice although the update has no ending. The
        caller must then cancel the sequence.
        """
        if not update.HasField("token_id"):
            self._end_without_token(update)
            return
        self.has_output = True
        if self.num_cached_tokens is None:
            self._on_first_token(update)
        if self._params.max_tokens == 0:
            # Every sequence samples at least one token, and this request wants none.
            self.finish_reason = "length"
            return
        self._append_token(update.token_id, update.ending)
        if self._new_logprobs is not None:
            self._new_logprobs.MergeFrom(update.logprobs)
            self._find_text_tokens()

    def fail(self, error: NanoserveError) -> None:
        self.finish_reason = "error"
        self.error = error
        self.has_output = True

    def take(self, fingerprint: str = "") -> Completion:
        """Returns the delta since the last call (a "piece"), stamped with `fingerprint`."""
        reasoning = ""
        tool_calls: Sequence[ToolCall] = ()
        parser = self._parser
        if parser:
            reasoning = "".join(parser.reasoning)
            tool_calls = join_calls(parser.tool_calls)
            parser.reasoning.clear()
            parser.tool_calls.clear()
        logprobs: Sequence[Logprob] = ()
        text_tokens: Sequence[TextToken] = ()
        if self._new_logprobs is not None:
            if self._new_logprobs.logprobs:
                token_ids = tuple(self._new_token_ids)
                logprobs = PackedLogprobs(token_ids, self._new_logprobs, self._tokenizer)
                self._new_logprobs = Logprobs()
            self._find_text_tokens()
            text_tokens = tuple(self._new_text_tokens)
            self._new_text_tokens.clear()
        piece = Completion(
            request_id=self._request_id,
            seed=self._request_seed,
            fingerprint=fingerprint,
            index=self.index,
            text="".join(self._new_text),
            token_ids=self._new_token_ids,
            reasoning=reasoning,
            tool_calls=tool_calls,
            logprobs=logprobs,
            text_tokens=text_tokens,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        self._new_text.clear()
        self._new_token_ids = []
        self.has_output = False
        return piece

    def resume(self, token_ids: Iterable[int], stop_token_ids: Iterable[int]) -> None:
        """Continues an answer of which the client already has `token_ids`.

        Reading them again restores the text that was held back, and the state of the parser.
        """
        stop_ids = set(stop_token_ids)
        for token_id in token_ids:
            self._append_token(token_id, Ending.ENDING_UNSPECIFIED)
            if self.finish_reason or token_id in stop_ids:
                message = "the resumed ids hold a stop, so that answer is complete"
                raise NanoserveError(Reason.INVALID_FIELD, message, field="resume_token_ids")
        self.take()  # discards the output that the client already has

    def resume_as_finished(self, token_ids: Sequence[int]) -> None:
        """Records an answer that the client has in full. It counts only towards the usage."""
        self.output_token_ids += token_ids
        self.num_tokens += len(token_ids)
        self.finish_reason = "stop"

    def _end_without_token(self, update: Update) -> None:
        if update.ending != Ending.ENDING_POOLED:
            self.fail(_error_of(update, self._params))
            return
        self.pooled = update.pooled
        self.num_cached_tokens = update.num_cached_tokens
        self.finish_reason = "stop"
        self.has_output = True

    def _on_first_token(self, update: Update) -> None:
        # The scheduler's count includes any resumed ids.
        self.num_cached_tokens = min(update.num_cached_tokens, len(self._prompt_token_ids))
        if self.needs_prompt_logprobs:
            self.needs_prompt_logprobs = False
            rows = copy(update.prompt_logprobs)  # a copy lets the rest of the message be freed
            self.prompt_logprobs = PackedLogprobs(self._prompt_token_ids, rows, self._tokenizer)

    def _append_token(self, token_id: int, ending: int) -> None:
        """Detokenizes a token, matches stop strings, and parses reasoning and tool calls."""
        self.output_token_ids.append(token_id)
        self._new_token_ids.append(token_id)
        self.num_tokens += 1

        is_last = bool(ending)
        is_stop_token = is_last and ending == Ending.ENDING_STOP_TOKEN
        is_left_out = is_stop_token and not self._keeps_stop
        text_token_id = None if is_left_out else token_id
        text = self._detokenizer.push(text_token_id, is_last)
        if self._text_token_finder:
            # The parser may spell out a stop token that is one of its markers.
            is_marker = self._parser is not None and token_id in self._parser.markers
            data = self._detokenizer.bytes_of(token_id if is_marker else text_token_id)
            self._text_token_finder.add(len(self.output_token_ids) - 1, data)
        if is_last:
            self.finish_reason = _FINISH_REASONS[ending]
            if is_stop_token:
                self._stop_reason = token_id
            elif ending == Ending.ENDING_LENGTH and self.num_tokens == self._logprobs_end:
                self._stop_reason = "logprobs_limit"

        matcher = self._stop_matcher
        if matcher and len(self.output_token_ids) > (self._params.min_tokens or 0):
            text = matcher.push(text, text_token_id, is_last)
            if matcher.matched:
                self.finish_reason = "stop"
                self._stop_reason = matcher.matched

        parser = self._parser
        if parser is None:
            self._new_text.append(text)
            self._text_length += len(text)
            return
        num_reasoning_parts = len(parser.reasoning)
        stop_token_id = token_id if is_left_out else None
        parser.push(text, self.finish_reason is not None, stop_token_id)
        if any(parser.reasoning[num_reasoning_parts:]):
            self.num_reasoning_tokens = len(self.output_token_ids)
        has_whole_calls = parser.num_tool_calls and not parser.is_in_arguments
        if parser.is_complete or (has_whole_calls and self.finish_reason == "stop"):
            self.finish_reason = "tool_calls"

    def _find_text_tokens(self) -> None:
        finder = self._text_token_finder
        if finder is None:
            return
        spans, num_decided = [range(self._text_length)], self._text_length
        if self._parser:
            spans, num_decided = self._parser.text_spans, self._parser.num_decided
        is_last = self.finish_reason is not None
        self._new_text_tokens += finder.take(spans, num_decided, is_last)


def _error_of(update: Update, params: SamplingParams) -> NanoserveError:
    """Returns the error for an update that ends a sequence without a token."""
    if update.ending == Ending.ENDING_QUEUE_FULL:
        return overloaded("its queue is full")
    reason, default_message = _FAILURES.get(update.ending, _OTHER_FAILURE)
    field = params.constraint_name if reason is Reason.INVALID_GRAMMAR else None
    return NanoserveError(reason, update.cause or default_message, field=field)
