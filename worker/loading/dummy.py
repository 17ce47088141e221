"""load_format=dummy: a model made up from config.json alone, for measuring speed."""

from typing import TYPE_CHECKING

import tokenizers

from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.huggingface import HuggingFaceCheckpoint

if TYPE_CHECKING:
    import torch

    from nanoserve.worker.loading.weights import Weights


class DummyCheckpoint(HuggingFaceCheckpoint):
    """Has random weights. Without a tokenizer, each token is its id written as a number."""

    def download(self) -> None:
        self._download_text_files()

    def open_weights(self, device: "torch.device") -> "Weights":
        from nanoserve.worker.loading.readers.random_weights import RandomWeights

        return RandomWeights(device)

    def open_module_weights(self, device: "torch.device") -> dict[str, "Weights"]:
        return dict.fromkeys(self._module_filenames(), self.open_weights(device))

    def _read_tokenizer(self, vocab_size: int) -> TextAssets:
        if self.tokenizer_files or self._tokenizer.find_vocabulary():
            return super()._read_tokenizer(vocab_size)
        numerals = {str(token_id): token_id for token_id in range(vocab_size)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numerals, unk_token="0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return TextAssets(tokenizer_json=tokenizer.to_str())
