"""Writes a checkpoint in the format of compressed-tensors."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.huggingface import weight_files
from nanoserve.worker.loading.transformers_files import TOKENIZER_FILES
from nanoserve.worker.quantization.compressed_format import (
    INT8,
    PACKED_INT8,
    StorageScheme,
    StoredMatrix,
    describe,
    store_int8,
)

# These are copied unchanged, if the original has them.
_COPIED_FILES = (
    *TOKENIZER_FILES,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
)
_VOCABULARY_NAMES = "embed_tokens.weight", "lm_head.weight"


def write_checkpoint(
    original: LoadedModel,
    names: Collection[str],
    int4_matrices: Mapping[str, StoredMatrix],
    folder: Path,
) -> None:
    """Quantizes the named tensors, and copies the rest. Only one file is in memory at a time.

    A named tensor is rounded to int8, unless `int4_matrices` has it.
    """
    files = original.checkpoint.files
    sources = weight_files(files)
    file_of: dict[str, str] = {}  # by tensor name
    schemes: dict[str, StorageScheme] = {}  # by matrix name
    float_matrices: list[str] = []
    for number, source in enumerate(sources, 1):
        tensors: dict[str, Tensor] = {}
        for stored_name, tensor in load_file(source).items():
            name = _usual_name(original, stored_name)
            if stored_name in names:
                matrix = int4_matrices.get(name)
                if matrix is None:
                    scheme = PACKED_INT8 if is_expert(name) else INT8
                    matrix = store_int8(tensor.to(original.dtype), scheme)
                schemes[name] = matrix.scheme
                tensors |= {name + suffix: part for suffix, part in matrix.tensors.items()}
            else:
                tensors[name] = tensor
                if tensor.ndim == 2:
                    float_matrices.append(name)
        _add_tied_scale(original, tensors)
        suffix = f"-{number:05}-of-{len(sources):05}" if len(sources) > 1 else ""
        filename = f"model{suffix}.safetensors"
        save_file(tensors, folder / filename, {"format": "pt"})
        file_of |= dict.fromkeys(tensors, filename)
    if len(sources) > 1:
        index = {"metadata": {}, "weight_map": file_of}
        _write_json(folder / "model.safetensors.index.json", index)

    config = original.checkpoint.read_config()
    config["quantization_config"] = _quantization_config(schemes, float_matrices)
    config["dtype"] = config["torch_dtype"] = original.dtype_name
    _write_json(folder / "config.json", config)
    for filename in _COPIED_FILES:
        if path := files.find(filename):
            shutil.copyfile(path, folder / filename)


def is_expert(name: str) -> bool:
    """transformers reads a quantized model's experts only if all have the same packed scheme."""
    return ".experts." in name


def _quantization_config(
    schemes: Mapping[str, StorageScheme], float_matrices: list[str]
) -> dict[str, Any]:
    """Tells transformers which modules are quantized, and how. The arguments hold tensor names."""
    dense = {name: scheme for name, scheme in schemes.items() if not is_expert(name)}
    # The class name stands for the commonest scheme. A module's own name takes precedence over it.
    counts = Counter(dense.values())
    usual_scheme = max(counts, key=counts.__getitem__, default=INT8)
    targets: dict[StorageScheme, list[str]] = {}
    for name, scheme in sorted(dense.items()):
        if scheme != usual_scheme and not name.endswith(_VOCABULARY_NAMES):
            targets.setdefault(scheme, []).append(_module_pattern(name))

    ignored = list(float_matrices)
    if any(name.endswith("embed_tokens.weight") for name in dense):
        targets.setdefault(INT8, []).append("re:.*embed_tokens$")
        if usual_scheme != INT8:
            targets[INT8].append("re:.*lm_head$")
    else:
        ignored.append("lm_head.weight")  # a tied LM head is not stored, and so is not yet listed
    # The library warns about a name that it meets only after the class name has matched.
    targets.setdefault(usual_scheme, []).insert(0, "Linear")
    if expert := next(filter(is_expert, schemes), None):
        targets.setdefault(schemes[expert], []).append(r"re:.*\.experts\.")
    return describe(targets, sorted(set(map(_module_pattern, ignored))))


def _usual_name(original: LoadedModel, name: str) -> str:
    """Renames a tied table that is stored only as the LM head, which transformers cannot tie."""
    embedding = name.replace("lm_head", "model.embed_tokens")
    return name if original.parts.has(embedding) else embedding


def _add_tied_scale(original: LoadedModel, tensors: dict[str, Tensor]) -> None:
    """Repeats the embedding's scale for the LM head. transformers ties weights, but not scales."""
    for name in [name for name in tensors if name.endswith("embed_tokens.weight_scale")]:
        head = name.replace("model.embed_tokens", "lm_head")
        tables = name.removesuffix("_scale"), head.removesuffix("_scale")
        is_stored_twice = all(map(original.parts.has, tables))
        if original.config.tied_embeddings and not is_stored_twice:
            tensors[head] = torch.clone(tensors[name])


def _module_pattern(tensor_name: str) -> str:
    """The module's name, or a pattern where transformers renames it: beside a vision tower."""
    module = tensor_name.removesuffix(".weight")
    if tower := re.search("vision_tower|multi_modal_projector", module):
        return f"re:.*{tower[0]}"
    if "language_model" in module:
        return f"re:.*{re.escape(module.split('language_model.')[-1])}$"
    return module


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
