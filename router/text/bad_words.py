"""Finds the token sequences that stand for a request's bad words."""

from collections.abc import Sequence

from nanoserve.common.api import checks
from nanoserve.router.text.tokenizer import Tokenizer

_MAX_TOKENS_PER_WORD = 32


def bad_word_token_ids(
    words: Sequence[str], tokenizer: Tokenizer, vocab_size: int
) -> list[tuple[int, ...]]:
    """Returns each word's tokens at the start of a text, after a space, and after a line break.

    The first and the last differ in SentencePiece, which puts a space before every text.
    """
    if not words:
        return []
    line_break = tokenizer.encode("\n", add_special_tokens=False)
    spellings = set()
    for index, given in enumerate(words):
        word = given.lstrip() or given
        plain, after_space, after_line = tokenizer.encode_batch([word, f" {word}", f"\n{word}"])
        name = f"bad_words[{index}]"
        checks.at_most(name, f"the number of tokens in {name}", len(plain), _MAX_TOKENS_PER_WORD)
        spellings |= {tuple(plain), tuple(after_space)}
        if after_line[: len(line_break)] == line_break:
            spellings.add(tuple(after_line[len(line_break) :]))
    # The tokenizer may have tokens that the model lacks, and so never generates.
    return sorted(token_ids for token_ids in spellings if token_ids and max(token_ids) < vocab_size)
