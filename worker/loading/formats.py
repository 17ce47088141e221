"""Chooses the class that reads a checkpoint."""

import re

from nanoserve.common.config.adapter_files import CONFIG as ADAPTER_CONFIG
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import Reason, quote
from nanoserve.worker.loading.advice import explain_adapter
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.dummy import DummyCheckpoint
from nanoserve.worker.loading.gguf.filenames import choose_file
from nanoserve.worker.loading.huggingface import HuggingFaceCheckpoint
from nanoserve.worker.loading.model_files import ModelFiles

_SAFETENSORS = "model.safetensors", "model.safetensors.index.json"
_FILE_OF_A_FOLDER = r".*\.(safetensors|json)|pytorch_model.*\.bin"


def open_served_checkpoint(settings: Settings) -> Checkpoint:
    """Opens `model`, with the tokenizer that the settings choose."""
    is_own = settings.tokenizer in (None, settings.model) and not settings.tokenizer_revision
    tokenizer_files = None
    if not is_own:
        name = settings.tokenizer or settings.model
        tokenizer_files = ModelFiles(name, settings.tokenizer_revision, "tokenizer")
        if tokenizer_files.tag or tokenizer_files.filename:
            problem = "name a folder or a repository that has the files which transformers saves"
            raise tokenizer_files.fault(problem, Reason.INVALID_SETTING)
    return open_checkpoint(settings.model, settings.revision, settings.load_format, tokenizer_files)


def open_checkpoint(
    model: str,
    revision: str | None = None,
    load_format: str = "safetensors",
    tokenizer_files: ModelFiles | None = None,
) -> Checkpoint:
    """`model` is a GGUF file, a folder or a hub name. The last two may end in a tag, as :Q4_K_M.

    Where there are both safetensors and GGUF files, only a tag or a file's path chooses GGUF.
    """
    files = ModelFiles(model, revision)
    if re.fullmatch(_FILE_OF_A_FOLDER, files.filename or ""):
        problem = f"it is one file of a model; name its folder, {quote(str(files.folder), 400)}"
        raise files.fault(problem, Reason.UNKNOWN_MODEL)
    names_gguf = bool(files.filename or files.tag)
    if load_format == "dummy":
        if names_gguf:
            problem = "load_format dummy needs a folder or a repository with config.json"
            raise files.fault(problem, Reason.INVALID_SETTING)
        return DummyCheckpoint(files, tokenizer_files)
    if not names_gguf and files.find("config.json") and files.may_have_any(_SAFETENSORS):
        return HuggingFaceCheckpoint(files, tokenizer_files)
    if filename := choose_file(files):
        from nanoserve.worker.loading.gguf.checkpoint import GgufCheckpoint  # slow to import

        return GgufCheckpoint(files, filename, tokenizer_files)
    if names_gguf:
        problem = (
            f"it has no GGUF model for the tag {quote(files.tag)} to choose; leave the tag out"
        )
        raise files.fault(problem, Reason.UNKNOWN_MODEL)
    if files.find(ADAPTER_CONFIG):
        problem = explain_adapter(files.read_json(ADAPTER_CONFIG), files.folder, files.name)
        raise files.fault(problem, Reason.UNKNOWN_MODEL)
    return HuggingFaceCheckpoint(files, tokenizer_files)  # It names the file that is missing.
