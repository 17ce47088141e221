"""Guesses from a sequence's own tokens, and how often guesses come true."""

import sys
from itertools import cycle, islice

MAX_EVIDENCE = 8  # matching tokens, beyond which more make no difference
_LENGTHS = 24, 8, 5, 3, 2, 1
_PRIOR_WEIGHT = 4  # trials
_OWN_MEMORY, _SHARED_MEMORY = 0.97, 0.998  # what an outcome keeps of its weight in each step


class Lookup:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, because strings can be searched fast

    def guess(self, token_ids: list[int], count: int) -> tuple[list[int], int]:
        """What followed the longest earlier match of their end, and that match's length."""
        self._text += "".join(chr(each % sys.maxunicode) for each in token_ids[len(self._text) :])
        text = self._text
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) >= 0:
                following = token_ids[start + length : start + length + count]
                return list(islice(cycle(following), count)), length
        return [], 0


class Odds:
    """By the evidence for a guess. A sequence's own odds lean on those of all, and add to them."""

    def __init__(self, shared: "Odds | None" = None) -> None:
        self._shared = shared
        self._hits, self._trials = [0.0] * (MAX_EVIDENCE + 1), [0.0] * (MAX_EVIDENCE + 1)
        self._age = 0  # steps whose fading has not been applied yet

    def fade(self) -> None:
        """Old outcomes count ever less, so that guessing is tried again after it has stopped."""
        self._age += 1

    def chance(self, evidence: int) -> float:
        level = self._level(evidence)
        prior = self._shared.chance(level) if self._shared else level / (level + 2)
        return (self._hits[level] + _PRIOR_WEIGHT * prior) / (self._trials[level] + _PRIOR_WEIGHT)

    def note(self, evidence: int, is_hit: bool) -> None:
        level = self._level(evidence)
        self._hits[level] += is_hit
        self._trials[level] += 1
        if self._shared:
            self._shared.note(level, is_hit)

    def _level(self, evidence: int) -> int:
        if self._age:
            kept, self._age = (_OWN_MEMORY if self._shared else _SHARED_MEMORY) ** self._age, 0
            self._hits = [each * kept for each in self._hits]
            self._trials = [each * kept for each in self._trials]
        return min(evidence, MAX_EVIDENCE)
