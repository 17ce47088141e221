"""The angles of the rotary position embedding."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nanoserve.worker.models.config import Rope


def rotation_table(rope: Rope, head_size: int, num_positions: int) -> Tensor:
    """[rows, the part of a head that turns]: cosines, then sines. In float32, as in training.

    A row is a position. Under longrope, long sequences' rows follow those of the short ones.
    """
    size, scaling = int(head_size * rope.share), rope.scaling
    frequencies = 1.0 / rope.theta ** (torch.arange(0, size, 2).float() / size)
    positions, magnitude = torch.arange(num_positions).float()[:, None], 1.0
    if rope.kind == "longrope":
        short = positions[: rope.short_length] * (
            frequencies / torch.tensor(scaling["short_factor"])
        )
        long = positions * (frequencies / torch.tensor(scaling["long_factor"]))
        angles = torch.cat((short, long))
        stretch = math.log(max(scaling["factor"], 1)) / math.log(max(rope.short_length, 2))
        magnitude = math.sqrt(1 + stretch)
    elif rope.kind == "default":
        angles = positions * frequencies
    else:
        kept = _share_kept(rope, frequencies)
        angles = positions * torch.lerp(frequencies / scaling["factor"], frequencies, kept)
        magnitude = _yarn_magnitude(scaling) if rope.kind == "yarn" else magnitude
    table = torch.cat((angles.cos(), angles.sin()), dim=1)
    return table.mul_(scaling.get("attention_factor", magnitude))


def _share_kept(rope: Rope, frequencies: Tensor) -> Tensor:
    """Waves that fit often into the original context stay; those that fit rarely stretch."""
    if rope.kind == "linear":
        return torch.zeros_like(frequencies)
    scaling, pairs = rope.scaling, len(frequencies)
    length = scaling["original_max_position_embeddings"] / (2 * math.pi)
    if rope.kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept: Tensor = (frequencies * length - low) / (high - low)
        return kept.clamp(0, 1)
    # YaRN blends by the pair's index, between those that turn beta_fast and beta_slow times.
    turns = torch.tensor([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)]).double()
    first, last = pairs * (length / turns).log() / math.log(rope.theta)
    if scaling["truncate"]:
        first, last = first.floor(), last.ceil()
    first, last = first.clamp(min=0), last.clamp(max=2 * pairs - 1)
    stretched: Tensor = (torch.arange(pairs) - first) / ((last - first) or 0.001)
    return (1 - stretched.clamp(0, 1)).float()


def _yarn_magnitude(scaling: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        return float((1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"]))
    return 1 + growth
