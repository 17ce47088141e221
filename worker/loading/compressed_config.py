"""Reads and writes the `quantization_config` of compressed-tensors, for symmetric int8."""

from collections.abc import Iterable, Mapping
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.config_fields import read, refuse, supported

_METHOD = "compressed-tensors"
_FORMATS = "int-quantized", "pack-quantized", "naive-quantized"


def read_group_sizes(raw: Mapping[str, Any]) -> set[int] | None:
    """Checks that we can load the weights, and returns the sizes of their quantization groups.

    The set is empty if all scales are per channel or per tensor. None means no quantization.
    """
    # Checkpoints from 2024 have `compression_config`, and the status "frozen".
    config = read(raw, "quantization_config", dict, raw.get("compression_config") or {})
    if not config:
        return None
    try:
        supported("quant_method", config.get("quant_method"), _METHOD)
        supported("quantization_status", config.get("quantization_status"), "compressed", "frozen")
        if read(config, "sparsity_config", dict, {}).get("format", "dense") != "dense":
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, "sparsity_config is not supported")
        for extra in "kv_cache_scheme", "transform_config":
            if config.get(extra):
                raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{extra} is not supported")
        groups = read(config, "config_groups", dict)
        return {_group_size(read(groups, name, dict), config) for name in groups} - {0}
    except NanoserveError as error:
        raise NanoserveError(error.reason, f"quantization_config: {error}") from error


def describe_int8(targets: Mapping[str, list[str]], ignored: Iterable[str]) -> dict[str, Any]:
    """The config for a checkpoint that we write. `targets` maps each format to its modules.

    It describes only the weights, because the library would quantize activations more coarsely.
    """
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    groups = [
        {"format": format_name, "targets": modules, "weights": weights}
        for format_name, modules in targets.items()
    ]
    return {
        "quant_method": _METHOD,
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(groups) > 1 else groups[0]["format"],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(ignored),
    }


def _group_size(group: Mapping[str, Any], config: Mapping[str, Any]) -> int:
    """Checks one entry of `config_groups`. Returns 0 if its scales are not by group."""
    supported("format", group.get("format") or config.get("format"), *_FORMATS)
    weights = read(group, "weights", dict)
    for scheme in weights, read(group, "input_activations", dict, {}):
        supported("num_bits", scheme.get("num_bits", 8), 8)
        supported("type", scheme.get("type", "int"), "int")
    supported("symmetric", weights.get("symmetric", True), True)
    supported("actorder", weights.get("actorder") or None, None, "weight", "static")
    if group.get("output_activations"):
        refuse("output_activations", "null", group["output_activations"])
    strategy = supported("strategy", weights.get("strategy"), "channel", "group", "tensor")
    return int(read(weights, "group_size", int)) if strategy == "group" else 0
