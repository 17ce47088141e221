"""vLLM's LoRARequest, which gives an adapter's folder with each call, where we give a name."""

import os
import re
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nanoserve.common.api import checks
from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.config.files import find_folder
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import quote


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its content here, so with a path, the name and the id are labels."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""


class AdapterLinks:
    """Finds the name under which the engine knows an adapter's folder.

    With `enable_lora` and no `lora_dir`, the engine gets a temporary `lora_dir`, and each new
    folder is linked into it.
    """

    def __init__(self, settings: Settings, enable_lora: bool, cleanup: ExitStack) -> None:
        self._makes_links = enable_lora and not settings.lora_dir
        if self._makes_links:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nanoserve-lora-"))
            settings = replace(settings, lora_dir=folder)
        self.settings = settings  # for the engine to start with

    def name_of(self, request: object) -> str:
        if not isinstance(request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", request)
        if not request.lora_path:
            return request.lora_name
        path = os.fspath(request.lora_path)
        folder = find_folder(path)
        if folder is None:
            advice = "fetch an adapter from the hub with huggingface_hub.snapshot_download"
            raise checks.invalid("lora_path", f"lora_path {quote(path)} is not a folder; {advice}")
        for name, known in self.settings.adapter_paths.items():
            if Path(known).expanduser().resolve() == folder.resolve():
                return name
        return self._name_in_lora_dir(folder)

    def _name_in_lora_dir(self, folder: Path) -> str:
        lora_dir = find_folder(self.settings.lora_dir) if self.settings.lora_dir else None
        target = folder.resolve()
        if lora_dir and self._makes_links:
            # Errors show this name, so it starts with the folder's own.
            readable = re.sub(r"\W", "-", target.name)[:64]
            link = lora_dir / f"{readable}-{digest(str(target))[:12]}"
            with suppress(FileExistsError):
                link.symlink_to(target)
            return link.name
        if lora_dir and (lora_dir / folder.name).resolve() == target:
            return folder.name
        advice = "create the LLM with enable_lora=True and no lora_dir, or put it in lora_dir"
        message = f"the adapter {quote(str(folder))} cannot be used; {advice}"
        raise checks.invalid("lora_path", message)
