"""Small SentencePiece models, trained by that library."""

import io
import random
from functools import cache
from pathlib import Path

import sentencepiece

NUM_PIECES = 400
# Llama 2's options, where they differ from the library's defaults.
LLAMA_OPTIONS = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


@cache
def train(**changes):
    """Returns the content of a tokenizer.model."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(random.__file__).read_text().split("\n")[:300]),
        model_writer=model,
        vocab_size=NUM_PIECES,
        byte_fallback=True,
        num_threads=1,
        minloglevel=2,
        **LLAMA_OPTIONS | changes,
    )
    return model.getvalue()
