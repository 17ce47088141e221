"""Reads a model's `tp_plan`, which says how transformers splits its layers over ranks."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.matching import keeps_features_apart
from nanoserve.worker.models.transformers_model.skeleton import Skeleton

# A layer of these styles takes and gives whole tensors, so it is split whatever its neighbours do.
_SELF_CONTAINED_STYLES = "colwise_gather_output", "rowwise_split_input"


class Split(NamedTuple):
    """How a linear layer or a parameter is split, by the plan's name for it, and our shard."""

    style: str
    shard: Shard


def plan_splits(parts: Parts, skeleton: Skeleton, linears: Collection[str]) -> dict[str, Split]:
    """Returns the splits by name. Whatever is not among them stays whole on every rank.

    `linears` are the layers that run on our kernels, which alone can be split.
    """
    if parts.group.tp_size == 1:
        return {}
    splits = {}
    # By module. Its colwise layers feed its rowwise ones, so all of them are split or none is.
    blocks: defaultdict[str, dict[str, Split]] = defaultdict(dict)
    for name, whole in _planned_layers(skeleton).items():
        if whole.style not in _SELF_CONTAINED_STYLES:
            blocks[name.rpartition(".")[0]][name] = whole
        elif name in linears and whole.shard.total >= parts.group.tp_size:
            splits[name] = Split(whole.style, parts.shard(whole.shard.total))

    parameters = {name for name, _ in skeleton.model.named_parameters()}
    head_groups = _count_head_groups(skeleton, blocks)
    for block_name, layers in blocks.items():
        has_both_ends = {whole.style for whole in layers.values()} == {"colwise", "rowwise"}
        if not has_both_ends or not all(name in linears or name in parameters for name in layers):
            continue
        # A shard has whole units, which are single features, or KV heads with their queries.
        num_units = math.gcd(*(whole.shard.total for whole in layers.values()))
        block = skeleton.model.get_submodule(block_name)
        if _is_attention(skeleton, block_name):
            num_units = 1 if _has_norm_by_head(block) else math.gcd(num_units, head_groups)
        # The plan may be wrong. Gemma 3n's splits an MLP that takes the mean of its features.
        elif not keeps_features_apart(block, [name.rpartition(".")[2] for name in layers]):
            continue
        if num_units >= parts.group.tp_size:
            units = parts.shard(num_units)
            for name, whole in layers.items():
                splits[name] = Split(whole.style, units.times(whole.shard.total // num_units))
    return splits


def _planned_layers(skeleton: Skeleton) -> dict[str, Split]:
    """The layers and parameters that the plan splits, each with the whole of that dimension."""
    plan = skeleton.model.tp_plan or {}
    members = [*skeleton.body_modules(), *skeleton.body.named_parameters(skeleton.body_name)]
    planned = {}
    for name, member in members:
        style = plan.get(re.sub(r"\.\d+\.", ".*.", name)) or plan.get(name, "")
        style = style.removeprefix("unit_")  # Our shards always have whole heads.
        if style in ("colwise", "rowwise", *_SELF_CONTAINED_STYLES):
            weight = member if isinstance(member, nn.Parameter) else getattr(member, "weight", None)
            if weight is not None:
                size = weight.shape[0 if style.startswith("colwise") else -1]
                planned[name] = Split(style, Shard.whole(size))
    return planned


def _count_head_groups(skeleton: Skeleton, blocks: dict[str, dict[str, Split]]) -> int:
    """The most equal groups that the heads of every layer form, each with whole KV heads.

    All layers are split alike, because one may attend to the keys of another.
    """
    config = skeleton.text_config.to_dict()
    counts = [config.get("num_key_value_heads") or skeleton.text_config.num_attention_heads]
    for block_name, layers in blocks.items():
        head_size = getattr(skeleton.model.get_submodule(block_name), "head_dim", None)
        if head_size and _is_attention(skeleton, block_name):
            sizes = [whole.shard.total for whole in layers.values()]
            counts += [size // head_size for size in sizes if size % head_size == 0]
    return math.gcd(*counts)


def _has_norm_by_head(attention: nn.Module) -> bool:
    """Such a norm's weight is [heads, head size], and no plan splits it."""
    norms = [each for each in attention.modules() if "Norm" in type(each).__name__]
    return any(weight.dim() > 1 for norm in norms for weight in norm.parameters())


def _is_attention(skeleton: Skeleton, name: str) -> bool:
    module_class = type(skeleton.model.get_submodule(name)).__name__
    return bool(re.search("attn|attention", f"{name} {module_class}".lower()))
