"""Finds the tokens that a chat's text is made of, for OpenAI's logprobs.

The text is only a part of what the tokens spell. It lacks the stop, the reasoning, the tool calls
and their markup, and any of these can begin or end within a token.
"""

import codecs
import math
from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from nanoserve.common.api.completion import TextToken


class _SpeltToken(NamedTuple):
    """A token whose bytes may still turn out to be content, reasoning or a tool call."""

    position: int
    data: bytes
    offsets: list[int]  # for each byte, that of its character in all that the tokens spell


class TextTokenFinder:
    """Follows one choice. Offsets count the characters that its Detokenizer returns."""

    def __init__(self, incomplete_character: bytes) -> None:
        """`incomplete_character` is what the prompt ends with, if it ends within one."""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(incomplete_character)
        self._num_characters = 0
        self._undecided: deque[_SpeltToken] = deque()

    def add(self, position: int, data: bytes) -> None:
        """Takes the bytes that the answer's token at `position` spells."""
        offsets = []
        for byte in data:
            self._num_characters += len(self._utf8.decode(bytes([byte])))
            is_incomplete = bool(self._utf8.getstate()[0])
            offsets.append(self._num_characters if is_incomplete else self._num_characters - 1)
        if offsets:
            self._undecided.append(_SpeltToken(position, data, offsets))

    def take(self, text_spans: Sequence[range], num_decided: int, is_last: bool) -> list[TextToken]:
        """Returns the new tokens that have bytes in the text.

        A token waits until all its characters are among the first `num_decided`, so that it is
        returned only once.
        """
        limit = math.inf if is_last else num_decided
        found = []
        while self._undecided and self._undecided[0].offsets[-1] < limit:
            position, data, offsets = self._undecided.popleft()
            spans = [span for span in text_spans if span.stop > offsets[0]]
            in_text = [any(offset in span for span in spans) for offset in offsets]
            if any(in_text):
                found.append(TextToken(position, bytes(compress(data, in_text))))
        return found
