"""Follows one sequence's output through its grammar, and finds the tokens that may come next."""

import math
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED, MAX_DRAFTS_PER_SEQUENCE
from nanoserve.worker.sampling.bitmasks import Bitmask, is_allowed
from nanoserve.worker.sampling.grammar_compiler import Grammar, GrammarCompiler
from nanoserve.worker.sampling.grammar_drafts import DraftToken, draft_next_token

_MAX_DRAFTING_SECONDS = 0.002  # The mask that is surely needed waits for those of the drafts.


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
        self.draft_token_ids: list[int] = []
        # The drafts that `compute` has chosen by itself. It is None if the request gave the drafts.
        self.own_drafts: list[DraftToken] | None = None

        self._compiler = compiler
        self._stop_bitmask = stop_bitmask
        self._vocab_size = 0
        self._matcher: LLMatcher | None = None
        self._num_consumed = 0
        self._drafting_ends_at = 0.0

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        self.token_ids += token_ids
        self.is_requested = False
        self.bitmasks = None

    def request(self, vocab_size: int, draft_token_ids: list[int] | None) -> None:
        """Without `draft_token_ids`, the grammar chooses the drafts."""
        self.is_requested = True
        self.bitmasks = None
        self.draft_token_ids = list(draft_token_ids or ())
        self.own_drafts = [] if draft_token_ids is None else None
        self._vocab_size = vocab_size

    def needs_request(self, draft_token_ids: list[int] | None) -> bool:
        """Whether the bitmasks for these drafts are neither there nor being computed."""
        if not self.is_requested:
            return True
        if self.bitmasks is None or self.own_drafts is None or not draft_token_ids:
            return False
        # The scheduler may have preferred other drafts to the grammar's own.
        return draft_token_ids != self.draft_token_ids[: len(draft_token_ids)]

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
        lookahead = matcher
        self._drafting_ends_at = time.monotonic() + _MAX_DRAFTING_SECONDS
        while (token_id := self._draft_after(bitmasks, lookahead)) is not None:
            # Draft tokens may be rejected, so they advance only a copy of the matcher.
            if lookahead is matcher:
                lookahead = matcher.deep_copy()
            self._compiler.consume(self.grammar, lookahead, token_id)
            bitmasks.append(self._compute_bitmask(lookahead))
        return bitmasks

    def _draft_after(self, bitmasks: list[Bitmask | int], matcher: LLMatcher) -> int | None:
        """Returns the draft token for the last bitmask, if there is one that it allows."""
        index = len(bitmasks) - 1
        bitmask = bitmasks[index]
        if isinstance(bitmask, int):
            return None
        drafts = self.draft_token_ids
        may_choose = index < MAX_DRAFTS_PER_SEQUENCE and not matcher.is_accepting()
        if self.own_drafts is not None and may_choose and time.monotonic() < self._drafting_ends_at:
            draft = draft_next_token(bitmask, self._compiler.token_bytes, self.token_ids, drafts)
            if draft:
                self.own_drafts.append(draft)
                drafts.append(draft.token_id)
        return drafts[index] if index < len(drafts) and is_allowed(bitmask, drafts[index]) else None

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
