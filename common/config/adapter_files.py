"""Reads the folder of LoRA adapters, which has a subfolder for each in PEFT's layout."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from nanoserve.common.config.files import FileState, file_state, find_folder
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


class AdapterContent(NamedTuple):
    """The bytes of an adapter's two files, and the digest that identifies them."""

    config: bytes
    weights: bytes
    digest: str


class AdapterFiles:
    """The adapters in `lora_dir`. Routers look up their digests, and workers read their files."""

    def __init__(self, folder: str) -> None:
        path = find_folder(folder)
        if path is None:
            message = f"lora_dir {quote(folder)} is not a folder"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        self._folder = path
        # By adapter name: the state of its files when they were last read, and their digest.
        self._digests: dict[str, tuple[list[FileState], str]] = {}

    def names(self) -> list[str]:
        """Skips hidden subfolders, so that an adapter can be written to one and then renamed."""
        try:
            with os.scandir(self._folder) as entries:
                found = [entry.name for entry in entries if entry.is_dir()]
        except OSError:
            return []
        return sorted(name for name in found if name.isprintable() and not name.startswith("."))

    def digest(self, name: str) -> str:
        """The digest of an adapter's content. Its files are read again only if they changed."""
        try:
            states = [file_state(self._folder / name / filename) for filename in (CONFIG, WEIGHTS)]
        except OSError as error:
            raise _read_error(name, error) from error
        known_states, digest = self._digests.get(name, (None, ""))
        if states != known_states:
            digest = self.read(name).digest
            self._digests[name] = states, digest
        return digest

    def read(self, name: str) -> AdapterContent:
        # This check also keeps a name such as "../x" from leading out of the folder.
        if name not in self.names():
            raise adapter_fault(name, "it is not in lora_dir")
        try:
            config = (self._folder / name / CONFIG).read_bytes()
            weights = (self._folder / name / WEIGHTS).read_bytes()
        except OSError as error:
            raise _read_error(name, error) from error
        file_digests = hashlib.sha256(config).digest() + hashlib.sha256(weights).digest()
        return AdapterContent(config, weights, hashlib.sha256(file_digests).hexdigest())


def adapter_fault(name: str, problem: str) -> NanoserveError:
    return NanoserveError(Reason.BAD_ADAPTER, f"adapter {quote(name)}: {problem}")


def _read_error(name: str, error: OSError) -> NanoserveError:
    # Clients see this message, so it names the file without the server's path.
    filename = Path(error.filename or "").name
    cause = error.strerror or first_line(error)
    return adapter_fault(name, f"cannot read {filename}: {cause}")
