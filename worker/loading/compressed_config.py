"""Reads the `quantization_config` of compressed-tensors."""

from collections.abc import Iterable
from dataclasses import dataclass

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.config_fields import (
    Block,
    RawConfig,
    read,
    read_block,
    read_values,
    refuse_if_set,
    supported,
)

_PACKED_INTEGERS = "pack-quantized"
# The formats in which each type of number is stored, with the widths that each can have.
_FORMATS: dict[str, dict[str, Iterable[int]]] = {
    "int": {
        "int-quantized": range(2, 9),
        _PACKED_INTEGERS: range(2, 9),
        "naive-quantized": range(2, 9),
    },
    "float": {
        "float-quantized": [8],
        "naive-quantized": [8],
        "mxfp8-quantized": [8],
        "mxfp4-pack-quantized": [4],
        "nvfp4-pack-quantized": [4],
    },
}


@dataclass(frozen=True)
class CompressedScheme:
    """How the weights of one entry of `config_groups` are stored."""

    name: str  # int2 to int8, fp8, mxfp8, mxfp4 or nvfp4
    bits: int
    is_packed: bool  # Whether several codes share an element of the stored tensor.
    block: Block | None  # The weights that share a scale, unless that is a channel or the tensor.
    has_zero_points: bool
    has_act_order: bool  # Whether `weight_g_idx` assigns the inputs to their groups.


def read_schemes(config: RawConfig) -> list[CompressedScheme]:
    """Checks that we can load the weights, and returns the schemes that they use.

    What the config says about activations and the KV cache is not read. The weights mean the same
    without it, and the kernels choose their own scales at run time.
    """
    # Checkpoints from 2024 have the status "frozen".
    supported("quantization_status", config.get("quantization_status"), "compressed", "frozen")
    if read(config, "sparsity_config", dict, {}).get("format", "dense") != "dense":
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, "sparsity_config is not supported")
    refuse_if_set(config, "transform_config")
    groups = read_values(read(config, "config_groups", dict, {}))
    return [_read_scheme(group, config) for group in groups if group.get("weights") is not None]


def _read_scheme(group: RawConfig, config: RawConfig) -> CompressedScheme:
    weights = read(group, "weights", dict)
    number_type = supported("type", weights.get("type", "int"), *_FORMATS)
    formats = _FORMATS[number_type]
    format_name = supported("format", group.get("format") or config.get("format"), *formats)
    bits = supported("num_bits", read(weights, "num_bits", int, 8), *formats[format_name])
    is_symmetric = read(weights, "symmetric", bool, True)
    if number_type == "int":
        name = f"int{bits}"
    else:
        supported("symmetric", is_symmetric, True)
        name = format_name.partition("-")[0] if "fp" in format_name else "fp8"
    # With "weight" and its alias "static", the order mattered only during calibration.
    by_group = "group", "dynamic", True
    order = supported(
        "actorder", weights.get("actorder") or None, None, "weight", "static", *by_group
    )
    return CompressedScheme(
        name=name,
        bits=bits,
        is_packed=format_name.endswith(_PACKED_INTEGERS),
        block=_read_scale_block(weights),
        has_zero_points=not is_symmetric,
        has_act_order=order in by_group,
    )


def _read_scale_block(weights: RawConfig) -> Block | None:
    strategies = "channel", "tensor", "group", "tensor_group", "block"
    strategy = supported("strategy", weights.get("strategy"), *strategies)
    if strategy == "block":
        return read_block(weights, "block_structure")
    if strategy in ("group", "tensor_group"):
        return Block(1, read(weights, "group_size", int))
    return None
