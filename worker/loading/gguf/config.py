"""Translates a GGUF file's metadata into the config.json that its model had."""

from collections.abc import Mapping
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import CompleteConfig, read, supported
from nanoserve.worker.loading.gguf.architectures import ARCHITECTURES
from nanoserve.worker.loading.gguf.architectures.shared import refuse_ollama_file
from nanoserve.worker.loading.gguf.header import GgufHeader
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys

# llama.cpp's converter puts the towers in another file, and renames the prediction heads.
_OLLAMA_PREFIXES = "v.", "a.", "mm.", "mtp."


def read_architecture(metadata: Mapping[str, Any]) -> str:
    """Refuses a file that does not hold a model of a built-in family."""
    file_kind = metadata.get("general.type", "model")
    if file_kind != "model":
        advice = "name the language model's file"
        if file_kind == "adapter":
            advice = "serve its base model, with the adapter in PEFT's format in lora_dir"
        message = f"general.type is {quote(file_kind)}, so this is not a model; {advice}"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    architecture = read(metadata, "general.architecture", str)
    return str(supported("architecture", architecture, *ARCHITECTURES))


def translate_config(header: GgufHeader) -> CompleteConfig:
    architecture = read_architecture(header.metadata)
    if "token_embd.weight" not in header.tensors:
        message = "tensor token_embd.weight is missing; name a file that holds a whole model"
        raise NanoserveError(Reason.BAD_CHECKPOINT, message)
    for name in header.tensors:
        if name.startswith(_OLLAMA_PREFIXES):
            refuse_ollama_file(f"tensor {quote(name)} lies beside the language model")
    keys = ArchitectureKeys(header.metadata, architecture)
    config = ARCHITECTURES[architecture].read_config(keys, header.tensors)
    # A family that does not read this key rotates the whole of each head.
    if not keys.was_read("rope.dimension_count"):
        keys.expect("rope.dimension_count", config["head_dim"])
    keys.check_all_read()
    return CompleteConfig(config)
