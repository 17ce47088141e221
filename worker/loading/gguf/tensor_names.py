"""Finds a tensor in a GGUF file by the name that transformers gives it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

from nanoserve.worker.loading.config_fields import RawConfig
from nanoserve.worker.loading.gguf.header import Tensors

Indices = NDArray[np.signedinteger[Any]]
Values = NDArray[np.floating[Any]]

# GGUF's name for each projection of an MLP.
PROJECTIONS = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",  # Mixtral
    "w3": "up",
    "w2": "down",
    "output_linear": "down",  # Granite
}
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(rf"(?:\w+\.)?experts\.(\d+)\.({'|'.join(PROJECTIONS)})\.weight")
_STACK = re.compile(r"(.+)\.experts\.(gate_up_proj|down_proj)")
_QKV = re.compile(r"blk\.(\d+)\.attn_([qkv])\.(weight|bias)")
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


@dataclass(frozen=True)
class TensorLocation:
    """The rows of a stored tensor that hold one of transformers' tensors, and how they changed.

    Each element of a vector counts as a row.
    """

    name: str
    # If the stored tensor holds others too, this is its shape without the inputs.
    stacked_shape: tuple[int, ...] | None = None
    first_row: int = 0
    # If the converter reorders them, these give the stored places of transformers' indices.
    move_rows: Callable[[Indices], Indices] | None = None
    move_columns: Callable[[Indices], Indices] | None = None
    # If the converter changes a vector's values, this undoes that.
    restore: Callable[[Values], Values] | None = None

    def stored_rows(self, part: range) -> Indices:
        rows = np.arange(part.start, part.stop)
        return self.first_row + (self.move_rows(rows) if self.move_rows else rows)

    def stored_columns(self, part: range) -> Indices:
        columns = np.arange(part.start, part.stop)
        return self.move_columns(columns) if self.move_columns else columns


class TensorLocator:
    """Knows how llama.cpp's converter renames, splits and stacks the tensors of every family."""

    # The names within a layer for which the `gguf` package's own map does not do.
    _RENAMED: ClassVar[Mapping[str, str]] = {}

    def __init__(self, architecture: str, config: RawConfig, tensors: Tensors) -> None:
        self._config = config
        self._tensors = tensors
        num_layers = config["num_hidden_layers"]
        self._name_map = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], num_layers)

    def locate(self, name: str) -> TensorLocation:
        """The file may lack the tensor that the result names."""
        # The package's map also knows other families' names, which our models must not find.
        if not name.startswith(("model.", "lm_head.")):
            return TensorLocation(name)
        if in_layer := _IN_LAYER.fullmatch(name):
            layer, own_name = in_layer.groups()
            if own_name in self._RENAMED:
                return TensorLocation(f"blk.{layer}.{self._RENAMED[own_name]}")
            if expert := _EXPERT.fullmatch(own_name):
                return self._locate_expert(int(layer), int(expert[1]), PROJECTIONS[expert[2]])
        stored_name = self._name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if projection := _QKV.fullmatch(stored_name):
            return self._locate_qkv(int(projection[1]), projection[2], projection[3])
        return TensorLocation(stored_name)

    def has(self, name: str) -> bool:
        """Whether the file has a tensor, be it in pieces."""
        if _STACK.fullmatch(name):
            name = name_of_expert(name, 0)
        return all(self.locate(each).name in self._tensors for each in split_name(name) or [name])

    def is_needed(self, stored_name: str) -> bool:
        """False for a tensor that nothing runs, such as those for multi-token prediction."""
        first = self._config["num_hidden_layers"]
        mtp_layers = range(first, first + self._config.get("num_nextn_predict_layers", 0))
        return layer_of(stored_name) not in mtp_layers

    def gate_and_up_outputs(self, outputs: int) -> tuple[range, range]:
        """The outputs that each of the two projections has, where transformers fuses them."""
        return range(outputs // 2), range(outputs // 2, outputs)

    def _qkv_rows(self, layer: int) -> tuple[int, int]:
        """The numbers of rows of q_proj, and of each of k_proj and v_proj."""
        config = self._config
        head_size = config["head_dim"]
        return config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size

    def _locate_qkv(self, layer: int, projection: str, suffix: str) -> TensorLocation:
        fused_name = f"blk.{layer}.attn_qkv.{suffix}"
        if fused_name not in self._tensors:
            return TensorLocation(f"blk.{layer}.attn_{projection}.{suffix}")
        query_rows, kv_rows = self._qkv_rows(layer)
        first_row = {"q": 0, "k": query_rows, "v": query_rows + kv_rows}[projection]
        return TensorLocation(fused_name, (query_rows + 2 * kv_rows,), first_row)

    def _locate_expert(self, layer: int, expert: int, projection: str) -> TensorLocation:
        # Until April 2024 each of Mixtral's experts had tensors of its own.
        if f"blk.{layer}.ffn_down.0.weight" in self._tensors:
            return TensorLocation(f"blk.{layer}.ffn_{projection}.{expert}.weight")
        num_experts = self._config["num_local_experts"]
        inner_size = self._config.get("moe_intermediate_size") or self._config["intermediate_size"]
        fused_name = f"blk.{layer}.ffn_gate_up_exps.weight"
        if projection != "down" and fused_name in self._tensors:
            first_row = (2 * expert + (projection == "up")) * inner_size
            return TensorLocation(fused_name, (num_experts, 2 * inner_size), first_row)
        rows = self._config["hidden_size"] if projection == "down" else inner_size
        name = f"blk.{layer}.ffn_{projection}_exps.weight"
        return TensorLocation(name, (num_experts, rows), expert * rows)


def layer_of(stored_name: str) -> int | None:
    layer = _LAYER.match(stored_name)
    return int(layer[1]) if layer else None


def name_of_expert(stack_name: str, index: int) -> str:
    """The name that one expert's matrix would have by itself, given that of its stack."""
    module, projection = stack_name.removesuffix(".weight").rsplit(".", 1)
    return f"{module.removesuffix('.experts')}.experts.{index}.{projection}.weight"


def split_name(name: str) -> tuple[str, str] | None:
    """If the converter splits a tensor into a gate and an up projection, returns their names."""
    # Phi-3's gate_up_proj stays whole, so only an expert's counts. The other name is Granite's.
    fused = "gate_up_proj" if ".experts." in name and "gate_up_proj" in name else "input_linear"
    if fused not in name:
        return None
    return name.replace(fused, "gate_proj"), name.replace(fused, "up_proj")


def subtract_one(values: Values) -> Values:
    """The converter added 1 in float32, so adding it again gives the file's exact value."""
    return values - 1
