"""Finds a tensor in a GGUF file by the name that transformers gives it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import gguf

from nanoserve.worker.loading.config_fields import RawConfig

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")
_QKV = re.compile(r"blk\.(\d+)\.attn_([qkv])\.(weight|bias)")


@dataclass(frozen=True)
class TensorLocation:
    """The rows of a stored tensor that hold one of transformers' tensors, and how they changed.

    Each element of a vector counts as a row.
    """

    name: str
    # If the stored tensor holds others too, this is its shape without the inputs.
    stacked_shape: tuple[int, ...] | None = None
    first_row: int = 0
    # If this is set, the two halves of each head of this size are interleaved. llama.cpp's RoPE for
    # Llama rotates neighbouring elements, where transformers pairs the halves.
    interleaved_head_size: int = 0
    shift: float = 0.0  # The converter added this to every value.


class TensorNames:
    """Knows how llama.cpp's converter renames, stacks and changes one model's tensors."""

    def __init__(self, architecture: str, config: RawConfig, stored_names: Collection[str]) -> None:
        self._architecture = architecture
        self._config = config
        self._stored_names = stored_names
        num_layers = config["num_hidden_layers"]
        self._name_map = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], num_layers)

    def locate(self, name: str) -> TensorLocation:
        """The file may lack the tensor that the result names."""
        if expert := _EXPERT.fullmatch(name):
            return self._locate_expert(int(expert[1]), int(expert[2]), expert[3])
        # The package's map also knows other families' names, which our models must not find.
        if not name.startswith(("model.", "lm_head.")):
            return TensorLocation(name)
        stored_name = self._name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if projection := _QKV.fullmatch(stored_name):
            return self._locate_qkv(*projection.groups())
        is_shifted = self._architecture == "gemma3" and name.endswith("norm.weight")
        return TensorLocation(stored_name, shift=1.0 if is_shifted else 0.0)

    def _locate_qkv(self, layer: str, projection: str, suffix: str) -> TensorLocation:
        head_size = self._config["head_dim"]
        is_interleaved = self._architecture == "llama" and projection != "v"
        interleaved = head_size if is_interleaved else 0
        fused_name = f"blk.{layer}.attn_qkv.{suffix}"
        if fused_name not in self._stored_names:
            name = f"blk.{layer}.attn_{projection}.{suffix}"
            return TensorLocation(name, interleaved_head_size=interleaved)
        query_rows = self._config["num_attention_heads"] * head_size
        kv_rows = self._config["num_key_value_heads"] * head_size
        first_row = {"q": 0, "k": query_rows, "v": query_rows + kv_rows}[projection]
        return TensorLocation(fused_name, (query_rows + 2 * kv_rows,), first_row, interleaved)

    def _locate_expert(self, layer: int, expert: int, projection: str) -> TensorLocation:
        num_experts = self._config["num_local_experts"]
        rows = self._config["hidden_size" if projection == "down" else "moe_intermediate_size"]
        name = f"blk.{layer}.ffn_{projection}_exps.weight"
        return TensorLocation(name, (num_experts, rows), expert * rows)
