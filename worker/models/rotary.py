"""The table of cosines and sines for the rotary position embedding (RoPE)."""

import torch
from torch import Tensor

from nanoserve.worker.device.memory import check_rope_table_fits
from nanoserve.worker.loading.transformers_files import build_config
from nanoserve.worker.models.rope_config import Rope


def rotation_table(rope: Rope, head_size: int, num_positions: int) -> Tensor:
    """Returns float32 [rows, rotary size]. Each row has a position's cosines, then its sines.

    Longrope and dynamic RoPE have two sets of angles. The rows for short sequences come first, and
    then those for long sequences, from position 0 again.
    """
    rotary_size = int(head_size * rope.rotary_fraction)
    check_rope_table_fits(num_positions, rotary_size)
    positions = torch.arange(num_positions).float()[:, None]
    # transformers changes dynamic RoPE with every token, and keeps the keys of the earlier angles.
    # Its answers so depend on chunking and caching. As in vLLM, ours are those of the full context.
    long_length = max(rope.stretched_length, rope.short_length + 1)
    frequencies, magnitude = _frequencies(rope, rotary_size, long_length)
    angles = positions * frequencies
    if rope.short_length:
        short_frequencies, _ = _frequencies(rope, rotary_size, rope.short_length)
        angles = torch.cat((positions[: rope.short_length] * short_frequencies, angles))
    return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(magnitude)


def _frequencies(rope: Rope, rotary_size: int, seq_len: int) -> tuple[Tensor, float]:
    """The angle per position of each pair of elements, and a factor for the whole table."""
    frequencies, magnitude = _frequencies_of_type(rope, rotary_size, seq_len)
    if divisors := rope.scaling.get("frequency_factors"):
        frequencies = frequencies / torch.tensor(divisors)
    return frequencies, magnitude


def _frequencies_of_type(rope: Rope, rotary_size: int, seq_len: int) -> tuple[Tensor, float]:
    unscaled = 1.0 / rope.theta ** (torch.arange(0, rotary_size, 2).float() / rotary_size)
    if rope.kind == "default":
        return unscaled, 1.0
    if rope.kind == "proportional":
        num_turning_pairs = int(rope.scaling["partial_rotary_factor"] * rotary_size // 2)
        unscaled[num_turning_pairs:] = 0
        return unscaled / rope.scaling.get("factor", 1.0), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow to import

    # transformers' functions take their parameters from a config. Any class with RoPE will do.
    parameters = {"rope_type": rope.kind, "rope_theta": rope.theta, **rope.scaling}
    values = {"head_dim": rotary_size, "rope_parameters": parameters}
    if rope.kind == "dynamic":
        values["max_position_embeddings"] = rope.short_length
    return ROPE_INIT_FUNCTIONS[rope.kind](build_config("LlamaConfig", values), seq_len=seq_len)
