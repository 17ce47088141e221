"""Follows one sequence's output through its grammar, and finds the tokens that may come next."""

import math
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED
from nanoserve.worker.sampling.grammar_compiler import Grammar, GrammarCompiler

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
        if self._matcher is None:
            initial_matcher = None if self.is_ended else self.grammar.compiled.result()
            if initial_matcher is None:
                return None
            self._matcher = initial_matcher.deep_copy()
        for token_id in self.token_ids[self._num_consumed :]:
            if token_id < 0 or self.is_ended:  # A negative code stands for a failed sample.
                return None
            self._compiler.consume(self.grammar, self._matcher, token_id)
            self._num_consumed += 1
        return self._matcher

    def _compute_bitmasks(self, matcher: LLMatcher) -> list[Bitmask | int]:
        bitmasks = [self._compute_bitmask(matcher)]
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
