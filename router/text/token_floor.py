"""Tells from a text's bytes how many tokens it has at least, without tokenizing it.

Length alone proves nothing, because a tokenizer may delete text, or make one unknown token of any
amount of it. But if it keeps every digit, and no token has more than three, then a text has at
least a third as many tokens as digits. The same goes for ASCII's letters and its punctuation.
"""

import json
import string
from collections.abc import Collection
from typing import Any

import tokenizers

_CHARACTER_CLASSES = string.digits, string.ascii_letters, string.punctuation
_ASCII = bytes(range(128))
# These normalizers and pre-tokenizers keep the characters of each class, unless told to remove.
_HARMLESS_STEPS = {"NFC", "Prepend", "ByteLevel", "Metaspace", "Digits", "Split", "Punctuation"}


class TokenFloor:
    """A lower bound on the number of tokens in any text, for one tokenizer. It may be just 0."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocabulary: Collection[str]) -> None:
        """`vocabulary` includes the added tokens."""
        self._most_in_a_token: dict[bytes, int] = {}  # by the class's characters
        model = tokenizer.model
        steps = filter(None, [tokenizer.normalizer, tokenizer.pre_tokenizer])
        keeps_text = all(_is_harmless(json.loads(step.__getstate__())) for step in steps)
        if not keeps_text or not isinstance(model, tokenizers.models.BPE):
            return
        if model.continuing_subword_prefix or model.end_of_word_suffix:
            return
        all_tokens = "\0".join(token.replace("\0", "") for token in vocabulary).encode()
        for characters in _CHARACTER_CLASSES:
            known = "".join(each for each in characters if model.token_to_id(each) is not None)
            if known:
                others = bytes(range(1, 256)).translate(None, known.encode())
                runs = all_tokens.translate(None, others).split(b"\0")
                self._most_in_a_token[known.encode()] = max(map(len, runs))

    def of(self, text: str) -> int:
        data = text.encode()
        # NFC can merge an ASCII character with an accent after it.
        num_merged = 0 if text.isascii() else len(data.translate(None, _ASCII))
        floor = 0
        for characters, most in self._most_in_a_token.items():
            count = len(data) - len(data.translate(None, characters))
            floor = max(floor, (count - num_merged) // most)
        return floor


def _is_harmless(step: dict[str, Any]) -> bool:
    if step["type"] == "Sequence":
        return all(map(_is_harmless, step.get("normalizers", step.get("pretokenizers", []))))
    if step["type"] == "Replace":
        return bool(step["pattern"] == {"String": " "})
    return step["type"] in _HARMLESS_STEPS and step.get("behavior") != "Removed"
