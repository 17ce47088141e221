"""Converts a GGUF file's tokenizer, chat templates and sampling defaults into TextAssets.

The aim is the token ids of the tokenizer that the model was trained with, also where llama.cpp
gives others. transformers has a conversion too, but it guesses at a pre-tokenizer that it does not
know, and lacks the rules of several that it does.
"""

import json
from typing import Any

from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.config_fields import read, supported
from nanoserve.worker.loading.gguf import byte_level_bpe, gemma4_bpe, sentencepiece_bpe
from nanoserve.worker.loading.gguf.vocabulary import (
    USE_ANOTHER_TOKENIZER,
    GgufVocabulary,
    Metadata,
    is_utf8,
    refuse_damaged,
)

# By tokenizer.ggml.model.
_KINDS = {"gpt2": byte_level_bpe, "llama": sentencepiece_bpe, "gemma4": gemma4_bpe}
_TEMPLATE_KEY = "tokenizer.chat_template"
_UNSUPPORTED_KEYS = (
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
    "tokenizer.ggml.precompiled_charsmap",
    "tokenizer.ggml.remove_extra_whitespaces",
)
# The converter copies these from generation_config.json, where they have the names on the left.
_GENERATION_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
# Phi's added tokens swallow white space, which a file does not record. Phi is also published as
# a Llama, so its tokenizers are recognized by tokens that only they have.
_PHI4_MARKS = frozenset({"<|im_sep|>", "<|dummy_0|>"})
_PHI3_MARKS = frozenset({"<|end|>", "<|placeholder1|>"})
_PHI4_MINI_MARKS = frozenset({"<|end|>", "<|/tool|>", "<|tag|>"})
_PHI_PLAIN_TOKENS = "<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"


def read_text_assets(metadata: Metadata, vocab_size: int) -> TextAssets:
    """`vocab_size` is the number of the embedding's rows."""
    kind_name = read(metadata, "tokenizer.ggml.model", str)
    kind = _KINDS[supported("tokenizer.ggml.model", kind_name, *_KINDS)]
    for key in _UNSUPPORTED_KEYS:
        if metadata.get(key):
            message = f"{key} is not supported; {USE_ANOTHER_TOKENIZER}"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)

    vocabulary = GgufVocabulary(metadata, is_sentencepiece=kind is sentencepiece_bpe)
    tokenizer = kind.describe(metadata, vocabulary)
    tokenizer["added_tokens"] = _describe_added_tokens(vocabulary)
    adds_bos = kind.adds_bos_by_default(metadata, vocabulary)
    tokenizer["post_processor"] = _describe_post_processor(metadata, vocabulary, adds_bos)
    named_ids = vocabulary.named_ids
    return TextAssets(
        tokenizer_json=json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")),
        special_tokens={name: vocabulary.tokens[named_ids[name]] for name in named_ids},
        chat_templates=_read_chat_templates(metadata),
        vocab_size=vocab_size,
        eos_token_ids=vocabulary.stop_ids,
        generation_config_json=json.dumps(_read_generation_config(metadata), sort_keys=True),
    )


def add_generation_settings(assets: TextAssets, metadata: Metadata, vocab_size: int) -> None:
    """Completes the assets of another tokenizer with the file's stop ids and sampling defaults.

    Of the file's own tokenizer this reads only the tokens, so it may be of an unsupported kind.
    """
    assets.vocab_size = vocab_size
    assets.generation_config_json = json.dumps(_read_generation_config(metadata), sort_keys=True)
    if "tokenizer.ggml.tokens" in metadata:
        is_sentencepiece = metadata.get("tokenizer.ggml.model") == "llama"
        assets.eos_token_ids.extend(GgufVocabulary(metadata, is_sentencepiece).stop_ids)


def text_digests(metadata: Metadata) -> dict[str, str]:
    parts = {
        "tokenizer": {key: metadata[key] for key in metadata if key.startswith("tokenizer.ggml.")},
        "chat template": _read_chat_templates(metadata),
        "generation config": _read_generation_config(metadata),
    }
    return {name: digest(part) for name, part in parts.items()}


def _describe_added_tokens(vocabulary: GgufVocabulary) -> list[dict[str, Any]]:
    tokens = vocabulary.ids.keys()
    strips_both_sides = tokens >= _PHI4_MARKS
    strips_right = tokens >= _PHI3_MARKS or tokens >= _PHI4_MINI_MARKS
    added_tokens = []
    for token_id in sorted(vocabulary.control_ids | vocabulary.user_defined_ids):
        token = vocabulary.tokens[token_id]
        added_tokens.append(
            {
                "id": token_id,
                "content": token,
                "special": token_id in vocabulary.control_ids,
                "lstrip": strips_both_sides,
                "rstrip": strips_both_sides or (strips_right and token not in _PHI_PLAIN_TOKENS),
                "normalized": False,
                "single_word": False,
            }
        )
    return added_tokens


def _describe_post_processor(
    metadata: Metadata, vocabulary: GgufVocabulary, adds_bos_by_default: bool
) -> dict[str, Any]:
    """It puts BOS and EOS around a plain prompt. A chat's template writes its own."""
    special_tokens = {}

    def pieces_for(role: str, default: bool) -> list[dict[str, Any]]:
        key = f"tokenizer.ggml.add_{role}_token"
        if not read(metadata, key, bool, default):
            return []
        token_id = vocabulary.named_ids.get(f"{role}_token")
        if token_id is None:
            refuse_damaged(f"it adds {role.upper()}, but lacks tokenizer.ggml.{role}_token_id")
        special_tokens[role] = {
            "id": role,
            "ids": [token_id],
            "tokens": [vocabulary.tokens[token_id]],
        }
        return [{"SpecialToken": {"id": role, "type_id": 0}}]

    text = {"Sequence": {"id": "A", "type_id": 0}}
    pieces = [*pieces_for("bos", adds_bos_by_default), text, *pieces_for("eos", False)]
    return {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 1}}],  # required, but never used
        "special_tokens": special_tokens,
    }


def _read_chat_templates(metadata: Metadata) -> dict[str, str]:
    templates = {}
    for key, source in metadata.items():
        if key != _TEMPLATE_KEY and not key.startswith(f"{_TEMPLATE_KEY}."):
            continue
        if not isinstance(source, str) or not is_utf8(key + source):
            refuse_damaged(f"{quote(key)} is not UTF-8 text")
        if source:
            templates[key[len(_TEMPLATE_KEY) + 1 :] or "default"] = source
    return templates


def _read_generation_config(metadata: Metadata) -> dict[str, Any]:
    """Routers check the values."""
    config = {name: metadata[key] for name, key in _GENERATION_KEYS.items() if key in metadata}
    # The file has float32, in which 0.6 became 0.60000002.
    return {
        name: float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in config.items()
    }
