"""The folder of LoRA adapters: a subfolder each, as PEFT saves them."""

import hashlib
import os
from pathlib import Path

from nanoserve.common.config.files import file_state
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class AdapterFiles:
    def __init__(self, folder: str) -> None:
        self._folder = Path(os.path.expanduser(folder))  # noqa: PTH111
        if not os.path.isdir(self._folder):  # noqa: PTH112  (Path's own raises on a long name)
            raise NanoserveError(
                Reason.INVALID_SETTING, f"lora_dir {quote(folder)} is not a folder"
            )
        self._digests: dict[str, tuple[object, str]] = {}  # by name, with the files' state

    def names(self) -> list[str]:
        """A hidden subfolder is none, so an adapter can be written there and then renamed."""
        try:
            with os.scandir(self._folder) as entries:
                found = [each.name for each in entries if each.is_dir()]
        except OSError:
            return []
        return sorted(name for name in found if name.isprintable() and not name.startswith("."))

    def digest(self, name: str) -> str:
        """Of the content. The files are read again only when they have changed."""
        try:
            state = [file_state(self._folder / name / each) for each in (CONFIG, WEIGHTS)]
        except OSError as error:
            raise _unreadable(name, error) from error
        if self._digests.get(name, (None, ""))[0] != state:
            self._digests[name] = state, self.read(name)[2]
        return self._digests[name][1]

    def read(self, name: str) -> tuple[bytes, bytes, str]:
        """The config, the weights, and their digest."""
        if name not in self.names():  # so no name leads out of the folder
            raise adapter_fault(name, "it is not in lora_dir")
        try:
            config, weights = (
                (self._folder / name / each).read_bytes() for each in (CONFIG, WEIGHTS)
            )
        except OSError as error:
            raise _unreadable(name, error) from error
        both = hashlib.sha256(config).digest() + hashlib.sha256(weights).digest()
        return config, weights, hashlib.sha256(both).hexdigest()


def adapter_fault(name: str, problem: str) -> NanoserveError:
    return NanoserveError(Reason.BAD_ADAPTER, f"adapter {quote(name)}: {problem}")


def _unreadable(name: str, error: OSError) -> NanoserveError:
    # Callers see this, so it gives no path.
    cause = error.strerror or first_line(error)
    return adapter_fault(name, f"cannot read {Path(error.filename or '').name}: {cause}")
