"""Follows one sequence's output through its grammar, and finds the tokens that may come next."""

import math
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED
from nanoserve.worker.sampling.grammar_compiler import Grammar, GrammarCompiler

# A matcher builds its lexer as it goes, and never forgets a state. Some regexes add 100 KB with
# each millisecond of work. So a matcher is replaced once its slow masks have taken this long.
_SECONDS_TO_REPLACE_MATCHER = 0.02
_SLOW_MASK_SECONDS = 0.0003

# A bit for each token of the vocabulary, lowest bit first. A set bit allows the token.
Bitmask = NDArray[np.uint8]


class GrammarState:
    """One sequence's place in its grammar. It lasts until the sequence ends.

    The step's thread calls `request`, and then has another thread call `compute`. Until `bitmasks`
    is set, it does not append tokens or request again.
    """

    def __init__(
        self,
        sequence_id: int,
        compiler: GrammarCompiler,
        grammar: Grammar,
        stop_bitmask: Bitmask,
        output_token_ids: Sequence[int],
    ) -> None:
        self.sequence_id = sequence_id
        self.grammar = grammar
        self.token_ids = list(output_token_ids)
        self.is_requested = False  # for the position after `token_ids`
        self.is_ended = False
        # One for the next sample, and one for the sample after each draft token. GRAMMAR_FAILED
        # stands for one that allows nothing. The list ends at a draft that the grammar forbids.
        self.bitmasks: list[Bitmask | int] | None = None
        self.draft_token_ids: Sequence[int] = ()

        self._compiler = compiler
        self._stop_bitmask = stop_bitmask
        self._vocab_size = 0
        self._matcher: LLMatcher | None = None
        self._num_consumed = 0
        # The time that this matcher has taken for each of its two tasks.
        self._consume_seconds = 0.0
        self._slow_mask_seconds = 0.0

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        self.token_ids += token_ids
        self.is_requested = False
        self.bitmasks = None

    def request(self, vocab_size: int, draft_token_ids: Sequence[int]) -> None:
        self.is_requested = True
        self.draft_token_ids = draft_token_ids
        self._vocab_size = vocab_size

    def compute(self) -> None:
        """Sets `bitmasks`. The grammar must be compiled."""
        bitmasks: list[Bitmask | int] = [GRAMMAR_FAILED]
        try:
            matcher = self._advanced_matcher()
            if matcher is not None:
                bitmasks = self._compute_bitmasks(matcher)
        finally:
            self.bitmasks = bitmasks

    def _advanced_matcher(self) -> LLMatcher | None:
        """Returns a matcher that has consumed `token_ids`, or None if the sequence cannot go on."""
        new_token_ids = self.token_ids[self._num_consumed :]
        has_failed_sample = min(new_token_ids, default=0) < 0
        if self.is_ended or has_failed_sample:
            return None
        if self._matcher is None:
            self._matcher = self._new_matcher()
        else:
            self._consume(self._matcher, new_token_ids)
        self._num_consumed = len(self.token_ids)

        # Replacing a matcher must not cost more than its masks have.
        if self._slow_mask_seconds > max(_SECONDS_TO_REPLACE_MATCHER, self._consume_seconds):
            replacement = self._new_matcher()
            # A mask may exceed llguidance's limit on work only because it starts from nothing.
            if replacement and not isinstance(self._compute_bitmask(replacement), int):
                self._matcher = replacement
        return self._matcher

    def _new_matcher(self) -> LLMatcher | None:
        initial_matcher = self.grammar.compiled.result()
        if initial_matcher is None:
            return None
        self._consume_seconds = 0
        self._slow_mask_seconds = 0
        matcher = initial_matcher.deep_copy()  # Other sequences share the original.
        self._consume(matcher, self.token_ids)
        return matcher

    def _consume(self, matcher: LLMatcher, token_ids: Sequence[int]) -> None:
        started = time.perf_counter()
        for token_id in token_ids:
            if self.is_ended:
                return
            self._compiler.consume(self.grammar, matcher, token_id)
        self._consume_seconds += time.perf_counter() - started

    def _compute_bitmasks(self, matcher: LLMatcher) -> list[Bitmask | int]:
        started = time.perf_counter()
        bitmasks = [self._compute_bitmask(matcher)]
        seconds = time.perf_counter() - started
        if seconds > _SLOW_MASK_SECONDS:
            self._slow_mask_seconds += seconds
        if not self.draft_token_ids:
            return bitmasks

        # Draft tokens may be rejected, so they advance only a copy of the matcher.
        lookahead = matcher.deep_copy()
        for token_id in self.draft_token_ids:
            bitmask = bitmasks[-1]
            if isinstance(bitmask, int) or not _is_allowed(bitmask, token_id):
                break
            self._compiler.consume(self.grammar, lookahead, token_id)
            bitmasks.append(self._compute_bitmask(lookahead))
        return bitmasks

    def _compute_bitmask(self, matcher: LLMatcher) -> Bitmask | int:
        vocab_size = self._vocab_size
        bitmask = np.frombuffer(self.grammar.compute_bitmask(matcher), np.uint8).copy()
        if matcher.is_error():
            return GRAMMAR_FAILED
        if matcher.is_accepting():
            bitmask[: len(self._stop_bitmask)] |= self._stop_bitmask
        # llguidance's vocabulary is larger than the model's, so the bits past the end are dropped.
        bitmask[vocab_size // 8] &= (1 << (vocab_size % 8)) - 1
        bitmask = bitmask[: math.ceil(vocab_size / 8)]
        return bitmask if bitmask.any() else GRAMMAR_FAILED


def bitmask_of(token_ids: Sequence[int]) -> Bitmask:
    """Returns the shortest bitmask that allows these tokens."""
    is_allowed = np.zeros(max(token_ids, default=0) + 1, bool)
    is_allowed[list(token_ids)] = True
    return np.packbits(is_allowed, bitorder="little")


def _is_allowed(bitmask: Bitmask, token_id: int) -> bool:
    return bool(bitmask[token_id // 8] & (1 << (token_id % 8)))
