"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_ADAPTER_CONFIG = "adapter_config.json"
_TEXT_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
# Before generation_config.json existed, these were in config.json.
_OLD_GENERATION_KEYS = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("no_repeat_ngram_size", "min_length"),
)


class FileState(NamedTuple):
    """Tells whether a file has changed. No program can set its ctime back after a write."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def file_state(path: Path) -> FileState:
    stat = path.stat()
    return FileState(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def read_as_saved(path: Path) -> str:
    """Windows editors add a byte order mark, or save as UTF-16."""
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")


class Checkpoint:
    """Fetches each file when it is first needed, so that a router downloads no weights.

    A text file is read once, so all its readers see the same content.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self._folder = Path(os.path.expanduser(model))  # noqa: PTH111  (Path's own raises on a typo)
        self._snapshot = None
        self._texts: dict[str, str | None] = {}
        if not os.path.isdir(self._folder):  # noqa: PTH112
            from nanoserve.worker.loading.hub import HubSnapshot  # slow to import

            self._snapshot = HubSnapshot(model, revision)
        elif revision is not None:
            message = f"revision applies to hub models, and {quote(model)} is a folder"
            raise NanoserveError(Reason.INVALID_SETTING, message)

    @property
    def commit(self) -> str | None:
        """The revision that gives these very files again; None for a folder."""
        return self._snapshot.commit if self._snapshot else None

    @property
    def source(self) -> str:
        """The hub name and commit, or the folder's absolute path."""
        return f"{self.name}@{self.commit}" if self._snapshot else str(self._folder.resolve())

    def find(self, filename: str) -> Path | None:
        if self._snapshot:
            return self._snapshot.find(filename)
        path = self._folder / filename
        if path.is_symlink() and not path.exists():  # as in a snapshot copied without its blobs
            raise self.fault(f"{filename} is a link to a file that is missing")
        return path if path.is_file() else None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise self.fault(f"{filename} is missing")
        return path

    def read_text(self, filename: str) -> str | None:
        if filename not in self._texts:
            path = self.find(filename)
            try:
                self._texts[filename] = read_as_saved(path) if path else None
            except (OSError, UnicodeError) as error:
                raise self.fault(f"cannot read {filename}: {first_line(error)}") from error
        return self._texts[filename]

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        text = self.read_text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.fault(f"{filename} is not valid JSON: {first_line(error)}") from error
        if not isinstance(content, dict):
            raise self.fault(f"{filename} must hold a JSON object")
        return content

    def generation_settings(self) -> dict[str, Any]:
        if self.read_text("generation_config.json") is not None:
            return self.read_json("generation_config.json")
        config = self.read_json("config.json")
        return {key: config[key] for key in _OLD_GENERATION_KEYS if config.get(key)}

    def text_file_states(self) -> dict[Path, FileState]:
        """Fetches every file but the weights. The result changes when one of them does."""
        paths = filter(None, map(self.find, _TEXT_FILES))
        try:
            return {path: file_state(path) for path in paths}
        except OSError as error:
            raise self.fault(f"cannot read its files: {first_line(error)}") from error

    def weight_files(self) -> list[Path]:
        if self.find(_ADAPTER_CONFIG):  # transformers would apply that adapter
            advice = "merge it into the weights, or move it to a subfolder of lora_dir"
            raise self.fault(f"{_ADAPTER_CONFIG} shows an adapter beside the weights; {advice}")
        if single := self.find(_WEIGHTS):
            return [single]
        if not (index := self.read_json(_WEIGHT_INDEX)):
            raise self.fault(f"{_WEIGHTS} is missing; only safetensors weights can be loaded")
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise self.fault(f"{_WEIGHT_INDEX} has no weight_map from tensors to files")
        return [self.require(filename) for filename in sorted(set(files.values()))]

    def fault(self, problem: str, reason: Reason = Reason.BAD_CHECKPOINT) -> NanoserveError:
        return NanoserveError(reason, f"model {quote(self.name)}: {problem}")
