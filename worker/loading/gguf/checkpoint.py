"""A checkpoint in GGUF: one file, or the parts of a split one, with everything that a model has."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.gguf import tokenizer
from nanoserve.worker.loading.gguf.architectures import ARCHITECTURES
from nanoserve.worker.loading.gguf.config import read_architecture, translate_config
from nanoserve.worker.loading.gguf.filenames import part_names
from nanoserve.worker.loading.gguf.header import GgufHeader, read_header
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    import torch

    from nanoserve.worker.loading.weights import Weights

_FLOAT_TYPES = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16


class GgufCheckpoint(Checkpoint):
    """Takes the config, the tokenizer and the tensors from the file, and nothing from beside it."""

    def __init__(
        self, files: ModelFiles, filename: str, tokenizer_files: ModelFiles | None
    ) -> None:
        """`filename` may be that of any part."""
        self.files = files
        self.tokenizer_files = tokenizer_files
        self._filenames = part_names(filename)
        self.config_name = quote(self._filenames[0])

    def read_config(self) -> dict[str, Any]:
        header = self._header
        with self._naming_errors(f"{self.config_name}:"):
            return translate_config(header)

    def read_quantization(self) -> str | None:
        """Files mix types, so the name is that of the type with the most bytes."""
        bytes_by_type: Counter[GGMLQuantizationType] = Counter()
        for tensor in self._header.tensors.values():
            if tensor.type in _FLOAT_TYPES:
                continue
            if tensor.type not in bytes_by_type and not _can_dequantize(tensor.type):
                problem = f"tensor {quote(tensor.name)} is {tensor.type.name}"
                advice = "use another quantization, such as Q4_K_M"
                message = f"{problem}, which the gguf package cannot read; {advice}"
                raise self.files.fault(message, Reason.UNSUPPORTED_MODEL)
            bytes_by_type[tensor.type] += tensor.nbytes
        return f"gguf {bytes_by_type.most_common(1)[0][0].name}" if bytes_by_type else None

    def download(self) -> None:
        for filename in self._filenames:
            self._find_part(filename)
        if self.tokenizer_files:
            TokenizerFiles(self.tokenizer_files).download()

    def read_text_assets(self, vocab_size: int) -> TextAssets:
        metadata = self._header.metadata
        if self.tokenizer_files:
            assets = TokenizerFiles(self.tokenizer_files).read()
            with self._naming_errors(f"{self.config_name}:"):
                tokenizer.add_generation_settings(assets, metadata, vocab_size)
            return assets
        with self._naming_errors(f"{self.config_name}:"):
            return tokenizer.read_text_assets(metadata, vocab_size)

    def text_digests(self) -> dict[str, str]:
        metadata = self._header.metadata
        with self._naming_errors(f"{self.config_name}:"):
            digests = tokenizer.text_digests(metadata)
        if self.tokenizer_files:
            # The file's own tokens still give stop ids.
            digests["stop tokens"] = digests["tokenizer"]
            digests |= TokenizerFiles(self.tokenizer_files).digests()
        return digests

    def open_weights(self, device: "torch.device") -> "Weights":
        from nanoserve.worker.loading.gguf.weights import GgufWeights

        config = self.read_config()
        header = self._header
        architecture = read_architecture(header.metadata)
        names = ARCHITECTURES[architecture].locator(architecture, config, header.tensors)
        return GgufWeights(self.files, header, names)

    @cached_property
    def _header(self) -> GgufHeader:
        """The metadata of the first part, with the tensors of all."""
        parts = []
        for index, filename in enumerate(self._filenames):
            path = self._find_part(filename)
            with self._naming_errors(quote(filename)):
                parts.append(read_header(path))
                self._check_place(parts[-1], index)
            if index == 0:  # A model that we cannot run is refused before more is downloaded.
                with self._naming_errors(f"{self.config_name}:"):
                    read_architecture(parts[0].metadata)
        tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        num_stored = sum(len(part.tensors) for part in parts)
        num_declared = parts[0].metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, num_stored)
        if not len(tensors) == num_stored == num_declared:
            problem = f"its parts have {len(tensors):,} different tensors of {quote(num_declared)}"
            raise self.files.fault(f"{problem}; download all the parts again")
        states = {path: state for part in parts for path, state in part.file_states.items()}
        return GgufHeader(parts[0].metadata, tensors, states)

    def _find_part(self, filename: str) -> Path:
        path = self.files.find(filename)
        if path is None:
            advice = "a split model needs all its parts in one folder"
            raise self.files.fault(f"{quote(filename)} is missing; {advice}")
        return path

    def _check_place(self, part: GgufHeader, index: int) -> None:
        """The parts are found by their names, so each must be what its name says."""
        stored_index = part.metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_NO, 0)
        # Merging the parts leaves a count of zero.
        count = part.metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT) or 1
        if (stored_index, count) != (index, len(self._filenames)):
            number = stored_index + 1 if type(stored_index) is int else stored_index
            problem = f"is part {quote(number)} of {quote(count)}, which its name does not say"
            advice = "parts must keep their names, such as NAME-00001-of-00002.gguf"
            raise NanoserveError(Reason.BAD_CHECKPOINT, f"{problem}; {advice}")

    @contextmanager
    def _naming_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except NanoserveError as error:
            raise self.files.fault(f"{subject} {error}", error.reason) from None
        except OSError as error:
            raise self.files.fault(f"{subject} cannot be read: {first_line(error)}") from error


def _can_dequantize(tensor_type: GGMLQuantizationType) -> bool:
    _, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), tensor_type)
    except NotImplementedError:
        return False
    return True
