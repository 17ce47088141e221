"""What a layer keeps of each sequence from one step to the next."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values: those of the last `window` tokens, or of all tokens if that is 0."""

    num_kv_heads: int
    head_size: int
    window: int = 0


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state of a fixed size, in rows of floats. No row straddles two blocks."""

    num_rows: int
    row_size: int


CacheSpec = AttentionSpec | StateSpec
