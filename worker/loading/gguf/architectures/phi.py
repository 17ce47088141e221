"""Phi-3 and Phi-4."""

from nanoserve.worker.loading.gguf.architectures.shared import Fields, partial_rope, shared_fields
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys


def phi3(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    fields = shared_fields(keys, tensors)
    return fields | {
        "architectures": ["Phi3ForCausalLM"],
        "rope_parameters": partial_rope(keys, fields),
        "sliding_window": keys.read_optional("attention.sliding_window", int),
    }
