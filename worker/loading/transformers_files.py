"""Has transformers interpret config and tokenizer files, so that they mean what they mean there.

Only transformers' own classes run, and never code from a checkpoint. The library is imported on
first use, because it brings in torch.
"""

import copy
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.telemetry.logs import log_level
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.stop_tokens import STOP_TOKENS

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_PASSED_KEYS = "added_tokens_decoder", "chat_template"


def build_config(class_name: str, values: Mapping[str, Any]) -> Any:
    """An instance of one of transformers' config classes.

    The class fills in the family's defaults, and translates the keys of older versions.
    """
    with quiet_transformers() as transformers:
        try:
            # Config classes edit nested values in place.
            return getattr(transformers, class_name)(**copy.deepcopy(values))
        except Exception as error:  # they raise whatever a bad value happens to cause
            message = f"transformers' {class_name} refuses it: {_cause(error)}"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message) from error


def load_tokenizer(files: ModelFiles) -> TextAssets:
    """Fills in the tokenizer, its special tokens, its stop ids and the chat templates."""
    files.require("tokenizer.json")
    with quiet_transformers() as transformers, tempfile.TemporaryDirectory() as folder:
        # transformers reads only plain UTF-8, so it gets copies of the text that we decoded.
        texts = {
            "tokenizer.json": files.read_text("tokenizer.json"),
            "added_tokens.json": files.read_text("added_tokens.json"),
            "chat_template.jinja": files.read_text("chat_template.jinja"),
            "tokenizer_config.json": json.dumps(_token_settings(files)),
        }
        for filename, text in texts.items():
            if text:
                Path(folder, filename).write_text(text, encoding="utf-8")
        try:
            # AutoTokenizer would rebuild some tokenizers from their class. This keeps the file's.
            tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
        except Exception as error:  # the libraries raise nothing narrower
            problem = "cannot read tokenizer.json, or a token that a file beside it adds"
            raise files.fault(f"{problem}: {_cause(error)}") from error
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates}
    stop_ids = [] if tokenizer.eos_token is None else [tokenizer.eos_token_id]
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special and token.content in STOP_TOKENS:
            stop_ids.append(token_id)
    return TextAssets(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        special_tokens=tokenizer.special_tokens_map,
        chat_templates={name: text for name, text in templates.items() if isinstance(text, str)},
        eos_token_ids=stop_ids,
    )


def _token_settings(files: ModelFiles) -> dict[str, Any]:
    """The tokens and templates of tokenizer_config.json and special_tokens_map.json, together.

    transformers would take any other key in those files as an argument, and some arguments make it
    read a tokenizer from another path or from the hub.
    """
    config = files.read_json("tokenizer_config.json")
    settings = {key: config[key] for key in _PASSED_KEYS if config.get(key) is not None}
    extra_tokens: list[Any] = []
    # Where both files name a token, the config's wins.
    for source in config, files.read_json("special_tokens_map.json"):
        named_tokens = dict(source)
        for key in "additional_special_tokens", "extra_special_tokens":
            listed = source.get(key)
            if isinstance(listed, dict):
                named_tokens |= listed
                extra_tokens += listed.values()
            elif isinstance(listed, list):
                extra_tokens += listed
        for name, token in named_tokens.items():
            if name.endswith("_token") and isinstance(_token_text(token), str):
                settings.setdefault(name, _token_text(token))
    settings["extra_special_tokens"] = list(map(_token_text, extra_tokens))
    return settings


def _token_text(token: Any) -> Any:
    """A token is saved as its text, or as an object that has the text as `content`."""
    return token.get("content") if isinstance(token, dict) else token


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Gives the library with its warnings off. They are advice for people who train the model."""
    import transformers

    with log_level("transformers", logging.CRITICAL):
        yield transformers


def _cause(error: Exception) -> str:
    """A config's validation error has a heading of its own, and the reason as its cause."""
    return first_line(error.__cause__ or error)
