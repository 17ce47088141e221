"""Drafts the text that a grammar forces, such as a schema's keys and punctuation.

Forced text seldom has forced tokens. A key can be cut into tokens in many ways, of which a model
usually takes the longest. A space may be optional, and a quote may join the colon after it. A model
keeps to one layout, so its earlier choices in the answer decide those.

This reads only the bitmask. llguidance can list the forced bytes, but with no bound on its work.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nanoserve.worker.sampling.bitmasks import Bitmask, allowed_token_ids

# A bitmask is free text, as within a string, if more than this share of its bytes allow a token.
_MAX_SHARE_ALLOWED = 1 / 4
# Up to this many tokens are taken for spellings of one text. The ten digits are a real choice.
_MAX_SPELLINGS = 8
_MAX_PREFIXES = 32  # More tokens than this are not all the start of one text.
_TOKENS_SEARCHED = 256


class DraftToken(NamedTuple):
    """A token that a grammar expects."""

    token_id: int
    is_forced: bool  # The grammar allows no other text, though it may allow shorter tokens.


def draft_next_token(
    bitmask: Bitmask, token_bytes: Callable[[int], bytes], *answer_parts: Sequence[int]
) -> DraftToken | None:
    """Returns the token that is forced or likely after the answer so far, if there is one."""
    if np.count_nonzero(bitmask) > _MAX_SHARE_ALLOWED * len(bitmask):
        return None
    allowed = set(allowed_token_ids(bitmask))
    recent = [token_id for part in answer_parts for token_id in part[-_TOKENS_SEARCHED:]]
    latest_choice = next((each for each in reversed(recent) if each in allowed), None)

    if len(allowed) <= _MAX_PREFIXES:
        texts = {token_id: token_bytes(token_id) for token_id in allowed}
        longest = max(texts, key=lambda token_id: len(texts[token_id]))
        if all(map(texts[longest].startswith, texts.values())):
            return DraftToken(longest if latest_choice is None else latest_choice, is_forced=True)

    followers = allowed & {later for earlier, later in pairwise(recent) if earlier == recent[-1]}
    if len(followers) == 1:
        return DraftToken(followers.pop(), is_forced=False)
    if not followers and latest_choice is not None and len(allowed) <= _MAX_SPELLINGS:
        return DraftToken(latest_choice, is_forced=False)
    return None
