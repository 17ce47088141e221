"""Turns an answer's tokens into text, one token at a time."""

import codecs
from collections.abc import Container, Sequence

from nanoserve.router.text.tokenizer import Tokenizer

# An incomplete UTF-8 character has three bytes at most, so it spans at most this many tokens.
_MAX_PARTIAL_TOKENS = 3


class Detokenizer:
    """Decodes each token's bytes, and holds back a character until it is complete."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], shown_ids: Container[int] = ()
    ) -> None:
        """The control tokens in `shown_ids` are spelt out, where others add no text."""
        self._shown_ids = shown_ids
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of token ids may end inside a character, which the answer then completes.
        prompt_tail = prompt_token_ids[-_MAX_PARTIAL_TOKENS:]
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt_tail)))

    @property
    def incomplete_character(self) -> bytes:
        """The bytes that are held back."""
        return self._utf8.getstate()[0]

    def push(self, token_id: int | None, is_last: bool) -> str:
        """Returns the text that the token completes. None stands for a token without text.

        After the last token, an incomplete character comes out as U+FFFD.
        """
        return self._utf8.decode(self.bytes_of(token_id), is_last)

    def bytes_of(self, token_id: int | None) -> bytes:
        if token_id is None:
            return b""
        if token_id in self._shown_ids:
            return self._tokenizer.token_name(token_id)
        return self._tokenizer.token_bytes(token_id)
