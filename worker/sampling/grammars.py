"""Which tokens a grammar allows next, by llguidance."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED, GRAMMAR_PENDING
from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import first_line
from nanoserve.protos.worker_pb2 import TextAssets

_END = "<|end of grammar|>"
_COMPILERS = 4  # a huge schema takes seconds, and must not hold up the small ones
_MAX_PARSER_ITEMS = 10_000  # an optional property takes four

log = logging.getLogger(__name__)


class Grammars:
    """Compiles on threads, and keeps the latest results."""

    def __init__(self, assets: TextAssets, cache_size: int) -> None:
        # Now, because building it holds the interpreter's lock for a second or more.
        self._tokenizer = _tokenizer(assets)
        self._threads = ThreadPoolExecutor(_COMPILERS)
        self.compile = lru_cache(cache_size)(self._start_compiling)

    def _start_compiling(self, grammar: str) -> Future[LLMatcher | None]:
        return self._threads.submit(self._matcher, grammar)

    def _matcher(self, grammar: str) -> LLMatcher | None:
        if self._tokenizer is None:
            return None
        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        return on_deep_stack(
            partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        )


class Cursor:
    """One answer's place in its grammar."""

    def __init__(
        self, compiled: Future[LLMatcher | None], answer: Sequence[int], stop_ids: Sequence[int]
    ) -> None:
        self.compiled = compiled
        self.unread = list(answer)
        self._stop_ids = stop_ids
        self._matcher: LLMatcher | None = None

    def allowed(self, vocab_size: int, drafts: Sequence[int]) -> Iterator[NDArray[np.uint8] | int]:
        """For the next draw, and for that after each draft, as far as the grammar allows them.

        Each is a bit for each token, lowest first; or why there is no token to draw.
        """
        if not self.compiled.done():
            yield GRAMMAR_PENDING
        elif (pristine := self.compiled.result()) is None or min(self.unread, default=0) < 0:
            yield GRAMMAR_FAILED
        else:
            matcher = self._matcher = self._matcher or pristine.deep_copy()
            matcher.consume_tokens(self.unread)
            self.unread = []
            yield (bits := self._bits(matcher, vocab_size))
            ahead = matcher.deep_copy() if drafts else matcher
            for draft in drafts:
                if isinstance(bits, int) or not bits[draft >> 3] >> (draft & 7) & 1:
                    return
                ahead.consume_token(draft)
                yield (bits := self._bits(ahead, vocab_size))

    def _bits(self, matcher: LLMatcher, vocab_size: int) -> NDArray[np.uint8] | int:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
        if matcher.is_error():
            return GRAMMAR_FAILED
        if matcher.is_accepting():
            for token_id in self._stop_ids:
                bits[token_id >> 3] |= 1 << (token_id & 7)
        bits[vocab_size >> 3] &= (1 << (vocab_size & 7)) - 1
        bits = bits[: -(-vocab_size // 8)]
        return bits if bits.any() else GRAMMAR_FAILED


def _tokenizer(assets: TextAssets) -> LLTokenizer | None:
    """Its end token is one that is never drawn, because each request has its own stop ids."""
    try:
        extended = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
        extended.add_special_tokens([_END])
        end_id = extended.get_vocab()[_END]
        size = max(assets.vocab_size, end_id) + 1
        return LLTokenizer(extended.to_str(), n_vocab=size, eos_token=end_id)
    except Exception as error:  # the libraries raise nothing narrower
        log.warning("structured output is off, for this tokenizer: %s", first_line(error))
        return None
