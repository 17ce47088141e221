"""Turns texts into the inputs of a model that pools, and its results into embeddings and ranks.

Each input runs as a request of its own that generates nothing, so it is queued, limited, moved and
cancelled as any other request is. Its one choice ends with the pooled numbers.
"""

import math
import struct
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from nanoserve.common.api import checks
from nanoserve.common.api.pooling import (
    EmbeddingRequest,
    PoolingRequest,
    RankedDocument,
    RerankingRequest,
)
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.protocol import pooled_values
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import Capabilities, PoolingAssets, Sampling, Variant
from nanoserve.router.text.choice_state import ChoiceState
from nanoserve.router.text.request_state import RequestState, cache_salt_of, check_same_model
from nanoserve.router.text.stop_strings import StopStrings
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.truncation import TokenLimit, TooManyTokensError

_MAX_COMPARED_TOKENS = 1 << 18
_NO_OUTPUT = SamplingParams(max_tokens=0)
_NO_STOP_STRINGS = StopStrings([], {})


class _ModelInput(NamedTuple):
    """One text or one pair of texts, with its special tokens."""

    token_ids: list[int]
    second_segment_start: int = 0
    pooling_start: int = 0


class _LengthLimit(NamedTuple):
    """The most tokens that one input may have, and what becomes of a longer one."""

    num_tokens: int
    truncates: bool

    def at_least(self, num_tokens: int) -> "_LengthLimit":
        """Raises a limit that truncates. One that refuses stays as it is."""
        if self.truncates and num_tokens > self.num_tokens:
            return self._replace(num_tokens=num_tokens)
        return self

    def of_text(self, max_tokens: int | None = None) -> TokenLimit:
        """Returns the limit on one text, which is first cut to `max_tokens` if that is given."""
        if max_tokens is not None and max_tokens <= self.num_tokens:
            return TokenLimit(max_tokens, "right")
        return TokenLimit(self.num_tokens, "right" if self.truncates else None)

    def next_text(self, name: str, encoded_texts: Iterator[Sequence[int]]) -> Sequence[int]:
        try:
            return next(encoded_texts)
        except TooManyTokensError as error:
            self._refuse(name, f"{name} has at least", error.at_least)

    def check(self, name: str, num_tokens: int, note: str = "") -> None:
        if num_tokens > self.num_tokens and not self.truncates:
            self._refuse(name, f"{name}{note} has", num_tokens)

    def _refuse(self, name: str, opening: str, num_tokens: int) -> NoReturn:
        # Client libraries for OpenAI's API recognize this failure by the words of the limit.
        limit = f"this model's maximum context length is {self.num_tokens:,}"
        message = f"{opening} {num_tokens:,} tokens; {limit}: shorten it, or set truncate"
        raise NanoserveError(
            Reason.PROMPT_TOO_LONG, message, field=name, limit=self.num_tokens, value=num_tokens
        )


class PoolingPipeline:
    """Tokenizes and truncates as sentence-transformers does. Threads may share it."""

    def __init__(
        self,
        assets: PoolingAssets,
        tokenizer: Tokenizer,
        vocab_size: int,
        shares_cache: bool = True,
    ) -> None:
        self._assets = assets
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._shares_cache = shares_cache
        self._single = tokenizer.frame(is_pair=False)
        self._pair = tokenizer.frame(is_pair=True)

    def prepare(
        self,
        request: PoolingRequest,
        capabilities: Capabilities,
        fingerprint: str,
        tenant: str = "",
    ) -> Iterator[RequestState]:
        """Yields a request to run for each input, or raises at the first input that is refused."""
        check_same_model("it", fingerprint, request.fingerprint)
        limit = _LengthLimit(capabilities.max_seq_len, request.truncate)
        if request.max_input_tokens is not None:
            limit = _LengthLimit(min(request.max_input_tokens, limit.num_tokens), truncates=True)

        if isinstance(request, EmbeddingRequest):
            checks.integer("dimensions", request.dimensions, 1, capabilities.pooled_size)
            inputs = self._encode_texts(request, limit)
        else:
            assert isinstance(request, RerankingRequest)
            inputs = self._encode_pairs(request, limit)
        for each in inputs:
            yield self._make_state(request, each, fingerprint, tenant)

    def embedding(self, state: RequestState, dimensions: int | None) -> bytes:
        """Returns a finished input's embedding, as little-endian float32."""
        row = state.choices[0].pooled
        if dimensions is None:
            return row
        values = pooled_values(row)
        if dimensions == len(values):
            return row
        kept = values[:dimensions]
        length = math.hypot(*kept) if self._assets.is_normalized else 1
        return struct.pack(f"<{dimensions}f", *(value / (length or 1) for value in kept))

    def _encode_texts(
        self, request: EmbeddingRequest, limit: _LengthLimit
    ) -> Iterator[_ModelInput]:
        frame = self._single
        room = _room_for_text(limit, frame.num_tokens, num_texts=1)
        prompt, pooling_start = self._prompt(request.prompt_name)
        texts = (prompt + each for each in request.inputs if isinstance(each, str))
        encoded_texts = self._tokenizer.encode_each(texts, limit.of_text())
        for index, each in enumerate(request.inputs):
            name = f"inputs[{index}]"
            if isinstance(each, str):
                text_ids = limit.next_text(name, encoded_texts)
            else:
                text_ids = self._unframe(name, each, limit)
            limit.check(name, len(text_ids) + frame.num_tokens)
            token_ids = [*frame.start, *text_ids[:room], *frame.end]
            if not token_ids:
                raise NanoserveError(Reason.EMPTY_PROMPT, f"{name} is empty", field=name)
            has_prompt = isinstance(each, str)
            yield _ModelInput(token_ids, pooling_start=pooling_start if has_prompt else 0)

    def _unframe(self, name: str, value: Sequence[int], limit: _LengthLimit) -> Sequence[int]:
        """Returns a caller's token ids without their special tokens, which they must have.

        Ids without those are nearly always another tokenizer's, and would embed as nonsense.
        """
        # A huge list is refused or cut before each id is looked at.
        if isinstance(value, Sequence) and len(value) > 2 * limit.num_tokens:
            limit.check(name, len(value))
            value = [*value[: limit.num_tokens], *value[-limit.num_tokens :]]
        token_ids = checks.token_ids(name, value)
        start = self._single.start
        end = self._single.end
        text_end = len(token_ids) - len(end)
        if token_ids[: len(start)] != start or token_ids[max(text_end, len(start)) :] != end:
            shape = ", ".join(map(str, [*start, "...", *end]))
            problem = f"{name} is not from this model's tokenizer, which gives [{shape}]"
            advice = "send text instead (in LangChain, set check_embedding_ctx_length=False)"
            raise NanoserveError(Reason.INVALID_FIELD, f"{problem}; {advice}", field=name)
        return checks.token_ids(name, token_ids, self._vocab_size)[len(start) : text_end]

    def _encode_pairs(
        self, request: RerankingRequest, limit: _LengthLimit
    ) -> Iterator[_ModelInput]:
        frame = self._pair
        room = _room_for_text(limit, frame.num_tokens, num_texts=2)
        prompt, pooling_start = self._prompt("")
        # Which text is the longer decides who gets the odd token. So the query is hardly ever cut
        # here, and a document only to a token more than the query has.
        query_limit = limit.at_least(_MAX_COMPARED_TOKENS).of_text()
        queries = self._tokenizer.encode_each([prompt + request.query], query_limit)
        query = limit.next_text("query", queries)
        document_limit = limit.at_least(len(query) + 1).of_text(request.max_document_tokens)
        documents = self._tokenizer.encode_each(request.documents, document_limit)
        for index in range(len(request.documents)):
            document = limit.next_text(f"documents[{index}]", documents)
            num_tokens = len(query) + len(document) + frame.num_tokens
            limit.check(f"documents[{index}]", num_tokens, note=" with the query")
            query_length, document_length = _longest_first(len(query), len(document), room)
            first_part = [*frame.start, *query[:query_length], *frame.middle]
            token_ids = [*first_part, *document[:document_length], *frame.end]
            offset = frame.second_segment_offset
            second_segment_start = 0 if offset is None else query_length + offset
            yield _ModelInput(token_ids, second_segment_start, pooling_start)

    def _prompt(self, prompt_name: str) -> tuple[str, int]:
        """Returns the prompt's text, and the position from which the model then pools."""
        prompts = self._assets.prompts
        if prompt_name and prompt_name not in prompts:
            expected = f"one of {quote(sorted(prompts))}" if prompts else "empty for this model"
            checks.refuse("prompt_name", expected, prompt_name)
        name = prompt_name or self._assets.default_prompt_name
        return prompts.get(name, ""), self._assets.pooling_starts.get(name, 0)

    def _make_state(
        self, request: PoolingRequest, model_input: _ModelInput, fingerprint: str, tenant: str
    ) -> RequestState:
        state = RequestState(
            request_id=uuid.uuid4().hex,
            fingerprint=fingerprint,
            params=_NO_OUTPUT,
            prompt_token_ids=model_input.token_ids,
            second_segment_start=model_input.second_segment_start,
            pooling_start=model_input.pooling_start,
            max_length=len(model_input.token_ids),
            sampling=Sampling(),
            variant=Variant(),
            cache_salt=cache_salt_of(tenant, request.cache_salt, self._shares_cache),
            priority=request.priority,
        )
        choice = ChoiceState(
            request_id=state.request_id,
            request_seed=0,
            index=0,
            prompt_token_ids=(),
            params=_NO_OUTPUT,
            needs_prompt_logprobs=False,
            tokenizer=self._tokenizer,
            stop_strings=_NO_STOP_STRINGS,
            parser=None,
        )
        state.choices.append(choice)
        return state


def ranking(states: Sequence[RequestState], top_n: int | None) -> list[RankedDocument]:
    """Sorts finished documents by their scores. Equal ones keep the caller's order."""
    documents = []
    for index, state in enumerate(states):
        [score] = pooled_values(state.choices[0].pooled)
        documents.append(RankedDocument(index, score))
    documents.sort(key=lambda document: -document.score)
    return documents[:top_n]


def _room_for_text(limit: _LengthLimit, num_special_tokens: int, num_texts: int) -> int:
    room = limit.num_tokens - num_special_tokens
    if room < num_texts:
        least = num_special_tokens + num_texts
        expected = f"at least {least}, for the model's special tokens"
        message = f"the length to truncate to must be {expected}, not {limit.num_tokens}"
        raise checks.invalid("max_input_tokens", message, limit=least, value=limit.num_tokens)
    return room


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Shortens the longer of two texts until both fit. The shorter keeps up to half the room."""
    if first > second:
        second = min(second, room // 2)
        return min(first, room - second), second
    first = min(first, room // 2)
    return first, min(second, room - first)
