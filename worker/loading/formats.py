"""Chooses the class that reads a checkpoint."""

from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.dummy import DummyCheckpoint
from nanoserve.worker.loading.huggingface import HuggingFaceCheckpoint
from nanoserve.worker.loading.model_files import ModelFiles

# By the value of the load_format setting.
_FORMATS = {"safetensors": HuggingFaceCheckpoint, "dummy": DummyCheckpoint}


def open_checkpoint(
    model: str, revision: str | None = None, load_format: str = "safetensors"
) -> Checkpoint:
    """`model` is a folder or a hub name."""
    return _FORMATS[load_format](ModelFiles(model, revision))
