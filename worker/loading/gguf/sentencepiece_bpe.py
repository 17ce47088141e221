"""Describes a SentencePiece tokenizer, which GGUF calls "llama", to the tokenizers library.

SentencePiece joins the two neighbours that make the token with the highest score. The library
wants a ranked list of pairs instead, so we list every way to split each token into two.
"""

import logging
import math
import re
from itertools import groupby
from typing import Any

from nanoserve.worker.loading.config_fields import read, supported
from nanoserve.worker.loading.gguf.vocabulary import GgufVocabulary, Metadata, read_list

log = logging.getLogger(__name__)

_SPACE = "▁"  # how SentencePiece spells a space
_TAG_PATTERN = re.compile(r"<(?!0x)[^<>▁]+>")  # such as "<table>", but not the byte "<0x0A>"


def adds_bos_by_default(metadata: Metadata, vocabulary: GgufVocabulary) -> bool:
    return True


def describe(metadata: Metadata, vocabulary: GgufVocabulary) -> dict[str, Any]:
    """Returns the parts of tokenizer.json that depend on the kind of tokenizer."""
    scores = read_list(metadata, "tokenizer.ggml.scores", float, vocabulary.num_stored)
    _restore_user_defined_tokens(vocabulary, scores)
    merges = _list_merges(_merge_scores(vocabulary, scores))
    return describe_with_merges(vocabulary, merges, _read_prefix_scheme(metadata, vocabulary))


def describe_with_merges(
    vocabulary: GgufVocabulary, merges: list[str], prefix_scheme: str
) -> dict[str, Any]:
    """`_read_prefix_scheme` explains the schemes."""
    unknown_id = vocabulary.named_ids.get("unk_token")
    model = {
        "type": "BPE",
        "unk_token": None if unknown_id is None else vocabulary.tokens[unknown_id],
        "fuse_unk": True,
        "byte_fallback": True,
        "vocab": vocabulary.ids,
        "merges": merges,
    }
    return _describe_spaces(prefix_scheme) | {"model": model}


def _restore_user_defined_tokens(vocabulary: GgufVocabulary, scores: list[float]) -> None:
    # The converter stores SentencePiece's own user-defined tokens as normal ones, unless the
    # tokenizer's config lists them. They keep their score of zero.
    for token_id, token in enumerate(vocabulary.tokens):
        is_tag = scores[token_id] == 0 and _TAG_PATTERN.fullmatch(token)
        if is_tag and token_id not in vocabulary.control_ids:
            vocabulary.user_defined_ids.add(token_id)
    # Gemma has runs of spaces as user-defined tokens, and the converter spells those with spaces.
    for token_id in vocabulary.user_defined_ids:
        token = vocabulary.tokens[token_id]
        original = _SPACE * len(token)
        if not token.strip(" ") and original not in vocabulary.ids:
            vocabulary.respell(token_id, original)


def _merge_scores(vocabulary: GgufVocabulary, stored: list[float]) -> dict[str, float]:
    """Returns the score of each token that merging may produce."""
    added_ids = vocabulary.control_ids | vocabulary.user_defined_ids
    scores = {
        token: stored[token_id]
        for token, token_id in vocabulary.ids.items()
        if token_id not in added_ids
    }
    # The converter makes up one score for all tokens if the model had no tokenizer.model.
    if len(set(scores.values())) == 1:
        log.warning("the GGUF file has no token scores, so merges are ranked by token id")
        # Llama 2 and Mistral number their tokens by rank, but rank the runs of spaces last.
        scores = {
            token: -vocabulary.ids[token] if token.strip(_SPACE) else -math.inf for token in scores
        }
    # Added tokens are found before spaces are respelt. So these runs are merged, and first of all.
    for token_id in vocabulary.user_defined_ids:
        if not vocabulary.tokens[token_id].strip(_SPACE):
            scores[vocabulary.tokens[token_id]] = math.inf
    return scores


def _list_merges(scores: dict[str, float]) -> list[str]:
    """Each is two tokens with a space between them.

    Gemma has half a million. As tuples they would keep the garbage collector busy for seconds.
    """
    # No text has a plain space by the time that it is merged.
    ranked = [token for token in scores if " " not in token]
    ranked.sort(key=scores.__getitem__, reverse=True)
    known = set(ranked)
    merges = []
    for _, tied_tokens in groupby(ranked, scores.__getitem__):
        tied_merges = [
            f"{left} {right}"
            for token in tied_tokens
            for cut in range(1, len(token))
            if (right := token[cut:]) in known and (left := token[:cut]) in known
        ]
        # Runs of spaces share one score, and SentencePiece then grows the leftmost run.
        # Preferring the longest left part does the same.
        merges += sorted(tied_merges, key=lambda merge: -merge.index(" "))
    return merges


def _read_prefix_scheme(metadata: Metadata, vocabulary: GgufVocabulary) -> str:
    """Tells where a space is put before text.

    "first", "always" and "never" mean what they do for the library's Metaspace. "legacy" puts one
    at the start and after each added token, even where the text has a space already.
    """
    key = "tokenizer.ggml.metaspace.prepend_scheme"
    if key in metadata:
        return str(supported(key, metadata[key], "first", "always", "never"))
    # Gemma has no such space, and Google's own files do not say so.
    is_gemma = metadata.get("general.architecture") in ("gemma2", "gemma3")
    if not read(metadata, "tokenizer.ggml.add_space_prefix", bool, not is_gemma):
        return "never"
    # Most files are older than that key. Mistral's templates write the space after a control token
    # themselves, either after "[INST]" or, where that is plain text, before it.
    template = read(metadata, "tokenizer.chat_template", str, "")
    is_mistral = vocabulary.ids.get("[INST]") in vocabulary.control_ids or "' [INST]" in template
    return "first" if is_mistral else "legacy"


def _describe_spaces(scheme: str) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [_replace(" ", _SPACE)]
    pre_tokenizer = None
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if scheme == "legacy":
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
    elif scheme != "never":
        normalizers.clear()
        pre_tokenizer = {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": scheme,
            "split": False,
        }
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
