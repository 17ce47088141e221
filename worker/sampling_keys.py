"""The random key of each sample, which depends only on its seed and its output position."""

import numpy as np
from numpy.typing import NDArray


class SamplingKeys:
    """Makes the keys of some sequences' samples, step after step."""

    def __init__(self, seeds: NDArray[np.int64], prompt_lengths: NDArray[np.int64]) -> None:
        # The sample after a prompt's last token has the output position 0.
        position_offsets = (1 - prompt_lengths).astype(np.uint64)
        self._offsets = _splitmix64(seeds.astype(np.uint64)) + position_offsets

    def after(self, positions: NDArray[np.integer]) -> NDArray[np.int64]:
        """Returns the keys of the samples that follow the tokens at these positions."""
        return _splitmix64(self._offsets + positions.astype(np.uint64)).view(np.int64)


def _splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
