"""A checkpoint as transformers saves it: config.json, tokenizer files and safetensors."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoserve.common.api import checks
from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.errors import NanoserveError, quote
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.advice import explain_pickle
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.config_fields import nested_text_config
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.pooling_config import PoolingConfig
from nanoserve.worker.loading.pooling_files import read_pooling
from nanoserve.worker.loading.pooling_tokenizer import load_pooling_tokenizer
from nanoserve.worker.loading.quantization_config import (
    StoredQuantization,
    quantization_in_config,
    quantization_in_own_file,
)
from nanoserve.worker.loading.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    import torch

    from nanoserve.worker.loading.weights import Weights

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_PICKLES = "pytorch_model.bin", "pytorch_model.bin.index.json"
_ADAPTER_CONFIG = "adapter_config.json"
_GENERATION_CONFIG = "generation_config.json"
# Checkpoints from before generation_config.json existed have these keys in config.json.
_OLD_GENERATION_KEYS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "no_repeat_ngram_size",
    "min_length",
)
# These keys only describe the program that saved generation_config.json.
_BOOKKEEPING_KEYS = "transformers_version", "_from_model_config"


class HuggingFaceCheckpoint(Checkpoint):
    """The usual format of the hub, with float or quantized weights."""

    def __init__(self, files: ModelFiles, tokenizer_files: ModelFiles | None = None) -> None:
        self.files = files
        self.tokenizer_files = tokenizer_files
        self._tokenizer = TokenizerFiles(tokenizer_files or files)
        self._quantization_in_own_file: StoredQuantization | None = None

    def read_config(self) -> dict[str, Any]:
        if not self.files.find("config.json"):
            raise self.files.fault(f"config.json is missing; {_where_a_model_is(self.files)}")
        return self.files.read_json("config.json")

    def read_pooling(self) -> PoolingConfig | None:
        return read_pooling(self.files, self.read_config())

    def read_quantization(self) -> str | None:
        """If config.json names no quantization, this is None until the weights are fetched."""
        quantization = self._quantization()
        return quantization.name if quantization else None

    def download(self) -> None:
        self._download_text_files()
        self._fetch_module_weights()
        self._fetch_weights()

    def read_text_assets(self, vocab_size: int) -> TextAssets:
        assets = self._read_tokenizer(vocab_size)
        assets.vocab_size = vocab_size
        if pooling := self.read_pooling():
            assets.pooling.prompts.update(pooling.prompts)
            assets.pooling.default_prompt_name = pooling.default_prompt_name
            assets.pooling.is_normalized = pooling.is_normalized
            assets.generation_config_json = "{}"
            return assets
        assets.generation_config_json = json.dumps(self._generation_config(), sort_keys=True)
        assets.eos_token_ids.extend(self._eos_token_ids())
        return assets

    def text_digests(self) -> dict[str, str]:
        generation = digest([self._generation_config(), self._eos_token_ids()])
        return self._tokenizer.digests() | {"generation config": generation}

    def open_weights(self, device: "torch.device") -> "Weights":
        from nanoserve.worker.loading.readers.safetensors_weights import SafetensorsWeights

        paths = self._fetch_weights()
        if quantization := self._quantization():
            return quantization.open_weights(self.files, paths)
        return SafetensorsWeights(self.files, paths)

    def open_module_weights(self, device: "torch.device") -> dict[str, "Weights"]:
        from nanoserve.worker.loading.readers.safetensors_weights import SafetensorsWeights

        paths = self._fetch_module_weights()
        return {name: SafetensorsWeights(self.files, [path]) for name, path in paths.items()}

    def _read_tokenizer(self, vocab_size: int) -> TextAssets:
        if pooling := self.read_pooling():
            return load_pooling_tokenizer(self._tokenizer.files, self.read_config(), pooling)
        return self._tokenizer.read()

    def _download_text_files(self) -> None:
        self._tokenizer.download()
        if not self.read_pooling():
            self.files.find(_GENERATION_CONFIG)
        elif not self._tokenizer.find_vocabulary():
            self._tokenizer.files.find("vocab.txt")

    def _module_filenames(self) -> list[str]:
        pooling = self.read_pooling()
        modules = pooling.dense_modules if pooling else []
        return [module.filename for module in modules if module.filename]

    def _fetch_module_weights(self) -> dict[str, Path]:
        filenames = self._module_filenames()
        for filename in filenames:
            subfolder = filename.rpartition("/")[0]
            is_pickled = not self.files.find(filename) and self.files.may_have_any(
                [f"{subfolder}/{_PICKLES[0]}"]
            )
            if is_pickled:
                raise self.files.fault(explain_pickle(self.files.folder, self.files.name))
        return {name: self.files.require(name) for name in filenames}

    def _fetch_weights(self) -> list[Path]:
        paths = weight_files(self.files)
        if self._quantization() is None:
            self._quantization_in_own_file = quantization_in_own_file(self.files, paths)
        return paths

    def _quantization(self) -> StoredQuantization | None:
        in_config = quantization_in_config(self.files, self.read_config())
        return in_config or self._quantization_in_own_file

    def _eos_token_ids(self) -> list[int]:
        """Those of config.json. A multimodal model may have them only in its text_config."""
        config = self.read_config()
        try:
            return [
                *checks.eos_token_ids(config),
                *checks.eos_token_ids(nested_text_config(config)),
            ]
        except NanoserveError as error:
            raise self.files.fault(f"config.json: {error}") from None

    def _generation_config(self) -> dict[str, Any]:
        if self.files.read_text(_GENERATION_CONFIG) is None:
            config = self.read_config()
            return {key: config[key] for key in _OLD_GENERATION_KEYS if config.get(key)}
        stored = self.files.read_json(_GENERATION_CONFIG)
        return {key: value for key, value in stored.items() if key not in _BOOKKEEPING_KEYS}


def weight_files(files: ModelFiles) -> list[Path]:
    """The paths of the safetensors files, which are downloaded if need be."""
    # transformers would apply such an adapter, so ignoring it would serve another model.
    if files.find(_ADAPTER_CONFIG):
        advice = "merge it into the weights, or move it to a subfolder of lora_dir"
        raise files.fault(f"{_ADAPTER_CONFIG} shows an adapter beside the weights; {advice}")
    if single := files.find(_WEIGHTS):
        return [single]
    index = files.read_json(_WEIGHT_INDEX)
    if not index and files.may_have_any(_PICKLES):
        raise files.fault(explain_pickle(files.folder, files.name))
    if not index:
        raise files.fault(f"{_WEIGHTS} is missing; only safetensors and GGUF files can be loaded")
    file_of = index.get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise files.fault(f"{_WEIGHT_INDEX} has no weight_map from tensors to files")
    return [files.require(filename) for filename in sorted(set(file_of.values()))]


def _where_a_model_is(files: ModelFiles) -> str:
    """Training runs and the hub's cache keep their models in subfolders."""
    if files.folder:
        for pattern in "*/config.json", "snapshots/*/config.json":
            if config := max(files.folder.glob(pattern), default=None):
                return f"name the folder that has it, such as {quote(str(config.parent), 400)}"
    return "a model needs that file and safetensors, or else a GGUF file"
