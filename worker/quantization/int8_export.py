"""Writes a checkpoint in the format of compressed-tensors."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.int8 import Int8Weight
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.compressed_config import describe_int8
from nanoserve.worker.loading.huggingface import weight_files

_COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja", "chat_template.json"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "LICENSE"),
)


def write_int8(original: LoadedModel, names: Collection[str], folder: Path) -> None:
    """Rounds the named tensors, and copies the rest. Holds one of the model's files at a time."""
    checkpoint = original.checkpoint
    sources = weight_files(checkpoint.files)
    files: dict[str, str] = {}
    ignored = []
    for number, source in enumerate(sources, 1):
        tensors = {}
        for stored, tensor in load_file(source).items():
            name = _usual_name(original, stored)
            if stored not in names:
                tensors[name] = tensor
                ignored += [name] * (tensor.ndim == 2)
                continue
            weight = Int8Weight.nearest(tensor.to(original.dtype))
            tensors[f"{name}_scale"] = weight.scales.to(original.dtype)
            tensors |= _packed(name, weight.values) if is_expert(name) else {name: weight.values}
        _add_tied_scale(original, tensors)
        part = f"-{number:05}-of-{len(sources):05}" if len(sources) > 1 else ""
        save_file(tensors, folder / (filename := f"model{part}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(tensors, filename)
    if len(sources) > 1:
        _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})

    has_int8_table = any(name.endswith("embed_tokens.weight_scale") for name in files)
    targets = {"int-quantized": ["Linear", *["re:.*embed_tokens$"] * has_int8_table]}
    if any(map(is_expert, names)):
        targets["pack-quantized"] = [r"re:.*\.experts\."]
    ignored += [] if has_int8_table else ["lm_head.weight"]
    description = describe_int8(targets, sorted(set(map(_module_pattern, ignored))))
    config = checkpoint.read_config() | {"quantization_config": description}
    dtype = str(original.dtype).removeprefix("torch.")
    _write_json(folder / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})
    for filename in _COMPANIONS:
        if path := checkpoint.files.find(filename):
            shutil.copyfile(path, folder / filename)


def is_expert(name: str) -> bool:
    """transformers reads a quantized model's experts only if all are quantized, and packed."""
    return ".experts." in name


def _packed(name: str, values: Tensor) -> dict[str, Tensor]:
    words = functional.pad(values ^ -128, (0, -values.shape[1] % 4)).view(torch.int32)
    return {f"{name}_packed": words, f"{name}_shape": torch.tensor(values.shape)}


def _usual_name(original: LoadedModel, name: str) -> str:
    """A tied table may be stored under the output's name alone, which transformers cannot tie."""
    embedding = name.replace("lm_head", "model.embed_tokens")
    return name if original.parts.has(embedding) else embedding


def _add_tied_scale(original: LoadedModel, tensors: dict[str, Tensor]) -> None:
    """transformers ties the weights of two layers, but not their scales."""
    for name in [name for name in tensors if name.endswith("embed_tokens.weight_scale")]:
        head = name.replace("model.embed_tokens", "lm_head")
        is_stored_twice = all(original.parts.has(n.removesuffix("_scale")) for n in (name, head))
        if original.config.tied_embeddings and not is_stored_twice:
            tensors[head] = torch.clone(tensors[name])


def _module_pattern(tensor_name: str) -> str:
    """transformers renames the outer modules of a model with a vision tower."""
    module = tensor_name.removesuffix(".weight")
    if tower := re.search("vision_tower|multi_modal_projector", module):
        return f"re:.*{tower[0]}"
    if "language_model" in module:
        return f"re:.*{re.escape(module.split('language_model.')[-1])}$"
    return module


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
