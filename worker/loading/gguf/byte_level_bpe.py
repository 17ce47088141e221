"""Describes a byte-level BPE tokenizer, which GGUF calls "gpt2", to the tokenizers library.

A file has the merges, but only a name for the pre-tokenizer that splits a text into words. To
support another name, add its original's `pre_tokenizer` from tokenizer.json to _PRE_TOKENIZERS.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import read
from nanoserve.worker.loading.gguf.vocabulary import (
    USE_ANOTHER_TOKENIZER,
    GgufVocabulary,
    Metadata,
    read_merges,
)


@dataclass(frozen=True)
class _PreTokenizer:
    """What a name in tokenizer.ggml.pre stands for."""

    patterns: tuple[str, ...]  # Each one splits the pieces that the one before it left.
    ignores_merges: bool = False  # A word that is in the vocabulary is one token.
    # These two apply to a file that does not say.
    adds_bos: bool = False
    uses_nfc: bool = False


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# The original lists its letters. They are those with a case, apart from these ranges.
_DEEPSEEK_WORD = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d40-\U00010d8f\U00016e40-\U0001dfff]]+"
)


def _gpt4_pattern(number: str, letter: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_WORD_START}[{letter}]+", number, symbols, _WHITE_SPACE])


def _gpt4o_pattern(number: str, word_end: str = "") -> str:
    """It differs from GPT-4's above all in that a capital letter starts a new word."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    word = f"{_WORD_START}{upper}*{lower}+{word_end}"
    capitals = f"{_WORD_START}{upper}+{lower}*{word_end}"
    return "|".join([word, capitals, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITE_SPACE])


_GPT2 = _PreTokenizer((_GPT2_PATTERN,))
_STARCODER = _PreTokenizer((_DIGIT, _GPT2_PATTERN))
_GPT4 = _PreTokenizer((_gpt4_pattern(_THREE_DIGITS),))
_GPT4O = _PreTokenizer((_gpt4o_pattern(_THREE_DIGITS, f"{_CONTRACTION}?"),))
_LLAMA3 = replace(_GPT4, ignores_merges=True, adds_bos=True)
_QWEN2 = _PreTokenizer((_gpt4_pattern(_DIGIT),), uses_nfc=True)
_TEKKEN = _PreTokenizer((_gpt4o_pattern(_DIGIT),), ignores_merges=True, adds_bos=True)

# The converter names a tokenizer after the first model that was seen to have it.
_PRE_TOKENIZERS: Mapping[str, _PreTokenizer] = {
    "gpt-2": _GPT2,
    "phi-2": _GPT2,
    "mpt": replace(_GPT2, uses_nfc=True),
    "olmo": replace(_GPT2, uses_nfc=True),
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "refact": _STARCODER,
    "command-r": replace(_STARCODER, uses_nfc=True),
    "dbrx": _GPT4,  # Phi-4, OLMo 2, Granite 4
    "smaug-bpe": _GPT4,
    "glm4": replace(_GPT4, ignores_merges=True),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,  # Qwen3 too
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": replace(_QWEN2, patterns=(_gpt4_pattern(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "gpt-4o": _GPT4O,  # Phi-4-mini
    "llama4": _GPT4O,
    "deepseek-coder": _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": _PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK, _DIGIT)
    ),
    "minicpm5": _PreTokenizer((_THREE_DIGITS, _gpt4_pattern(r"\p{N}+")), ignores_merges=True),
}
# The converter tells tokenizers apart by the ids of one sample text, and so mistakes these for
# others. Each is listed by the stored name and a token that only the model has.
_MISNAMED: Mapping[tuple[str, str], _PreTokenizer] = {
    ("refact", "<|start_of_role|>"): _GPT2,  # Granite 3
    ("smaug-bpe", "<|start_header_id|>"): _LLAMA3,  # early files of Llama 3.1
    ("gpt-4o", "<|return|>"): replace(_GPT4O, ignores_merges=True),  # gpt-oss's o200k_harmony
    # Under transformers 5 the converter can overlook the pattern in tokenizer.json.
    ("granite-docling", "<|im_sep|>"): _GPT4,  # Phi-4
    ("granite-docling", "<think_on>"): _GPT4,  # Granite 4
}


def adds_bos_by_default(metadata: Metadata, vocabulary: GgufVocabulary) -> bool:
    return _read_pre_tokenizer(metadata, vocabulary).adds_bos


def describe(metadata: Metadata, vocabulary: GgufVocabulary) -> dict[str, Any]:
    """Returns the parts of tokenizer.json that depend on the kind of tokenizer."""
    pre_tokenizer = _read_pre_tokenizer(metadata, vocabulary)
    uses_nfc = read(metadata, "tokenizer.ggml.normalizer.nfc", bool, pre_tokenizer.uses_nfc)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    return {
        "normalizer": {"type": "NFC"} if uses_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": pre_tokenizer.ignores_merges,
            "vocab": vocabulary.ids,
            "merges": read_merges(metadata, vocabulary.ids),
        },
    }


def _read_pre_tokenizer(metadata: Metadata, vocabulary: GgufVocabulary) -> _PreTokenizer:
    """A wrong one would still give readable text, but worse answers. So it is never guessed."""
    name = read(metadata, "tokenizer.ggml.pre", str, "default")
    for (stored_name, token), pre_tokenizer in _MISNAMED.items():
        if name == stored_name and token in vocabulary.ids:
            return pre_tokenizer
    if name in _PRE_TOKENIZERS:
        return _PRE_TOKENIZERS[name]
    if name == "default":
        problem = "tokenizer.ggml.pre does not name a pre-tokenizer"
        advice = f"convert the model again with a current llama.cpp, or {USE_ANOTHER_TOKENIZER}"
    else:
        problem = f"the pre-tokenizer {quote(name)} is not supported"
        advice = f"{USE_ANOTHER_TOKENIZER} (supported: {', '.join(sorted(_PRE_TOKENIZERS))})"
    raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; {advice}")
