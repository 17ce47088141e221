"""Lays a plan's sequences end to end. The layout lasts for as long as the batch stays the same."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nanoserve.kernels.batch import BatchShape
from nanoserve.protos.worker_pb2 import Plan

_Array = NDArray[np.int64]


class BatchLayout:
    """Which sequence each token belongs to, and which tokens are sampled after.

    It has nothing that changes as sequences decode. Padding appends sequences that have no tokens,
    and tokens that belong to no sequence. Both have `padding_slot`.
    """

    def __init__(self, plan: Plan, shape: BatchShape | None, padding_slot: int) -> None:
        self._key = _key_of(plan, shape)
        num_sequences = len(plan.slots)
        num_tokens = len(plan.token_ids)
        self.shape = shape or BatchShape(num_sequences, num_tokens)

        # One extra entry, after the padded sequences, holds the padding tokens.
        slots = padded(plan.slots, self.shape.sequences + 1, padding_slot)
        counts = padded(plan.token_counts, len(slots), 0)
        counts[-1] = self.shape.tokens - num_tokens
        self.slots = slots[:-1]  # [sequences]
        self.token_counts = counts[:-1]  # [sequences]
        self.query_starts = counts.cumsum() - counts  # [sequences + 1]

        self._token_sequences = np.arange(len(slots)).repeat(counts)  # [tokens]
        self.token_slots = slots[self._token_sequences]  # [tokens]
        # [tokens]: each one's index within its sequence's chunk.
        self._offsets = np.arange(self.shape.tokens) - self.query_starts[self._token_sequences]
        self._offsets[num_tokens:] = 0

        # A sequence with n samples takes them after its last n tokens.
        sample_counts = np.add(plan.should_sample, plan.draft_counts or 0, dtype=np.int64)
        first_sampled = (counts[:num_sequences] - sample_counts).repeat(counts[:num_sequences])
        [self.sample_rows] = (self._offsets[:num_tokens] >= first_sampled).nonzero()  # [samples]

    def fits(self, plan: Plan, shape: BatchShape | None) -> bool:
        """Whether the plan has the same sequences and chunk sizes, and so this layout."""
        return not plan.admissions and _key_of(plan, shape) == self._key

    def place(self, plan: Plan) -> tuple[_Array, _Array]:
        """Returns each token's position, and each sequence's length at the end of the step."""
        starts = padded(plan.start_positions, self.shape.sequences + 1, 0)
        return starts[self._token_sequences] + self._offsets, starts[:-1] + self.token_counts


def _key_of(plan: Plan, shape: BatchShape | None) -> object:
    return shape, plan.slots[:], plan.token_counts[:], plan.should_sample[:], plan.draft_counts[:]


def padded(values: Sequence[int], size: int, padding: int) -> _Array:
    return np.array([*values[:], *[padding] * (size - len(values))], np.int64)
