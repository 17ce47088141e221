"""Describes a rotary position embedding (RoPE), without torch. rotary.py computes its table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nanoserve.worker.loading.config_fields import RawConfig, read, refuse, supported

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# The supported RoPE types, each with the numbers that it needs and those that it may have.
_ROPE_TYPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH), ()),
    "yarn": (
        ("factor", _ORIGINAL_LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
    "longrope": (("factor", _ORIGINAL_LENGTH), ("attention_factor",)),
    "dynamic": (("factor", _ORIGINAL_LENGTH), ()),
    "proportional": ((), ("factor",)),
}


@dataclass(frozen=True)
class Rope:
    """The parameters of a rotary position embedding."""

    kind: str  # a key of _ROPE_TYPES
    theta: float
    scaling: Mapping[str, Any]  # the parameters of that type, by their names in config.json
    rotary_fraction: float = 1.0  # the part of each head that is rotated

    @property
    def short_length(self) -> int:
        """Sequences up to this length use other angles. It is 0 if all use the same."""
        return int(self.scaling[_ORIGINAL_LENGTH]) if self.kind in ("longrope", "dynamic") else 0

    @property
    def stretched_length(self) -> int:
        """The context that the scaling is made for, if config.json may not say so. Otherwise 0.

        Dynamic RoPE and Qwen's instructions for YaRN leave max_position_embeddings as it was.
        """
        if self.kind not in ("yarn", "dynamic"):
            return 0
        return int(min(self.scaling["factor"] * self.scaling[_ORIGINAL_LENGTH], 2**31 - 1))


# For a model without position embeddings (NoPE). It rotates no part of a head.
NO_ROPE = Rope("default", theta=1.0, scaling={}, rotary_fraction=0.0)


def read_rope(
    parameters: RawConfig, max_positions: int, head_size: int, may_be_partial: bool = False
) -> Rope:
    """Checks transformers' `rope_parameters`, for most of which the library itself only warns.

    `may_be_partial` is for a family whose attention can rotate only a part of each head.
    """
    kind = supported("RoPE type", parameters.get("rope_type"), *_ROPE_TYPES)
    if kind in ("yarn", "longrope") and parameters.get("factor") is None:
        factor = max_positions / read(parameters, _ORIGINAL_LENGTH, int)
        parameters = {**parameters, "factor": factor}
    if kind == "dynamic":
        parameters = {**parameters, _ORIGINAL_LENGTH: max_positions}  # as in transformers
        if read(parameters, "factor", float) <= 1:
            kind = "default"  # No sequence is long enough to be scaled.
    needed, optional = _ROPE_TYPES[kind]
    names = [*needed, *(name for name in optional if parameters.get(name))]
    scaling = {name: read(parameters, name, float) for name in names}

    fraction = read(parameters, "partial_rotary_factor", float, 1.0)
    if kind == "proportional" and fraction <= 1:
        # Its pairs of elements span the whole head, and only the fastest of them turn.
        scaling["partial_rotary_factor"] = fraction
        fraction = 1.0
    # For other families transformers ignores the factor, or fails on it if RoPE is scaled.
    if not may_be_partial:
        fraction = 1.0 if kind == "default" else supported("partial_rotary_factor", fraction, 1.0)
    rotary_size = int(head_size * min(fraction, 1))
    if fraction > 1 or rotary_size % 2 or rotary_size == 0:
        refuse("partial_rotary_factor", "a share of the head that is an even size", fraction)

    if kind == "yarn":
        scaling["truncate"] = read(parameters, "truncate", bool, True)
    if kind == "longrope":
        for name in "short_factor", "long_factor":
            scaling[name] = _read_factors(parameters, name, rotary_size // 2)
    # This key is our own. A GGUF file stores a divisor for each frequency, under any type.
    if "frequency_factors" in parameters:
        factors = _read_factors(parameters, "frequency_factors", rotary_size // 2)
        scaling["frequency_factors"] = factors
    return Rope(kind, read(parameters, "rope_theta", float, 10000.0), scaling, fraction)


def _read_factors(parameters: RawConfig, name: str, count: int) -> list[float]:
    factors = read(parameters, name, list)
    if len(factors) != count:
        refuse(name, f"a list of {count} numbers", factors)
    return [read({name: factor}, name, float) for factor in factors]
