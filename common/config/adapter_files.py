"""Reads LoRA adapters, each of which is a folder in PEFT's layout."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nanoserve.common.config.files import (
    FileState,
    file_state,
    find_folder,
    find_path,
    is_lfs_pointer,
)
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_READ_ATTEMPTS = 3


class AdapterContent(NamedTuple):
    """The bytes of an adapter's two files, and the digest that identifies them."""

    config: bytes
    weights: bytes
    digest: str

    @classmethod
    def of(cls, config: bytes, weights: bytes) -> "AdapterContent":
        file_digests = hashlib.sha256(config).digest() + hashlib.sha256(weights).digest()
        return cls(config, weights, hashlib.sha256(file_digests).hexdigest())


class AdapterFiles:
    """The adapters of one model. Routers look up their digests, and workers read their files."""

    def __init__(self, folder: str | None, modules: Mapping[str, str] | None = None) -> None:
        """`folder` has a subfolder for each adapter, and `modules` has more folders by name."""
        self._folder = _require_folder("lora_dir", folder) if folder else None
        self._modules = {name: _require_adapter(path) for name, path in (modules or {}).items()}
        # By adapter name: the state of its files when they were last read, and their digest.
        self._digests: dict[str, tuple[list[FileState], str]] = {}

    @classmethod
    def of(cls, settings: Settings) -> "AdapterFiles":
        for name in settings.adapter_paths.keys() & settings.model_names:
            message = f"lora_modules has an adapter named {quote(name)}, which is the model's name"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        return cls(settings.lora_dir, settings.adapter_paths)

    def names(self) -> list[str]:
        return sorted({*self._modules, *self._subfolder_names()})

    def states(self, name: str) -> list[FileState]:
        """What changes whenever one of an adapter's files does."""
        try:
            return [file_state(self._path(name) / filename) for filename in (CONFIG, WEIGHTS)]
        except OSError as error:
            raise _read_error(name, error) from error

    def digest(self, name: str) -> str:
        """The digest of an adapter's content. Its files are read again only if they changed."""
        states = self.states(name)
        known_states, digest = self._digests.get(name, (None, ""))
        if states != known_states:
            digest = self.read(name).digest
            self._digests[name] = states, digest
        return digest

    def read(self, name: str) -> AdapterContent:
        # This check also keeps a name such as "../x" from leading out of the folder.
        if name not in self.names():
            raise adapter_fault(name, "it is not in lora_dir or lora_modules")
        if is_lfs_pointer(self._path(name) / WEIGHTS):
            problem = f"{WEIGHTS} is only a git-lfs pointer to the file"
            raise adapter_fault(name, f"{problem}; run `git lfs pull` in its folder")
        # A replacement between the reads would pair one version's config with another's weights.
        for _ in range(_READ_ATTEMPTS):
            states = self.states(name)
            try:
                config = (self._path(name) / CONFIG).read_bytes()
                weights = (self._path(name) / WEIGHTS).read_bytes()
            except OSError as error:
                raise _read_error(name, error) from error
            if self.states(name) == states:
                return AdapterContent.of(config, weights)
        raise adapter_fault(name, "its files are being written; try again when they are complete")

    def _path(self, name: str) -> Path:
        if self._folder is None or name in self._modules:
            return self._modules[name]
        return self._folder / name

    def _subfolder_names(self) -> list[str]:
        """Skips hidden subfolders, so that an adapter can be written to one and then renamed."""
        if self._folder is None:
            return []
        try:
            with os.scandir(self._folder) as entries:
                found = [entry.name for entry in entries if entry.is_dir()]
        except OSError:
            return []
        return [name for name in found if name.isprintable() and not name.startswith(".")]


def adapter_fault(name: str, problem: str) -> NanoserveError:
    return NanoserveError(Reason.BAD_ADAPTER, f"adapter {quote(name)}: {problem}")


def _require_folder(setting: str, name: str) -> Path:
    path = find_folder(name)
    if path is None:
        raise NanoserveError(Reason.INVALID_SETTING, f"{setting} {quote(name)} is not a folder")
    return path


def _require_adapter(name: str) -> Path:
    folder = _require_folder("in lora_modules,", name)
    for filename in CONFIG, WEIGHTS:
        if not find_path(str(folder / filename)):
            message = f"in lora_modules, {quote(name)} has no {filename}"
            raise NanoserveError(Reason.INVALID_SETTING, message)
    return folder


def _read_error(name: str, error: OSError) -> NanoserveError:
    # Clients see this message, so it names the file without the server's path.
    filename = Path(error.filename or "").name
    cause = error.strerror or first_line(error)
    return adapter_fault(name, f"cannot read {filename}: {cause}")
