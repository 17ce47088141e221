"""Chooses one model among the GGUF files of a folder or a repository, by their names."""

import re
from collections.abc import Collection, Iterable

from nanoserve.common.errors import Reason, quote
from nanoserve.worker.loading.model_files import ModelFiles

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
# A quantization's name, such as Q4_K_M. Unsloth marks its own mixes of types with UD.
_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d|B?F16|FP?16|FP?32|MXFP4|NVFP4)\w*", re.I)
# Hidden files, heads for speculation, and per-layer embeddings without their model.
_OTHER_PREFIXES = ".", "mtp-", "eagle3-", "dflash-", "ple-"
_MAX_LISTED = 40


def choose_file(files: ModelFiles) -> str | None:
    """The GGUF file that the model's name means, or any of its parts. None if there is none."""
    if files.filename:
        return files.filename
    models = {_stem(name): name for name in files.list_files() if _is_model(name)}
    if not models:
        return None
    matches = _matching(models, files.tag) if files.tag else list(models)
    if len(matches) == 1:
        return models[matches[0]]

    if not files.tag:
        problem = "it has several GGUF models"
    elif matches:
        problem = f"several GGUF models match {quote(files.tag)}"
    else:
        problem = f"no GGUF model matches {quote(files.tag)}"
    stems = sorted(matches or models)
    advice = "choose one as OWNER/REPO:TAG" if files.is_on_hub else "choose one as FOLDER:TAG"
    listed = ", ".join(quote(_shortest_tag(stem, models)) for stem in stems[:_MAX_LISTED])
    if len(stems) > _MAX_LISTED:
        listed += f" and {len(stems) - _MAX_LISTED} more"
    raise files.fault(f"{problem}; {advice}: {listed}", Reason.UNKNOWN_MODEL)


def part_names(filename: str) -> list[str]:
    """The names of all the parts of a split file, given any one. A whole file is its only part."""
    part = _PART.fullmatch(filename)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [filename]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def _is_model(path: str) -> bool:
    """Vision encoders, draft heads and importance matrices are GGUF files that lie beside one."""
    name = path.rpartition("/")[2].lower()
    # A model that was quantized with an importance matrix may say so in its name.
    is_importance_matrix = "imatrix" in name and not _TAG.search(name)
    is_other_file = name.startswith(_OTHER_PREFIXES) or "mmproj" in name or is_importance_matrix
    return name.endswith(".gguf") and not is_other_file


def _stem(path: str) -> str:
    """The path without its suffix and its part number."""
    part = _PART.fullmatch(path)
    return part["stem"] if part else re.sub(r"(?i)\.gguf$", "", path)


def _matching(stems: Iterable[str], tag: str) -> list[str]:
    """The models that a tag names. It may also be a file's name."""
    wanted = re.escape(_stem(tag))
    # The closest kind of match wins. An underscore does not end a tag, so Q4_K is not Q4_K_M.
    patterns = (
        rf"^{wanted}$",
        rf"(^|[-._/])(?<!UD-){wanted}$",
        rf"(^|[-._/]){wanted}($|[-./])",
    )
    for pattern in patterns:
        if matches := [stem for stem in stems if re.search(pattern, stem, re.I)]:
            return matches
    return []


def _shortest_tag(stem: str, all_stems: Collection[str]) -> str:
    """A tag that names this model alone."""
    for found in _TAG.finditer(stem):
        if _matching(all_stems, found[0]) == [stem]:
            return found[0]
    return stem
