"""Prompt lookup: proposes draft tokens by finding a sequence's last tokens earlier in it."""

import sys
from itertools import cycle, islice

_MATCH_LENGTHS = 24, 8, 5, 3, 2, 1  # the n-gram sizes that are tried, in this order


class NgramProposer:
    """Proposes draft tokens for one sequence, whose tokens may only grow between calls."""

    def __init__(self) -> None:
        # The sequence with one character for each token, because strings can be searched fast.
        self._text = ""

    def propose(self, token_ids: list[int], count: int) -> tuple[list[int], int]:
        """Returns the `count` tokens that followed the longest match, and the match's length."""
        new_token_ids = token_ids[len(self._text) :]
        self._text += "".join(chr(token_id % sys.maxunicode) for token_id in new_token_ids)
        text = self._text
        for length in _MATCH_LENGTHS:
            # The search leaves out the last token, or the n-gram would match itself.
            start = text.rfind(text[-length:], 0, len(text) - 1)
            if start >= 0:
                following = token_ids[start + length : start + length + count]
                # A match close to the end means that the output is looping, so the loop repeats.
                return list(islice(cycle(following), count)), length
        return [], 0
