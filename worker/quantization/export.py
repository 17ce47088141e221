"""Writes a checkpoint in the format of compressed-tensors."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.huggingface import weight_files
from nanoserve.worker.loading.tokenizer_files import TOKENIZER_FILES
from nanoserve.worker.models.naming import STACKED_EXPERTS
from nanoserve.worker.quantization.compressed_format import (
    INT8,
    PACKED_INT8,
    StorageScheme,
    StoredMatrix,
    describe,
    store_int8,
)
from nanoserve.worker.quantization.matrices import is_expert

# These are copied unchanged, if the original has them.
_COPIED_FILES = (
    *TOKENIZER_FILES,
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
)
_VOCABULARY_NAMES = "embed_tokens.weight", "lm_head.weight"
# transformers takes a target like this for the experts' scheme, which must be packed and their own.
_EXPERTS_TARGET = r"re:.*\.experts\."


def write_checkpoint(
    original: LoadedModel,
    names: Collection[str],
    int4_matrices: Mapping[str, StoredMatrix],
    folder: Path,
    modules: Mapping[str, str] | None = None,
) -> None:
    """Quantizes the named tensors, and copies the rest. Only one file is in memory at a time.

    A named tensor is rounded to int8, unless `int4_matrices` has it. `modules` is for a model whose
    names we do not know: it has transformers' module for each named tensor that is not an expert.
    """
    files = original.checkpoint.files
    sources = weight_files(files)
    file_of: dict[str, str] = {}  # by tensor name
    schemes: dict[str, StorageScheme] = {}  # by matrix name, without the experts
    expert_scheme = None
    float_matrices: list[str] = []
    for number, source in enumerate(sources, 1):
        tensors: dict[str, Tensor] = {}
        for stored_name, tensor in load_file(source).items():
            name = _usual_name(original, stored_name)
            if stored_name not in names:
                tensors[name] = tensor
                if tensor.ndim == 2:
                    float_matrices.append(name)
                continue
            is_for_experts = is_expert(name, tensor.shape)
            matrix = int4_matrices.get(name)
            if matrix is None:
                rows = tensor.flatten(0, -2).to(original.dtype)
                matrix = store_int8(rows, PACKED_INT8 if is_for_experts else INT8)
            if is_for_experts:
                expert_scheme = matrix.scheme
            else:
                schemes[name] = matrix.scheme
            for own_name, each in _lay_out(original, name, tensor.shape, matrix).items():
                tensors |= {own_name + suffix: part for suffix, part in each.tensors.items()}
        _add_tied_scale(original, tensors)
        suffix = f"-{number:05}-of-{len(sources):05}" if len(sources) > 1 else ""
        filename = f"model{suffix}.safetensors"
        save_file(tensors, folder / filename, {"format": "pt"})
        file_of |= dict.fromkeys(tensors, filename)
    if len(sources) > 1:
        index = {"metadata": {}, "weight_map": file_of}
        _write_json(folder / "model.safetensors.index.json", index)

    if modules is None:
        targets, ignored = _targets_by_class(schemes, float_matrices)
    else:
        targets = {INT8: [modules[name] for name in schemes]} if schemes else {}
        ignored = []
    if expert_scheme:
        targets.setdefault(expert_scheme, []).append(_EXPERTS_TARGET)
    config = original.checkpoint.read_config()
    config["quantization_config"] = describe(targets, ignored)
    config["dtype"] = config["torch_dtype"] = original.dtype_name
    _write_json(folder / "config.json", config)
    for filename in _COPIED_FILES:
        if path := files.find(filename):
            (folder / filename).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / filename)


def keeps_experts_stacked(original: LoadedModel) -> bool:
    """Whether the copy has stacks of quantized experts, for which transformers has no reader.

    It reads quantized experts only where it stacks separate ones as it loads them.
    """
    shapes = original.parts.weights.stored_shapes()
    has_stacks = any(len(shapes[name]) == 3 for name in original.parts.matrix_names)
    return has_stacks and not _has_names_for_separate_experts(original)


def _has_names_for_separate_experts(original: LoadedModel) -> bool:
    return original.config.is_built_in and not original.config.tensor_names.experts.is_stacked


def _lay_out(
    original: LoadedModel, name: str, shape: tuple[int, ...], matrix: StoredMatrix
) -> dict[str, StoredMatrix]:
    """Returns what to write for a tensor, by name. For a stack, `matrix` has all its rows."""
    if len(shape) == 2:
        return {name: matrix}
    if not _has_names_for_separate_experts(original):
        return {name: matrix.as_stack(shape[0])}
    separate = original.config.tensor_names.experts
    projections = [separate.gate, separate.up]
    if name.endswith(STACKED_EXPERTS.down):
        projections = [separate.down]
    module = name.rpartition(".experts.")[0]
    names = [f"{module}.{each.format(index)}" for index in range(shape[0]) for each in projections]
    return dict(zip(names, matrix.split(len(names)), strict=True))


def _targets_by_class(
    dense: Mapping[str, StorageScheme], float_matrices: list[str]
) -> tuple[dict[StorageScheme, list[str]], list[str]]:
    """Returns the modules of each scheme, and those to ignore. The arguments hold tensor names."""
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
    return targets, sorted(set(map(_module_pattern, ignored)))


def _usual_name(original: LoadedModel, name: str) -> str:
    """Renames a tied table that is stored only as the LM head, which transformers cannot tie."""
    if not original.config.is_built_in or not name.endswith("lm_head.weight"):
        return name
    has_embedding = any(
        each.endswith("embed_tokens.weight") for each in original.parts.matrix_names
    )
    return name if has_embedding else name.replace("lm_head", "model.embed_tokens")


def _add_tied_scale(original: LoadedModel, tensors: dict[str, Tensor]) -> None:
    """Repeats the embedding's scale for the LM head. transformers ties weights, but not scales."""
    for name in [name for name in tensors if name.endswith("embed_tokens.weight_scale")]:
        parent = "language_model." if name.startswith("language_model.") else ""
        head = f"{parent}lm_head.weight_scale"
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
