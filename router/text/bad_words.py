"""Finds the token sequences that stand for a request's bad words."""

from collections.abc import Sequence
from functools import lru_cache

from nanoserve.common.api import checks
from nanoserve.router.text.tokenizer import Tokenizer

_MAX_TOKENS_PER_WORD = 32
_CACHED_WORDS = 1024  # a client sends the same words with each call

Ngram = tuple[int, ...]


class BadWordEncoder:
    """Encodes bad words for one model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._line_break = tokenizer.encode("\n", add_special_tokens=False)
        self._spellings = lru_cache(_CACHED_WORDS)(self._find_spellings)

    def encode(self, words: Sequence[str]) -> list[Ngram]:
        """Returns the token sequences to ban."""
        ngrams: set[Ngram] = set()
        for index, word in enumerate(words):
            spellings = self._spellings(word.lstrip() or word)
            name = f"bad_words[{index}]"
            measure = f"the number of tokens in {name}"
            checks.at_most(name, measure, len(spellings[0]), _MAX_TOKENS_PER_WORD)
            ngrams.update(filter(None, spellings))
        # The tokenizer may have tokens that the model lacks, and so never generates.
        return sorted(ngram for ngram in ngrams if max(ngram) < self._vocab_size)

    def _find_spellings(self, word: str) -> list[Ngram]:
        """Returns the word's tokens at the start of a text, after a space, and after a line break.

        The first and the last differ in SentencePiece, which puts a space before every text.
        """
        plain, after_space, after_line = self._tokenizer.encode_batch(
            [word, f" {word}", f"\n{word}"]
        )
        spellings = [tuple(plain), tuple(after_space)]
        if after_line[: len(self._line_break)] == self._line_break:
            spellings.append(tuple(after_line[len(self._line_break) :]))
        return spellings
