"""Says how many of a text's tokens are wanted, so that the rest of a long one costs nothing.

To drop whole turns of a chat instead, see `ChatTemplate.encode_truncated`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# A text that is over by less than this is tokenized in full, so that its error has the true length.
_MAX_EXACT_EXCESS = 1 << 16
# Any text within both of these is tokenized whole, which takes up to about 120 MiB.
_CHEAP_TOKENS = 1 << 18
_CHEAP_BYTES = 1 << 20
# The library's memory follows a text's bytes, even if they are white space that gives few tokens.
_BYTES_PER_ALLOWED_TOKEN = 8


class TooManyTokensError(Exception):
    """A text is far over its limit, and was not read to its end. Whoever set the limit words it."""

    def __init__(self, at_least: int) -> None:
        super().__init__(at_least)
        self.at_least = at_least


class TokenLimit(NamedTuple):
    """The most tokens that a text may have, and the side on which a longer one is cut, if any."""

    num_tokens: int
    cut_side: Literal["left", "right"] | None = None
    is_for_model: bool = True  # otherwise the ids only go back to the caller

    def affords_whole(self, num_tokens: int, num_bytes: int) -> bool:
        """Whether to tokenize a text whole, after windows have counted its tokens."""
        allowed = self.num_tokens if self.is_for_model else 0
        max_bytes = _CHEAP_BYTES + allowed * _BYTES_PER_ALLOWED_TOKEN
        return num_tokens <= _CHEAP_TOKENS + allowed and num_bytes <= max_bytes

    def cut(self, token_ids: Sequence[int]) -> Sequence[int]:
        if self.cut_side is None:
            return token_ids
        is_cut_at_end = self.cut_side == "right"
        return token_ids[: self.num_tokens] if is_cut_at_end else token_ids[-self.num_tokens :]

    def stop_if_far_over(self, at_least: int) -> None:
        excess = at_least - self.num_tokens
        if self.cut_side is None and excess > min(self.num_tokens, _MAX_EXACT_EXCESS):
            raise TooManyTokensError(at_least)


NO_LIMIT = TokenLimit(2**31)
