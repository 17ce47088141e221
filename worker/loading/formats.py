"""Chooses the class that reads a checkpoint."""

from nanoserve.common.errors import Reason, quote
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.dummy import DummyCheckpoint
from nanoserve.worker.loading.gguf.filenames import choose_file
from nanoserve.worker.loading.huggingface import HuggingFaceCheckpoint
from nanoserve.worker.loading.model_files import ModelFiles

_SAFETENSORS = "model.safetensors", "model.safetensors.index.json"


def open_checkpoint(
    model: str, revision: str | None = None, load_format: str = "safetensors"
) -> Checkpoint:
    """`model` is a GGUF file, a folder or a hub name. The last two may end in a tag, as :Q4_K_M.

    Where there are both safetensors and GGUF files, only a tag or a file's path chooses GGUF.
    """
    files = ModelFiles(model, revision)
    names_gguf = bool(files.filename or files.tag)
    if load_format == "dummy":
        if names_gguf:
            problem = "load_format dummy needs a folder or a repository with config.json"
            raise files.fault(problem, Reason.INVALID_SETTING)
        return DummyCheckpoint(files)
    if not names_gguf and files.find("config.json") and files.may_have_any(_SAFETENSORS):
        return HuggingFaceCheckpoint(files)
    if filename := choose_file(files):
        from nanoserve.worker.loading.gguf.checkpoint import GgufCheckpoint  # slow to import

        return GgufCheckpoint(files, filename)
    if names_gguf:
        problem = (
            f"it has no GGUF model for the tag {quote(files.tag)} to choose; leave the tag out"
        )
        raise files.fault(problem, Reason.UNKNOWN_MODEL)
    return HuggingFaceCheckpoint(files)  # It names the file that is missing.
