"""What a file means for each family, by GGUF's `general.architecture`.

A family's file has a function that gives the fields of its config.json. If the converter treats
its tensors in a way of their own, it also has a subclass of TensorLocator. The converter leaves
out whatever llama.cpp assumes for an architecture, so we assume the same.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from nanoserve.worker.loading.gguf.architectures import (
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    llama,
    phi,
    qwen,
    qwen3_5,
)
from nanoserve.worker.loading.gguf.architectures.shared import Fields
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.tensor_names import TensorLocator


class Architecture(NamedTuple):
    """How to read one architecture's config, and where to find its tensors."""

    read_config: Callable[[ArchitectureKeys, Tensors], Fields]
    locator: type[TensorLocator] = TensorLocator


_GRANITE = Architecture(granite.granite, granite.GraniteLocator)
ARCHITECTURES: Mapping[str, Architecture] = {
    "llama": Architecture(llama.llama, llama.LlamaLocator),
    "qwen2": Architecture(qwen.qwen2),
    "qwen2moe": Architecture(qwen.qwen2_moe),
    "qwen3": Architecture(qwen.qwen3),
    "qwen3moe": Architecture(qwen.qwen3_moe),
    "qwen3next": Architecture(qwen3_5.qwen3_next, qwen3_5.Qwen3NextLocator),
    "qwen35": Architecture(qwen3_5.qwen3_5, qwen3_5.Qwen35Locator),
    "qwen35moe": Architecture(qwen3_5.qwen3_5_moe, qwen3_5.Qwen35Locator),
    "phi3": Architecture(phi.phi3),
    "gemma2": Architecture(gemma.gemma2, gemma.GemmaLocator),
    "gemma3": Architecture(gemma.gemma3, gemma.GemmaLocator),
    "gemma4": Architecture(gemma4.gemma4, gemma4.Gemma4Locator),
    "gpt-oss": Architecture(gpt_oss.gpt_oss, gpt_oss.GptOssLocator),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitehybrid": _GRANITE,
    "glm4moe": Architecture(glm.glm4_moe, glm.GlmLocator),
}
