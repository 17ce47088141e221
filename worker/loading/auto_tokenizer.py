"""Runs transformers' AutoTokenizer on copies of a model's files.

It builds a tokenizer from a class, the options in tokenizer_config.json, and a vocabulary in any of
the older formats.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from nanoserve.common.errors import Reason, first_line, quote
from nanoserve.worker.loading.config_fields import RawConfig
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.transformers_files import quiet_transformers, temporary_copies

# Any other key would be an argument too, and some arguments make transformers read another path.
_PASSED_KEYS = (
    r"\w+_token|(additional|extra)_special_tokens|added_tokens_decoder|legacy"
    r"|tokenizer_class|model_input_names|do_lower_case|strip_accents|tokenize_chinese_chars"
    r"|add_prefix_space"
)
_CLASS_NAME = r"\w+Tokenizer(Fast)?|TokenizersBackend"
_NOT_VOCABULARIES = "added_tokens.json", "special_tokens_map.json"


def load_auto_tokenizer(
    files: ModelFiles,
    config: RawConfig,
    options: RawConfig,
    contents: Mapping[str, str | bytes | None],
) -> Any:
    """`config` and `options` stand for config.json and tokenizer_config.json.

    `contents` has the other files by name.
    """
    class_name = options.get("tokenizer_class") or config.get("tokenizer_class")
    unsupported_class = f"tokenizer_class {quote(class_name)} is not supported"
    if class_name and not re.fullmatch(_CLASS_NAME, str(class_name)):
        raise files.fault(unsupported_class, Reason.UNSUPPORTED_MODEL)

    vocabulary = " and ".join(name for name in contents if name not in _NOT_VOCABULARIES)
    unreadable = f"cannot read {vocabulary} with the tokenizer_class {quote(class_name)}"
    with quiet_transformers() as transformers:
        try:
            tokenizer = _build(config, {**options, "tokenizer_class": class_name}, contents)
        except Exception as error:  # the libraries raise nothing narrower
            raise files.fault(f"{unreadable}: {first_line(error)}") from error
        # Routers cannot run a tokenizer that is written in Python.
        if not isinstance(tokenizer, transformers.TokenizersBackend):
            raise files.fault(unsupported_class, Reason.UNSUPPORTED_MODEL)
    # A class that finds no vocabulary in its format makes up one of special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise files.fault(f"{unreadable}: it has no tokens")
    return tokenizer


def default_named_tokens(config: RawConfig, options: RawConfig) -> dict[str, str]:
    """The tokens that the tokenizer's class names itself, such as GPT-2's `eos_token`."""
    class_name = options.get("tokenizer_class") or config.get("tokenizer_class")
    if class_name and not re.fullmatch(_CLASS_NAME, str(class_name)):
        return {}
    with quiet_transformers():
        try:
            return dict(_build(config, {"tokenizer_class": class_name}, {}).special_tokens_map)
        except Exception:  # A class without defaults cannot be built without a vocabulary.
            return {}


def passed_on(options: RawConfig) -> str:
    """The JSON of those options that transformers may see."""
    return json.dumps({key: options[key] for key in options if re.fullmatch(_PASSED_KEYS, key)})


def _build(
    config: RawConfig, options: RawConfig, contents: Mapping[str, str | bytes | None]
) -> Any:
    from transformers import AutoTokenizer

    settings = {
        "config.json": json.dumps({"model_type": config.get("model_type")}),
        "tokenizer_config.json": passed_on(options),
    }
    with temporary_copies({**contents, **settings}) as folder:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
