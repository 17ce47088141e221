"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanoserve.common.config.files import find_folder, find_path, is_lfs_pointer, read_text_file
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.protos.worker_pb2 import ModelSource
from nanoserve.worker.loading.advice import explain_name

_MAX_NAME_BYTES = 255  # the limit of most file systems


class ModelFiles:
    """Finds files by name, and downloads each from the hub when it is first needed.

    A text file is read only once, so that all its readers see the same content.
    """

    def __init__(self, model: str, revision: str | None = None, setting: str = "model") -> None:
        """`setting` is what errors call these files: "model" or "tokenizer"."""
        self.name = model
        self._setting = setting
        self.filename: str | None = None  # set if `model` is the path of a file
        self.tag = ""  # the end of OWNER/REPO:TAG or of FOLDER:TAG
        self.folder: Path | None = None  # None for a model on the hub
        self._snapshot = None
        self._texts: dict[str, str | None] = {}
        location = model
        if not find_path(model):
            location, _, self.tag = model.partition(":")
        path = find_folder(location) if self.tag else find_path(location)
        if path is None:
            if problem := explain_name(model):
                raise NanoserveError(Reason.UNKNOWN_MODEL, f"{setting} {quote(model)} {problem}")
            from nanoserve.worker.loading.hub import HubSnapshot  # slow to import

            self._snapshot = HubSnapshot(location, revision, setting)
            commit = self._snapshot.commit
            self.source = ModelSource(name=model, revision=revision or "", commit=commit)
        elif revision is None:
            self.folder = path
            if path.is_file():
                self.folder = path.parent
                self.filename = path.name
            self.source = ModelSource(name=model if self.tag else str(path.resolve()))
        else:
            kind = "file" if path.is_file() else "folder"
            name = "revision" if setting == "model" else f"{setting}_revision"
            message = f"{name} applies to hub models, and {quote(model)} is a {kind}"
            raise NanoserveError(Reason.INVALID_SETTING, message)

    @property
    def is_on_hub(self) -> bool:
        return self._snapshot is not None

    def has_local_weights(self) -> bool:
        """False for a model on the hub of which the cache has no file of weights."""
        patterns = "*.safetensors", "**/*.gguf"
        return self._snapshot is None or any(map(self._snapshot.has_cached, patterns))

    def find(self, filename: str) -> Path | None:
        # Some names come from the model's own files, such as the index of its shards.
        if not filename.isprintable() or len(filename.encode()) > _MAX_NAME_BYTES:
            raise self.fault(f"it refers to {quote(filename)}, which cannot be a file's name")
        if self._snapshot:
            return self._snapshot.find(filename)
        assert self.folder is not None
        path = self.folder / filename
        # This happens when a hub snapshot is copied without its blobs.
        if path.is_symlink() and not path.exists():
            raise self.fault(f"{quote(filename)} is a link to a file that is missing")
        if not path.is_file():
            return None
        if is_lfs_pointer(path):
            advice = f"run `git lfs pull` in {quote(str(self.folder), 400)}, or use `hf download`"
            raise self.fault(f"{quote(filename)} is only a git-lfs pointer to the file; {advice}")
        return path

    def may_have_any(self, filenames: Sequence[str]) -> bool:
        """False only if all these files are known to be missing. It downloads none of them."""
        if self._snapshot:
            return self._snapshot.may_have_any(filenames)
        assert self.folder is not None
        return any(os.path.lexists(self.folder / filename) for filename in filenames)

    def list_files(self) -> list[str]:
        """The paths of the files in a repository, or in a folder and its direct subfolders."""
        if self._snapshot:
            return self._snapshot.list_files()
        assert self.folder is not None
        try:
            # A repository keeps the parts of a large model in a subfolder, and so does its copy.
            paths = [*self.folder.iterdir(), *self.folder.glob("[!.]*/*")]
            files = (path.relative_to(self.folder) for path in paths if not path.is_dir())
            return sorted(path.as_posix() for path in files)
        except OSError as error:
            raise self.fault(f"cannot list its files: {first_line(error)}") from error

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.fault(f"{filename} is missing")
        return path

    def read_text(self, filename: str) -> str | None:
        """Returns None if there is no such file."""
        if filename not in self._texts:
            path = self.find(filename)
            try:
                self._texts[filename] = read_text_file(path) if path else None
            except (OSError, UnicodeError) as error:
                raise self.fault(f"cannot read {filename}: {first_line(error)}") from error
        return self._texts[filename]

    def read_bytes(self, filename: str) -> bytes:
        try:
            return self.require(filename).read_bytes()
        except OSError as error:
            raise self.fault(f"cannot read {filename}: {first_line(error)}") from error

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns an empty object if there is no such file."""
        content = self.parse_json(filename)
        if not isinstance(content, dict):
            raise self.fault(f"{filename} must hold a JSON object")
        return content

    def parse_json(self, filename: str) -> Any:
        """Like `read_json`, for a file that may hold any value."""
        text = self.read_text(filename)
        try:
            return {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.fault(f"{filename} is not valid JSON: {first_line(error)}") from error

    def fault(self, problem: str, reason: Reason = Reason.BAD_CHECKPOINT) -> NanoserveError:
        """An error that names this model."""
        return NanoserveError(reason, f"{self._setting} {quote(self.name)}: {problem}")
