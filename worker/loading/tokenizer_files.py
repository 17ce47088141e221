"""Builds a checkpoint's tokenizer, with the tokens that files beside tokenizer.json add."""

from typing import Any

import tokenizers
from tokenizers import AddedToken

from nanoserve.common.errors import first_line
from nanoserve.worker.loading.model_files import Checkpoint

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_tokenizer(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    checkpoint.require("tokenizer.json")
    definition = checkpoint.read_text("tokenizer.json") or ""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise checkpoint.fault(f"cannot read tokenizer.json: {first_line(error)}") from error
    # As in transformers, a token that is new gets the next free id, in this order.
    named = list(named_tokens(checkpoint).values())
    try:
        special = named + _extra_special_tokens(checkpoint)
        tokenizer.add_tokens(_listed_tokens(checkpoint, named))
        old_style = _old_style_tokens(checkpoint, special)
        for tokens in old_style, [AddedToken(token, special=True) for token in special]:
            added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
            tokenizer.add_tokens([token for token in tokens if token.content not in added])
    except (LookupError, TypeError, ValueError) as error:
        problem = "tokenizer_config.json or a file beside it lists a token that cannot be read"
        raise checkpoint.fault(f"{problem}: {first_line(error)}") from error
    return tokenizer


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Such as "bos_token"; chat templates refer to these."""
    found = {}
    for filename in "special_tokens_map.json", "tokenizer_config.json":
        for name, token in checkpoint.read_json(filename).items():
            content = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(content, str):
                found[name] = content
    return found


def _listed_tokens(checkpoint: Checkpoint, named: list[str]) -> list[AddedToken]:
    """Those of `added_tokens_decoder`, in the order of their ids."""
    listed: Any = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    tokens = []
    for token_id in sorted(listed, key=int):
        entry = listed[token_id]
        flags = {name: entry[name] for name in _FLAGS if name in entry}
        if entry["content"] in named:
            flags["special"] = True
        tokens.append(AddedToken(entry["content"], **flags))
    return tokens


def _old_style_tokens(checkpoint: Checkpoint, special: list[str]) -> list[AddedToken]:
    """Those of added_tokens.json, which `added_tokens_decoder` has replaced."""
    if "added_tokens_decoder" in checkpoint.read_json("tokenizer_config.json"):
        return []
    ids = checkpoint.read_json("added_tokens.json")
    return [AddedToken(text, special=text in special) for text in sorted(ids, key=ids.__getitem__)]


def _extra_special_tokens(checkpoint: Checkpoint) -> list[str]:
    tokens = []
    for filename in "tokenizer_config.json", "special_tokens_map.json":
        for key in "additional_special_tokens", "extra_special_tokens":
            listed = checkpoint.read_json(filename).get(key) or []
            for token in listed.values() if isinstance(listed, dict) else listed:
                tokens.append(token["content"] if isinstance(token, dict) else token)
    return tokens
