"""Finds each token's rows in an encoder's tables of positions and token types."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.int64]


@dataclass(frozen=True)
class EncoderInputs:
    """How one encoder numbers its tokens. All arrays are [tokens], and hold whole sequences."""

    padding_id: int | None  # as in EncoderConfig
    has_token_types: bool

    def position_rows(self, token_ids: _Array, positions: _Array) -> _Array:
        if self.padding_id is None:
            return positions
        # No sequence is padded, but a text may spell out the padding token.
        is_counted = token_ids != self.padding_id
        counts_before = is_counted.cumsum() - is_counted
        sequence_starts = np.arange(len(positions)) - positions
        own_counts = counts_before - counts_before[sequence_starts] + 1
        return np.where(is_counted, self.padding_id + own_counts, self.padding_id)

    def token_types(self, positions: _Array, second_segment_starts: _Array) -> _Array:
        is_second = (second_segment_starts > 0) & (positions >= second_segment_starts)
        return (is_second & self.has_token_types).astype(np.int64)
