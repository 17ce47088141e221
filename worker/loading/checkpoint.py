"""The seam between a model's file format and the rest of the worker.

To add a file format, implement `Checkpoint` in a new file and choose it in formats.py. To add a
way of storing weights in safetensors, write a reader in readers/ and choose it in huggingface.py.
"""

from typing import TYPE_CHECKING, Any, Protocol

from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.pooling_config import PoolingConfig

if TYPE_CHECKING:
    import torch

    from nanoserve.worker.loading.weights import Weights


class Checkpoint(Protocol):
    """Gives a model's config, tokenizer and tensors, each in one form whatever the format.

    `nanoserve serve` calls `read_config`, `read_pooling` and `download` in its parent process, so
    those must not import torch.
    """

    files: ModelFiles
    tokenizer_files: ModelFiles | None  # set if they replace the model's own tokenizer
    config_name: str = "config.json"  # the file to name in an error about the config

    def read_config(self) -> dict[str, Any]:
        """The model's config, with the keys of transformers' config.json."""

    def read_pooling(self) -> PoolingConfig | None:
        """How the model embeds or reranks. This is None for a model that generates."""
        return None

    def read_quantization(self) -> str | None:
        """How the stored weights are quantized, such as "int8". Raises if we cannot read them."""

    def download(self) -> None:
        """Fetches every file that loading will need."""

    def read_text_assets(self, vocab_size: int) -> TextAssets:
        """The tokenizer, the chat templates and the stop ids, as routers take them."""

    def text_digests(self) -> dict[str, str]:
        """The fingerprint parts that cover the text assets. It does not load the tokenizer."""

    def open_weights(self, device: "torch.device") -> "Weights":
        """The reader of the tensors."""

    def open_module_weights(self, device: "torch.device") -> dict[str, "Weights"]:
        """A reader for each file that a module of `read_pooling` names, by the file's name."""
        return {}
