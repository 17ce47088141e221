"""The sets of tokens that a grammar allows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# A bit for each token of the vocabulary, lowest bit first. A set bit allows the token.
Bitmask = NDArray[np.uint8]


def bitmask_of(token_ids: Sequence[int]) -> Bitmask:
    """Returns the shortest bitmask that allows these tokens."""
    bits = np.zeros(max(token_ids, default=0) + 1, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little")


def is_allowed(bitmask: Bitmask, token_id: int) -> bool:
    return bool(bitmask[token_id // 8] & (1 << (token_id % 8)))


def allowed_token_ids(bitmask: Bitmask) -> list[int]:
    [byte_indices] = bitmask.nonzero()
    bits = np.unpackbits(bitmask[byte_indices, None], axis=1, bitorder="little")  # [bytes, 8]
    rows, columns = bits.nonzero()
    token_ids: list[int] = (8 * byte_indices[rows] + columns).tolist()
    return token_ids
