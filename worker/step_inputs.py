"""Turns plans into tensors. The tensors never move, so that a captured step can be replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.kernels.interface import Batch, BatchShape, SamplingMetadata
from nanoserve.protos.worker_pb2 import Capabilities, Plan
from nanoserve.worker.device.transfers import Upload

_FLOAT_OPTIONS = "temperature", "top_p", "min_p"
_INT_OPTIONS = "top_k", "vocab_size"
_OPTIONS = *_FLOAT_OPTIONS, *_INT_OPTIONS
_BATCH_FIELDS = [each.name for each in fields(Batch)]
_SLOT = np.dtype(
    [(name, np.float32) for name in _FLOAT_OPTIONS]
    + [(name, np.int64) for name in (*_INT_OPTIONS, "seed", "num_prompt_tokens")]
    + [(name, np.int32) for name in ("adapter_slot", "first_rotation")]
)


@dataclass(frozen=True)
class StepTensors:
    """A plan as tensors. Only `batch` is padded."""

    batch: Batch
    draws: SamplingMetadata
    draw_rows: Tensor | None  # the tokens that a draw follows; None if all of the plan's are
    draw_slots: Tensor
    drawn: Tensor  # for the result


class StepInputs:
    """Remembers what plans have said about each slot.

    One more slot and one more block than the scheduler knows of belong to fillers: the tokens
    that pad a batch, and the sequences that warm up the kernels.
    """

    def __init__(
        self, limits: Capabilities, num_blocks: int, device: torch.device, first_long_rotation: int
    ) -> None:
        tokens, slots = limits.max_num_batched_tokens, limits.max_num_seqs + 1
        draws = slots + limits.max_drafts
        width = -(-limits.max_seq_len // limits.block_size)
        self.largest = BatchShape(min(limits.max_num_seqs, tokens), tokens)
        self._block_size = limits.block_size
        self._first_long_rotation = first_long_rotation
        self._filler_slot = limits.max_num_seqs
        self._slots = np.zeros(slots, _SLOT)
        self._slots["vocab_size"], self._slots["adapter_slot"] = 1, -1
        self._tables = np.zeros((slots, width), np.int32)
        self._tables[self._filler_slot] = num_blocks
        self._device_tables = torch.tensor(self._tables, device=device)
        self._last_drawn = torch.zeros(slots, dtype=torch.int32, device=device)
        self._drawn = self._last_drawn.new_zeros(draws)
        per_token = (
            "token_ids",
            "token_slots",
            "positions",
            "slot_mapping",
            "rotation_rows",
            "adapter_slots",
        )
        per_draw = "draw_rows", *_INT_OPTIONS
        arrays = {
            **dict.fromkeys(per_token, (torch.int32, tokens)),
            **dict.fromkeys(("query_starts", "lengths", "table_rows"), (torch.int32, slots)),
            **dict.fromkeys(per_draw, (torch.int32, draws)),
            **dict.fromkeys(_FLOAT_OPTIONS, (torch.float32, draws)),
            **dict.fromkeys(("rng_keys", "draw_slots"), (torch.int64, draws)),
            "table_entries": (torch.int32, 3 * slots * width),
        }
        self._upload = Upload(arrays, device)

    def filler_plan(self, token_counts: Sequence[int]) -> Plan:
        return Plan(
            slots=[self._filler_slot] * len(token_counts),
            start_positions=[0] * len(token_counts),
            token_counts=token_counts,
            should_sample=[True] * len(token_counts),
            token_ids=[0] * sum(token_counts),
        )

    def load(self, plan: Plan, shape: BatchShape | None = None) -> StepTensors:
        """Pads the batch to `shape`, if there is one."""
        for admission in plan.admissions:
            sampling = [getattr(admission.sampling, name) for name in (*_OPTIONS, "seed")]
            variant = admission.variant
            self._slots[admission.slot] = (
                *sampling,
                admission.num_prompt_tokens,
                admission.adapter_slot if variant.adapter else -1,
                self._first_long_rotation if variant.is_long else 0,
            )
        entries = np.array([plan.table_slots, plan.table_indices, plan.table_block_ids], np.int32)
        self._tables[entries[0], entries[1]] = entries[2]

        sequences = plan.slots, plan.start_positions, plan.token_counts
        slots, starts, counts = np.array(sequences, np.int64)
        ends, lengths = counts.cumsum(), starts + counts
        token_slots = slots.repeat(counts)
        positions = np.arange(ends[-1]) + (lengths - ends).repeat(counts)
        # A sequence's draws follow its last tokens.
        draws_of_each = np.add(plan.should_sample, plan.draft_counts or 0, dtype=np.int64)
        draw_rows = (positions >= (lengths - draws_of_each).repeat(counts)).nonzero()[0]
        drawing = self._slots[draw_slots := token_slots[draw_rows]]
        draw_positions = positions[draw_rows] + 1 - drawing["num_prompt_tokens"]
        token_ids = np.array(plan.token_ids)

        if shape and shape != (len(slots), len(token_ids)):
            token_ids = _padded(token_ids, shape.tokens, 0)
            token_slots = _padded(token_slots, shape.tokens, self._filler_slot)
            positions = _padded(positions, shape.tokens, 0)
            slots = _padded(slots, shape.sequences, self._filler_slot)
            ends = _padded(ends, shape.sequences, ends[-1])
            lengths = _padded(lengths, shape.sequences, 0)
        block_indices, places = np.divmod(positions, self._block_size)
        adapter_slots = self._slots["adapter_slot"][token_slots]
        up = self._upload(
            token_ids=token_ids,
            token_slots=token_slots,
            positions=positions,
            rotation_rows=positions + self._slots["first_rotation"][token_slots],
            adapter_slots=adapter_slots,
            slot_mapping=self._tables[token_slots, block_indices] * self._block_size + places,
            query_starts=np.concatenate(([0], ends)),
            lengths=lengths,
            table_rows=slots,
            draw_rows=draw_rows,
            draw_slots=draw_slots,
            rng_keys=sampling_keys(drawing["seed"], draw_positions),
            table_entries=entries.ravel(),
            **{name: drawing[name] for name in _OPTIONS},
        )

        if entries.size:
            owners, columns, blocks = up["table_entries"].view(3, -1)
            self._device_tables[owners, columns] = blocks
        last_drawn = self._last_drawn.index_select(0, up["token_slots"])
        torch.where(up["token_ids"] < 0, last_drawn, up["token_ids"], out=up["token_ids"])
        batch = Batch(
            **{name: up[name] for name in _BATCH_FIELDS if name in up},
            block_tables=self._device_tables,
            block_size=self._block_size,
            max_query_len=shape.max_query_len if shape else max(plan.token_counts),
            has_adapters=bool(adapter_slots.max() >= 0),
            memo={},
        )
        draws = SamplingMetadata(**{name: up[name] for name in (*_OPTIONS, "rng_keys")})
        rows = None if len(drawing) == len(plan.token_ids) else up["draw_rows"]
        return StepTensors(batch, draws, rows, up["draw_slots"], self._drawn[: len(drawing)])

    def remember(self, step: StepTensors) -> None:
        """It keeps nothing of use for a sequence with drafts, whose next plan names its token."""
        self._last_drawn.scatter_(0, step.draw_slots, step.drawn)


def _padded(values: NDArray[np.int64], size: int, filler: int) -> NDArray[np.int64]:
    padded = np.full(size, filler, np.int64)
    padded[: len(values)] = values
    return padded


def sampling_keys(
    seeds: NDArray[np.int64], output_positions: NDArray[np.integer]
) -> NDArray[np.int64]:
    """Randomness that depends on nothing but the seed and the place in the answer."""
    return _mix(_mix(seeds.astype(np.uint64)) + output_positions.astype(np.uint64)).view(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x
