"""Explains why a model's name or path cannot be loaded, and what to do next."""

import difflib
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nanoserve.common.errors import quote

_HUB_NAME = re.compile(r"(\w([\w.-]*\w)?/)?\w([\w.-]*\w)?", re.ASCII)
_HUB_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+).*")
_FILE_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.ASCII)
# It keeps every tensor's name and bits, and also converts sentence-transformers' subfolders. With
# `weights_only`, torch runs no code from the files.
_CONVERSION = (
    "import pathlib, sys, torch, safetensors.torch as st; "
    "bins = list(pathlib.Path(sys.argv[1]).rglob('pytorch_model*.bin')); "
    "[st.save_file({k: v.contiguous().clone() for f in bins if f.parent == d "
    "for k, v in torch.load(f, 'cpu', weights_only=True).items()}, "
    "d / 'model.safetensors', {'format': 'pt'}) "
    "for d in {f.parent for f in bins} if not any(d.glob('model*.safetensors'))]"
)


def explain_name(name: str) -> str | None:
    """For a name that is not on this disk. Returns None if the hub may have it."""
    location, _, tag = name.partition(":")
    if address := _HUB_ADDRESS.fullmatch(name):
        return f"is a web address; give the name on the hub alone, as {quote(address[1])}"
    if not _HUB_NAME.fullmatch(location) or ".." in location or "\\" in tag:
        return _explain_path(name)
    if "/" not in location and tag:
        problem = "is not a folder, and looks like a name in Ollama's library, which is not used"
        return f"{problem}; {_instead_of_ollama(name)}"
    if "/" not in location and location.lower().endswith(".gguf"):
        return _explain_path(name)
    return None


def advice_after_the_hub(name: str) -> str:
    """For a name that could be the hub's, when the hub does not give it."""
    if similar := _similar_path(name):
        return f"; did you mean {quote(similar)}?"
    if "/" not in name:
        return f"; if the name is Ollama's, {_instead_of_ollama(name)}"
    return ""


def explain_adapter(adapter_config: Mapping[str, Any], folder: Path | None, name: str) -> str:
    """`folder` is None for an adapter on the hub."""
    base = adapter_config.get("base_model_name_or_path")
    steps = [f"give its base model {quote(base)} as the model" if base else "give its base model"]
    short_name = (folder.resolve().name if folder else name.rpartition("/")[2]).replace("=", "-")
    path = short_name if folder is None else str(folder)
    if folder is None:
        steps.append(f"run `{_download_command(name, path)}`")
    steps.append(f"set lora_modules to {quote(shlex.quote(f'{short_name}={path}'), 400)}")
    steps.append(f"and ask for the model {quote(short_name)} in requests")
    return f"it is a LoRA adapter; {', '.join(steps)}"


def explain_pickle(folder: Path | None, name: str) -> str:
    """`folder` is None for a model on the hub. The command comes last, to be copied."""
    problem = "its weights are in pytorch_model.bin, a pickle, which is never loaded"
    target = name.rpartition("/")[2] if folder is None else str(folder)
    command = f'{shlex.quote(sys.executable)} -c "{_CONVERSION}" {shlex.quote(target)}'
    if folder is not None:
        return f"{problem}; convert them to safetensors with: {command}"
    download = _download_command(name, target)
    return f"{problem}; use the folder {quote(target)} after you run: {download} && {command}"


def _download_command(name: str, folder: str) -> str:
    return shlex.join(["hf", "download", name, "--local-dir", folder])


def _explain_path(name: str) -> str:
    problem = f"is not a {'file' if name.lower().endswith('.gguf') else 'folder'}"
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.islink(path):  # noqa: PTH114
        return f"{problem}: it is a link to {quote(str(path.readlink()))}, which does not exist"
    if similar := _similar_path(name):
        return f"{problem}; did you mean {quote(similar)}?"
    folder = _nearest_folder(path.absolute())
    first_missing_part = "".join(path.absolute().relative_to(folder).parts[:1])
    cause = f"{quote(str(folder), 400)} has no {quote(first_missing_part)}"
    if not os.access(folder, os.X_OK):
        return f"{problem} that this user can open: permission to {quote(str(folder))} is denied"
    if file := _FILE_ON_HUB.fullmatch(name):
        return f"{problem}: {cause}; for a file on the hub, write {quote(f'{file[1]}:{file[2]}')}"
    return f"{problem}: {cause}; check the path, or name a model on the hub as OWNER/REPO"


def _similar_path(name: str) -> str | None:
    """An existing path that differs only by a slip in its last part."""
    path = Path(name)
    try:
        siblings = [each.name for each in path.parent.expanduser().iterdir()]
    except (OSError, RuntimeError, ValueError):
        return None
    matches = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.85)
    return str(path.with_name(matches[0])) if matches and matches[0] != path.name else None


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (*path.parents, path) if os.path.isdir(folder))  # noqa: PTH112


def _instead_of_ollama(name: str) -> str:
    show = f"`ollama show --modelfile {shlex.quote(name)}`" if name.isprintable() else "Ollama"
    on_hub = "name the model on the Hugging Face hub, as OWNER/REPO or OWNER/REPO-GGUF:Q4_K_M"
    return f"{on_hub}, or give the file that {show} prints after FROM"
