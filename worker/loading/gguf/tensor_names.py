"""Finds a tensor in a GGUF file by the name that transformers gives it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import gguf

from nanoserve.worker.loading.config_fields import RawConfig

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_INTERLEAVING = "llama", "granite", "granitemoe", "granitehybrid"  # see `interleaved_head_size`
_SHIFTING_NORMS = "gemma2", "gemma3"

_PROJECTIONS = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",  # Mixtral
    "w3": "up",
    "w2": "down",
    "output_linear": "down",  # Granite
}
_PROJECTION = rf"({'|'.join(_PROJECTIONS)})\.weight"
_EXPERT = re.compile(rf"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.{_PROJECTION}")
_SHARED_MLP = re.compile(rf"model\.layers\.(\d+)\.shared_mlp\.{_PROJECTION}")
_SELECTION_BIAS = re.compile(r"model\.layers\.(\d+)\.mlp\.gate\.e_score_correction_bias")
_GATE_AND_UP = "input_linear.weight"  # Granite fuses the two, and the converter splits them.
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
    # If this is set, the two halves of each head of this size are interleaved. llama.cpp's RoPE for
    # Llama rotates neighbouring elements, where transformers pairs the halves.
    interleaved_head_size: int = 0
    shift: float = 0.0  # The converter added this to every value.


class TensorLocator:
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
            return self._locate_expert(int(expert[1]), int(expert[2]), _PROJECTIONS[expert[3]])
        if mlp := _SHARED_MLP.fullmatch(name):
            suffix = "_shexp" if self._config.get("num_local_experts") else ""
            return TensorLocation(f"blk.{mlp[1]}.ffn_{_PROJECTIONS[mlp[2]]}{suffix}.weight")
        if bias := _SELECTION_BIAS.fullmatch(name):
            return TensorLocation(f"blk.{bias[1]}.exp_probs_b.bias")
        # The package's map also knows other families' names, which our models must not find.
        if not name.startswith(("model.", "lm_head.")):
            return TensorLocation(name)
        stored_name = self._name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if projection := _QKV.fullmatch(stored_name):
            return self._locate_qkv(*projection.groups())
        is_shifted = self._architecture in _SHIFTING_NORMS and name.endswith("norm.weight")
        return TensorLocation(stored_name, shift=1.0 if is_shifted else 0.0)

    def is_for_mtp(self, stored_name: str) -> bool:
        """Whether a tensor is in a layer for multi-token prediction, which nothing runs."""
        first = self._config["num_hidden_layers"]
        mtp_layers = range(first, first + self._config.get("num_nextn_predict_layers", 0))
        return layer_of(stored_name) in mtp_layers

    def _locate_qkv(self, layer: str, projection: str, suffix: str) -> TensorLocation:
        head_size = self._config["head_dim"]
        is_interleaved = self._architecture in _INTERLEAVING and projection != "v"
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
        # Until April 2024 each of Mixtral's experts had tensors of its own.
        if f"blk.{layer}.ffn_down.0.weight" in self._stored_names:
            return TensorLocation(f"blk.{layer}.ffn_{projection}.{expert}.weight")
        num_experts = self._config["num_local_experts"]
        inner_size = self._config.get("moe_intermediate_size") or self._config["intermediate_size"]
        fused_name = f"blk.{layer}.ffn_gate_up_exps.weight"
        if projection != "down" and fused_name in self._stored_names:
            first_row = (2 * expert + (projection == "up")) * inner_size
            return TensorLocation(fused_name, (num_experts, 2 * inner_size), first_row)
        rows = self._config["hidden_size"] if projection == "down" else inner_size
        name = f"blk.{layer}.ffn_{projection}_exps.weight"
        return TensorLocation(name, (num_experts, rows), expert * rows)


def layer_of(stored_name: str) -> int | None:
    layer = _LAYER.match(stored_name)
    return int(layer[1]) if layer else None


def name_of_expert(stack_name: str, index: int) -> str:
    """The name by which `locate` finds one expert's matrix, given that of Granite's stack."""
    module, projection, suffix = stack_name.rsplit(".", 2)
    return f"{module}.experts.{index}.{projection}.{suffix}"


def names_of_halves(name: str) -> tuple[str, str] | None:
    """If the converter splits this matrix by its rows, returns names that `locate` finds."""
    if not name.endswith(f".{_GATE_AND_UP}"):
        return None
    prefix = name.removesuffix(_GATE_AND_UP)
    return f"{prefix}gate_proj.weight", f"{prefix}up_proj.weight"
