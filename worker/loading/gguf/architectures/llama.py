"""Llama, as which Mistral and Mixtral are stored too."""

from dataclasses import replace

import numpy as np

from nanoserve.worker.loading.gguf.architectures.shared import Fields, expert_counts, shared_fields
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.tensor_names import Indices, TensorLocation, TensorLocator


def llama(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    """A window sets Mistral apart, and experts Mixtral."""
    fields = shared_fields(keys, tensors)
    fields["sliding_window"] = keys.read_optional("attention.sliding_window", int)
    if keys.get("expert_count"):
        return fields | expert_counts(keys) | {"architectures": ["MixtralForCausalLM"]}
    if fields["sliding_window"]:
        return fields | {"architectures": ["MistralForCausalLM"]}
    has_mlp_bias = "blk.0.ffn_down.bias" in tensors
    return fields | {"architectures": ["LlamaForCausalLM"], "mlp_bias": has_mlp_bias}


class LlamaLocator(TensorLocator):
    """The converter interleaves the two halves of each head of the queries and the keys.

    llama.cpp's RoPE for Llama rotates neighbouring elements, where transformers pairs the halves.
    """

    def locate(self, name: str) -> TensorLocation:
        location = super().locate(name)
        is_rotated = ".q_proj." in name or ".k_proj." in name
        return replace(location, move_rows=self._interleave) if is_rotated else location

    def _interleave(self, rows: Indices) -> Indices:
        head_size: int = self._config["head_dim"]
        head, place = np.divmod(rows, head_size)
        half, pair = np.divmod(place, head_size // 2)
        moved: Indices = head * head_size + 2 * pair + half
        return moved
