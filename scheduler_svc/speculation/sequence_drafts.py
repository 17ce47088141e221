"""The draft tokens that one sequence could have next, from its grammar or from n-gram lookup."""

from typing import NamedTuple

from nanoserve.protos.worker_pb2 import GrammarDraft
from nanoserve.scheduler_svc.speculation.acceptance import (
    GRAMMAR_FORCED,
    GRAMMAR_LAYOUT,
    MAX_MATCH_LENGTH,
    AcceptanceRates,
)
from nanoserve.scheduler_svc.speculation.ngram import NgramProposer

# A grammar that has drafted nothing for this many tokens is in free text, such as a long string.
_TOKENS_UNTIL_FREE_TEXT = 16


class Drafts(NamedTuple):
    """Tokens that may follow a sequence's known ones, and the kind of each (acceptance.py)."""

    token_ids: list[int]
    kinds: list[int]


class SequenceDrafts:
    """What the speculator remembers about one sequence."""

    def __init__(self, overall_rates: AcceptanceRates, length: int) -> None:
        self.rates = AcceptanceRates(overall_rates)
        self._ngrams = NgramProposer()
        self._from_grammar = Drafts([], [])
        self._grammar_start = length  # the position of the grammar's first draft token

    def set_grammar_draft(self, draft: GrammarDraft, start: int) -> None:
        kinds = [GRAMMAR_FORCED if is_forced else GRAMMAR_LAYOUT for is_forced in draft.is_forced]
        self._from_grammar = Drafts(list(draft.token_ids), kinds)
        self._grammar_start = start

    def expects_grammar_draft(self, length: int) -> bool:
        end = self._grammar_start + len(self._from_grammar.token_ids)
        return length < end + _TOKENS_UNTIL_FREE_TEXT

    def propose(self, token_ids: list[int], count: int) -> Drafts:
        """Returns up to `count` tokens to follow `token_ids`."""
        from_grammar = self._from_grammar
        if from_grammar.token_ids and self._grammar_start == len(token_ids):
            return Drafts(from_grammar.token_ids[:count], from_grammar.kinds[:count])
        drafts, match_length = self._ngrams.propose(token_ids, count)
        # Each accepted draft makes the match behind the next one longer by a token.
        lengths = range(match_length, match_length + len(drafts))
        return Drafts(drafts, [min(length, MAX_MATCH_LENGTH) for length in lengths])
