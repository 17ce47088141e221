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
from nanoserve.common.telemetry.logs import log_level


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


@contextmanager
def temporary_copies(contents: Mapping[str, str | bytes | None]) -> Iterator[str]:
    """Gives a folder with these files, so that transformers sees no others. None is no file."""
    with tempfile.TemporaryDirectory() as folder:
        for filename, content in contents.items():
            if content:
                data = content.encode() if isinstance(content, str) else content
                Path(folder, filename).write_bytes(data)
        yield folder


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Gives the library with its warnings off. They are advice for people who train the model."""
    import transformers

    with log_level("transformers", logging.CRITICAL):
        yield transformers


def _cause(error: Exception) -> str:
    """A config's validation error has a heading of its own, and the reason as its cause."""
    return first_line(error.__cause__ or error)
