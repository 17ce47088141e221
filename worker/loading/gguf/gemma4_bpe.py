"""Describes Gemma 4's tokenizer, which GGUF calls "gemma4", to the tokenizers library.

It spells spaces and bytes as SentencePiece does, but the file has its merges and no real scores.
"""

from typing import Any

from nanoserve.worker.loading.gguf.sentencepiece_bpe import describe_with_merges
from nanoserve.worker.loading.gguf.vocabulary import GgufVocabulary, Metadata, read_merges


def adds_bos_by_default(metadata: Metadata, vocabulary: GgufVocabulary) -> bool:
    return True


def describe(metadata: Metadata, vocabulary: GgufVocabulary) -> dict[str, Any]:
    """Returns the parts of tokenizer.json that depend on the kind of tokenizer."""
    merges = read_merges(metadata, vocabulary.ids)
    return describe_with_merges(vocabulary, merges, prefix_scheme="never")
