"""Reads the quantization configs of GPTQ and AWQ, which share most of their keys."""

from dataclasses import dataclass

from nanoserve.worker.loading.config_fields import (
    Block,
    RawConfig,
    read,
    read_values,
    refuse_if_set,
    supported,
)

_ONE_GROUP = -1  # As a group size, this means that all the inputs share a scale.


@dataclass(frozen=True)
class GptqOptions:
    """How a GPTQ checkpoint's matrices are stored. `dynamic` may add widths and group sizes."""

    widths: frozenset[int]  # in bits
    blocks: frozenset[Block]
    stores_zeros_less_one: bool  # True in the first version of the format.
    is_symmetric: bool
    has_act_order: bool


def read_gptq_options(config: RawConfig) -> GptqOptions:
    # The last two need a Hadamard transform and a low-rank correction at run time.
    refuse_if_set(config, "is_marlin_format", "rotation", "adapter")
    supported("pack_dtype", config.get("pack_dtype") or "int32", "int32")
    layout = _read_layout(config, "gptq", "gptq_v2")
    variants = _read_variants(config)
    widths = [supported("bits", read(each, "bits", int), 2, 3, 4, 8) for each in variants]
    return GptqOptions(
        widths=frozenset(widths),
        blocks=frozenset(block for each in variants for block in _read_group(each)),
        stores_zeros_less_one=layout == "gptq",
        is_symmetric=read(config, "sym", bool, False),
        has_act_order=read(config, "desc_act", bool, False),
    )


def read_awq_blocks(config: RawConfig) -> list[Block]:
    """Checks that we can load the weights, and returns the groups in which they share scales."""
    refuse_if_set(config, "rotation", "adapter")
    _read_layout(config, "gemm")
    # llm-awq has a layout of its own, and Quark can leave out AWQ's reordering of the outputs.
    if config.get("backend") == "llm-awq":
        supported("backend", "llm-awq", "autoawq")
    supported("pack_method", config.get("pack_method") or "reorder", "reorder")
    variants = _read_variants(config)
    for variant in variants:
        supported("bits", read(variant, "bits", int, 4), 4)
    return [block for each in variants for block in _read_group(each)]


def _read_variants(config: RawConfig) -> list[RawConfig]:
    """The config, and a copy with each set of changes that `dynamic` makes for some modules."""
    dynamic = read(config, "dynamic", dict, {})
    # The keys are patterns of module names, and those that start with "-:" exclude modules.
    changes = {key: value for key, value in dynamic.items() if not key.startswith("-:")}
    return [config, *({**config, **each} for each in read_values(changes))]


def _read_layout(config: RawConfig, *choices: str) -> str:
    """Libraries name the layout by three keys. The first of `choices` is the default."""
    layout = choices[0]
    for key in "checkpoint_format", "format", "version":
        if config.get(key) is not None:
            layout = supported(key, read(config, key, str).lower(), *choices)
            choices = (layout,)  # The other keys must agree.
    return layout


def _read_group(config: RawConfig) -> list[Block]:
    if config.get("group_size") == _ONE_GROUP:
        return []
    return [Block(1, read(config, "group_size", int, 128))]
