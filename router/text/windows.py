"""Tokenizes a long text a window at a time, so that memory is bounded and a caller can stop early.

The library needs over 100 bytes for each token, and cannot be interrupted. Windows overlap, and
each gives the tokens that start between two seams. Those are nearly always the whole text's tokens,
but within one very long word a token can depend on text that is any distance away.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

WINDOW_LENGTH = 1 << 15  # characters, which take 30 to 60 ms
# A window has at least this many characters of context before its first seam and after its last.
_OVERLAP = 1 << 10


class Window(NamedTuple):
    """A part of a text, tokenized."""

    encoding: tokenizers.Encoding
    start: int  # the encoding's offsets count from this character of the text
    own_tokens: slice  # the others are only context


def encode_in_windows(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[Window]:
    """Adds no special tokens."""
    window = _encode_from(tokenizer, text, 0)
    first_token = 0
    while window.start + WINDOW_LENGTH < len(text):
        last_seam = window.start + WINDOW_LENGTH - _OVERLAP
        seam = word_start_before(text, last_seam, reach=WINDOW_LENGTH // 2)
        yield window._replace(own_tokens=slice(first_token, _first_token_from(window, seam)))

        start = window.start + _restart_before(window.encoding, seam - window.start - _OVERLAP)
        following = _encode_from(tokenizer, text, start)
        if _next_token_start(following, seam) != _next_token_start(window, seam):
            # SentencePiece puts a space before a text, which shifts the tokens in a run of spaces.
            following = _encode_from(tokenizer, text, start + 1)
        window = following
        first_token = _first_token_from(window, seam)
    yield window._replace(own_tokens=slice(first_token, None))


def word_start_before(text: str, position: int, reach: int) -> int:
    """Returns the place of the last space within reach, or else `position` itself."""
    space = text.rfind(" ", max(position - reach, 0), position)
    return position if space < 0 else space


def _encode_from(tokenizer: tokenizers.Tokenizer, text: str, start: int) -> Window:
    # Of the library's calls, only those for batches release the GIL.
    part = text[start : start + WINDOW_LENGTH]
    [encoding] = tokenizer.encode_batch([part], add_special_tokens=False)
    return Window(encoding, start, slice(None))


def _first_token_from(window: Window, position: int) -> int:
    """Returns the index of the first token that starts at this place in the text, or later."""

    def start_of(index: int) -> int:
        span = window.encoding.token_to_chars(index)
        return window.start + (span[0] if span else 0)

    return bisect_left(range(len(window.encoding)), position, key=start_of)


def _next_token_start(window: Window, position: int) -> int | None:
    span = window.encoding.token_to_chars(_first_token_from(window, position))
    return window.start + span[0] if span else None


def _restart_before(encoding: tokenizers.Encoding, position: int) -> int:
    """Finds a place near `position` from which the tokenizer would go on as it did here.

    That matters in a long run: digits may be grouped in threes from the start of their number.
    """
    token = encoding.char_to_token(position)
    if token is None:
        return position
    word = encoding.token_to_word(token)
    word_span = None if word is None else encoding.word_to_chars(word)
    for span in word_span, encoding.token_to_chars(token):
        if span and span[0] >= position - _OVERLAP:
            return int(span[0])
    return position
