"""Has transformers interpret config and tokenizer files, so that they mean what they mean there.

Only transformers' own classes run, and never code from a checkpoint. The library is imported on
first use, because it brings in torch.
"""

import copy
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.model_files import ModelFiles

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def build_config(class_name: str, values: Mapping[str, Any]) -> Any:
    """An instance of one of transformers' config classes.

    The class fills in the family's defaults, and translates the keys of older versions.
    """
    with _transformers() as transformers:
        try:
            # Config classes edit nested values in place.
            return getattr(transformers, class_name)(**copy.deepcopy(values))
        except Exception as error:  # they raise whatever a bad value happens to cause
            message = f"transformers' {class_name} refuses it: {_cause(error)}"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message) from error


def load_tokenizer(files: ModelFiles) -> TextAssets:
    """Fills in the tokenizer, its special tokens, its EOS id and the chat templates."""
    files.require("tokenizer.json")
    with _transformers() as transformers, tempfile.TemporaryDirectory() as folder:
        # transformers reads only plain UTF-8, so it gets copies of the text that we decoded.
        for filename in TOKENIZER_FILES:
            text = files.read_text(filename)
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
    return TextAssets(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        special_tokens=tokenizer.special_tokens_map,
        chat_templates={name: text for name, text in templates.items() if isinstance(text, str)},
        eos_token_ids=[] if tokenizer.eos_token is None else [tokenizer.eos_token_id],
    )


@contextmanager
def _transformers() -> Iterator[Any]:
    """Gives the library with its warnings off. They are advice for people who train the model."""
    import transformers

    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield transformers
    finally:
        logger.setLevel(level)


def _cause(error: Exception) -> str:
    """A config's validation error has a heading of its own, and the reason as its cause."""
    return first_line(error.__cause__ or error)
