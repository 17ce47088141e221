"""Writes a checkpoint in the format of compressed-tensors."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.quantized import round_to_int8
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.compressed_config import describe_int8
from nanoserve.worker.loading.huggingface import weight_files
from nanoserve.worker.loading.transformers_files import TOKENIZER_FILES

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


def write_int8(original: LoadedModel, names: Collection[str], folder: Path) -> None:
    """Quantizes the named tensors, and copies the rest. Only one file is in memory at a time."""
    files = original.checkpoint.files
    sources = weight_files(files)
    file_of: dict[str, str] = {}  # by tensor name
    float_matrices: list[str] = []
    for number, source in enumerate(sources, 1):
        tensors: dict[str, Tensor] = {}
        for stored_name, tensor in load_file(source).items():
            name = _usual_name(original, stored_name)
            if stored_name in names:
                tensors |= _quantized(name, tensor, original.dtype)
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
    config["quantization_config"] = _quantization_config(file_of, names, float_matrices)
    config["dtype"] = config["torch_dtype"] = original.dtype_name
    _write_json(folder / "config.json", config)
    for filename in _COPIED_FILES:
        if path := files.find(filename):
            shutil.copyfile(path, folder / filename)


def is_expert(name: str) -> bool:
    """transformers reads a quantized model's experts only if all are quantized, and packed."""
    return ".experts." in name


def _quantized(name: str, tensor: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors that stand for one matrix in the checkpoint."""
    weight = round_to_int8(tensor.to(dtype))
    values = weight.codes
    tensors = {f"{name}_scale": weight.scales[0].values.to(dtype)}
    if not is_expert(name):
        return tensors | {name: values}
    # The packed format has four values in an int32, each offset by 128.
    words = functional.pad(values ^ -128, (0, -values.shape[1] % 4)).view(torch.int32)
    return tensors | {f"{name}_packed": words, f"{name}_shape": torch.tensor(values.shape)}


def _quantization_config(
    written: Collection[str], quantized: Collection[str], float_matrices: list[str]
) -> dict[str, Any]:
    """Tells transformers which modules are quantized. The arguments are tensor names."""
    targets = {"int-quantized": ["Linear"]}
    ignored = list(float_matrices)
    if any(name.endswith("embed_tokens.weight_scale") for name in written):
        targets["int-quantized"].append("re:.*embed_tokens$")
    else:
        ignored.append("lm_head.weight")  # a tied LM head is not stored, and so is not yet listed
    if any(map(is_expert, quantized)):
        targets["pack-quantized"] = [r"re:.*\.experts\."]
    return describe_int8(targets, sorted(set(map(_module_pattern, ignored))))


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
