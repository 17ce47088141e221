"""Qwen3.5 and Qwen3-Next, in which most layers are gated delta nets."""

import re
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from nanoserve.worker.loading.gguf.architectures.shared import (
    Fields,
    expert_counts,
    partial_rope,
    shared_fields,
    without_mtp_layers,
)
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.tensor_names import (
    Indices,
    TensorLocation,
    TensorLocator,
    Values,
    subtract_one,
)

_DELTA_NET = re.compile(r"model\.layers\.(\d+)\.linear_attn\.(\w+)(\.weight)?")
# The converter may join two projections. Each has the joined tensor's name, and its place there.
_JOINED = {
    "in_proj_qkv": ("attn_qkv_gate", 0),
    "in_proj_z": ("attn_qkv_gate", 1),
    "in_proj_b": ("ssm_beta_alpha", 0),
    "in_proj_a": ("ssm_beta_alpha", 1),
}


def qwen3_5(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    fields = _with_delta_nets(keys, shared_fields(keys, tensors))
    return fields | {"architectures": ["Qwen3_5ForCausalLM"]}


def qwen3_5_moe(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    keys.allow("feed_forward_length")  # No layer is dense.
    expert_size = keys.read("expert_feed_forward_length", int)
    fields = _with_delta_nets(keys, shared_fields(keys, tensors, expert_size)) | expert_counts(keys)
    return fields | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_experts": fields["num_local_experts"],
        "moe_intermediate_size": expert_size,
        "shared_expert_intermediate_size": keys.read("expert_shared_feed_forward_length", int),
    }


def qwen3_next(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    """Only the first files have in_proj_qkvz whole.

    Later ones split it as Qwen3.5 does, into two tensors whose types may differ. The families
    differ in nothing else that a file can hold, so such a file is a Qwen3.5.
    """
    fields = qwen3_5_moe(keys, tensors)
    if not any(name.endswith(".ssm_in.weight") for name in tensors):
        return fields
    return fields | {
        "architectures": ["Qwen3NextForCausalLM"],
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _with_delta_nets(keys: ArchitectureKeys, shared: Fields) -> Fields:
    # The sections divide a head among an image's three coordinates, which are equal for text.
    keys.allow("rope.dimension_sections")
    key_heads = keys.read("ssm.group_count", int)
    value_heads = keys.read("ssm.time_step_rank", int)
    num_values = keys.read("ssm.inner_size", int)
    if value_heads % key_heads or num_values % value_heads:
        raise keys.refusal("ssm.time_step_rank")
    fields = without_mtp_layers(keys, shared)
    layer_types = _read_layer_types(keys, shared["num_hidden_layers"])
    return fields | {
        "layer_types": layer_types[: fields["num_hidden_layers"]],
        "rope_parameters": partial_rope(keys, shared),
        "linear_conv_kernel_dim": keys.read("ssm.conv_kernel", int),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.read("ssm.state_size", int),
        "linear_value_head_dim": num_values // value_heads,
    }


def _read_layer_types(keys: ArchitectureKeys, num_layers: int) -> list[str]:
    """The last layer of each period has attention, unless the file lists the layers."""
    period = keys.read("full_attention_interval", int, 4)
    usual = [(layer + 1) % period != 0 for layer in range(num_layers)]
    is_recurrent = keys.read("attention.recurrent_layers", list, usual)
    if len(is_recurrent) != num_layers:
        raise keys.refusal("attention.recurrent_layers")
    return ["linear_attention" if each else "full_attention" for each in is_recurrent]


def _log_of_negative(values: Values) -> Values:
    """The converter stores -exp(A_log)."""
    return np.log(-values)


class _DeltaNetLocator(TensorLocator):
    """Undoes what the converter does to both families."""

    _RENAMED: ClassVar = {"linear_attn.dt_bias": "ssm_dt.bias"}

    def locate(self, name: str) -> TensorLocation:
        location = super().locate(name)
        if delta_net := _DELTA_NET.fullmatch(name):
            if delta_net[2] == "A_log":
                location = replace(location, restore=_log_of_negative)
            return self._locate_in_delta_net(int(delta_net[1]), delta_net[2], location)
        # Every norm but a delta net's adds 1 to its weights, and the converter does so beforehand.
        return replace(location, restore=subtract_one) if name.endswith("norm.weight") else location

    def _locate_in_delta_net(self, layer: int, part: str, usual: TensorLocation) -> TensorLocation:
        """`part` is a name such as in_proj_z, and `usual` is where its name alone leads."""
        raise NotImplementedError

    def _qkv_rows(self, layer: int) -> tuple[int, int]:
        """q_proj also has the gate of each head's output."""
        query_rows, kv_rows = super()._qkv_rows(layer)
        return 2 * query_rows, kv_rows

    @property
    def _heads(self) -> tuple[int, int]:
        """The numbers of key heads and of value heads."""
        return self._config["linear_num_key_heads"], self._config["linear_num_value_heads"]


class Qwen3NextLocator(_DeltaNetLocator):
    """Finds Qwen3.5's in_proj_b and in_proj_a in in_proj_ba, where they alternate by key head."""

    def _locate_in_delta_net(self, layer: int, part: str, usual: TensorLocation) -> TensorLocation:
        if part not in ("in_proj_b", "in_proj_a"):
            return usual
        key_heads, value_heads = self._heads
        run = value_heads // key_heads
        return TensorLocation(
            f"blk.{layer}.ssm_ba.weight",
            stacked_shape=(2 * value_heads,),
            first_row=run if part == "in_proj_a" else 0,
            move_rows=lambda heads: heads + heads // run * run,
        )


class Qwen35Locator(_DeltaNetLocator):
    """The converter reorders the value heads, in every tensor that has them.

    transformers keeps each key head's value heads together. A file has the first value head of
    every key head, then the second of every one, and so on.
    """

    def _locate_in_delta_net(self, layer: int, part: str, usual: TensorLocation) -> TensorLocation:
        key_heads, value_heads = self._heads
        value_size = self._config["linear_value_head_dim"]
        num_values = value_heads * value_size
        first_value = 2 * key_heads * self._config["linear_key_head_dim"]

        location = usual
        joined_name, place = _JOINED.get(part, ("", 0))
        if (joined := f"blk.{layer}.{joined_name}.weight") in self._tensors:
            sizes = value_heads, value_heads
            if joined_name == "attn_qkv_gate":
                sizes = first_value + num_values, num_values
            location = TensorLocation(joined, (sum(sizes),), first_row=place * sizes[0])

        if key_heads == value_heads or part == "norm":
            return location
        if part == "out_proj":
            return replace(location, move_columns=partial(self._move_heads, value_size, 0))
        if part in ("in_proj_qkv", "conv1d"):
            return replace(location, move_rows=partial(self._move_heads, value_size, first_value))
        head_size = value_size if part == "in_proj_z" else 1
        return replace(location, move_rows=partial(self._move_heads, head_size, 0))

    def _move_heads(self, head_size: int, first_value: int, indices: Indices) -> Indices:
        """The value heads begin at `first_value`, and whatever comes before them stays."""
        key_heads, value_heads = self._heads
        head, place = np.divmod(indices - first_value, head_size)
        key_head, member = np.divmod(head, value_heads // key_heads)
        moved = first_value + (member * key_heads + key_head) * head_size + place
        return np.where(indices < first_value, indices, moved)
