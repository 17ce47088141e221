"""Turns plans into tensors. The tensors never move, so that a captured step can be replayed.

A shape in a comment counts one step's [sequences], its [tokens], or its [samples]. A sequence has
no sample before the last chunk of its prompt. After that it has one, plus one for each draft token.

A "slot" on its own is a running sequence's row in the tables here. An `adapter_slot` is a place for
a LoRA adapter, and `slot_mapping` is, as in vLLM, each token's place in the KV cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.kernels.interface import (
    NO_STATE,
    Batch,
    BatchShape,
    BlockTable,
    EncoderBatch,
    SamplingMetadata,
    StateBatch,
)
from nanoserve.protos.worker_pb2 import Admission, Capabilities, Plan, StatePlan
from nanoserve.worker.cache_tables import CacheTables
from nanoserve.worker.device.transfers import ArraySpec, InputBuffer
from nanoserve.worker.encoder_inputs import EncoderInputs

_NO_ADAPTER = -1

# What an admission says about the sequence in a slot. NumPy gathers these records for a whole step.
_SLOT_RECORD = np.dtype(
    [
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int64),
        ("vocab_size", np.int64),
        ("seed", np.int64),
        ("num_prompt_tokens", np.int64),
        ("adapter_slot", np.int32),
        ("rotation_offset", np.int32),  # the row of the RoPE table for position 0
        ("second_segment_start", np.int64),
        ("pooling_start", np.int64),
    ]
)


@dataclass(frozen=True)
class StepTensors:
    """A plan as device tensors. Only `batch` is padded."""

    batch: Batch
    sampling: SamplingMetadata
    # [samples]: the index of the token that each sample follows. None means every token.
    sample_rows: Tensor | None
    sample_slots: Tensor  # [samples]
    sampled_token_ids: Tensor  # [samples]: the sampler writes its result here
    # For a model that pools, two of [samples]: where each prompt's tokens start and end.
    pooled_spans: tuple[Tensor, Tensor] | None = None


class _TokenLayout(NamedTuple):
    """A plan's sequences, with their tokens laid end to end, as host arrays."""

    slots: NDArray[np.int64]  # [sequences]
    query_ends: NDArray[np.int64]  # [sequences]: the index after each one's last token
    seq_lens: NDArray[np.int64]  # [sequences]: each one's length at the end of this step
    token_counts: NDArray[np.int64]  # [sequences]; this one is never padded
    token_ids: NDArray[np.int64]  # [tokens]
    token_slots: NDArray[np.int64]  # [tokens]
    positions: NDArray[np.int64]  # [tokens]


class StepInputs:
    """Builds each step's tensors, and remembers what earlier plans said about each slot.

    The scheduler does not know of the padding slot and its one block. They take the tokens that pad
    a batch, and the dummy sequences of the warm-up.
    """

    def __init__(
        self,
        limits: Capabilities,
        num_blocks: int,
        device: torch.device,
        long_rotation_offset: int,
        encoder: EncoderInputs | None = None,
    ) -> None:
        """Under longrope, the RoPE table's rows for long sequences start at the given offset."""
        max_tokens = limits.max_num_batched_tokens
        num_slots = limits.max_num_seqs + 1
        max_samples = num_slots + limits.max_drafts

        self.largest_shape = BatchShape(min(limits.max_num_seqs, max_tokens), max_tokens)
        self._block_size = limits.block_size
        self._long_rotation_offset = long_rotation_offset
        self._padding_slot = limits.max_num_seqs
        self._pools = limits.pooled_size > 0
        self._encoder = encoder

        self._slot_records = np.zeros(num_slots, _SLOT_RECORD)
        self._slot_records["vocab_size"] = 1
        self._slot_records["adapter_slot"] = _NO_ADAPTER

        self._tables = CacheTables(limits, num_blocks, self._padding_slot, device)
        num_tables = len(self._tables.block_tables)
        self._slot_mapping_names = [f"slot_mapping {index}" for index in range(num_tables)]

        self._last_sampled = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self._sampled_token_ids = torch.zeros(max_samples, dtype=torch.int32, device=device)
        specs = _array_specs(max_tokens, num_slots, max_samples)
        specs |= dict.fromkeys(self._slot_mapping_names, ArraySpec(torch.int32, max_tokens))
        if self._tables.state_table is not None:
            specs["state_sources"] = ArraySpec(torch.int32, num_slots)
            specs["state_targets"] = ArraySpec(torch.int32, max_tokens)
        if self._pools:
            specs |= dict.fromkeys(("span_starts", "span_ends"), ArraySpec(torch.int32, num_slots))
        if encoder:
            specs |= dict.fromkeys(EncoderBatch._fields, ArraySpec(torch.int32, max_tokens))
        self._buffer = InputBuffer(specs, device)

    def load(self, plan: Plan, shape: BatchShape | None = None) -> StepTensors:
        """Uploads a plan. If `shape` is given, the batch is padded to it."""
        for admission in plan.admissions:
            self._admit(admission)
        self._tables.update(plan)

        layout = _lay_out_tokens(plan)
        sample_arrays = self._sample_arrays(plan, layout)
        if self._pools:
            sample_arrays.update(self._span_arrays(plan, layout))
        if shape and shape != (len(plan.slots), len(plan.token_ids)):
            layout = self._pad(layout, shape)
        arrays = self._batch_arrays(layout)
        arrays.update(sample_arrays)
        if self._tables.state_table is not None:
            arrays.update(_state_arrays(plan.states, layout))
        if self._encoder:
            arrays.update(self._encoder_arrays(self._encoder, layout))
        tensors = self._buffer.upload(arrays)
        self._fill_in_pending_tokens(tensors["token_ids"], tensors["token_slots"])

        max_query_len = shape.max_query_len if shape else max(plan.token_counts)
        has_adapters = bool(arrays["adapter_slots"].max() > _NO_ADAPTER)
        num_samples = len(arrays["sample_rows"])
        return StepTensors(
            batch=self._batch(tensors, max_query_len, has_adapters),
            sampling=_sampling_metadata(tensors),
            sample_rows=None if num_samples == len(plan.token_ids) else tensors["sample_rows"],
            sample_slots=tensors["sample_slots"],
            sampled_token_ids=self._sampled_token_ids[:num_samples],
            pooled_spans=(tensors["span_starts"], tensors["span_ends"]) if self._pools else None,
        )

    def remember_sampled(self, step_tensors: StepTensors) -> None:
        """Keeps each slot's sampled token on the device, for a PENDING_TOKEN in a later plan.

        A sequence with draft tokens has several samples, and it is undefined which is stored.
        That does no harm, because the next plan for such a sequence always holds real token ids.
        """
        self._last_sampled.scatter_(0, step_tensors.sample_slots, step_tensors.sampled_token_ids)

    def dummy_plan(self, token_counts: Sequence[int]) -> Plan:
        """Returns a plan whose sequences all use the padding slot, and so touch no real block."""
        return Plan(
            slots=[self._padding_slot] * len(token_counts),
            start_positions=[0] * len(token_counts),
            token_counts=token_counts,
            should_sample=[True] * len(token_counts),
            token_ids=[0] * sum(token_counts),
        )

    def _admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        variant = admission.variant
        # The values are in the order of _SLOT_RECORD.
        self._slot_records[admission.slot] = (
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.top_k,
            sampling.vocab_size,
            sampling.seed,
            admission.num_prompt_tokens,
            admission.adapter_slot if variant.adapter else _NO_ADAPTER,
            self._long_rotation_offset if variant.uses_long_rope else 0,
            admission.second_segment_start,
            admission.pooling_start,
        )

    def _sample_arrays(self, plan: Plan, layout: _TokenLayout) -> dict[str, NDArray[Any]]:
        """Returns the arrays that have an element for each sample."""
        sample_counts = np.add(plan.should_sample, plan.draft_counts or 0, dtype=np.int64)
        # A sequence with n samples takes them after its last n tokens.
        first_sample_positions = layout.seq_lens - sample_counts  # [sequences]
        has_sample = layout.positions >= first_sample_positions.repeat(layout.token_counts)
        rows = has_sample.nonzero()[0]  # [samples]

        slots = layout.token_slots[rows]
        records = self._slot_records[slots]
        output_positions = layout.positions[rows] + 1 - records["num_prompt_tokens"]
        return {
            "sample_rows": rows,
            "sample_slots": slots,
            "rng_keys": sampling_keys(records["seed"], output_positions),
            "temperature": records["temperature"],
            "top_p": records["top_p"],
            "min_p": records["min_p"],
            "top_k": records["top_k"],
            "vocab_size": records["vocab_size"],
        }

    def _span_arrays(self, plan: Plan, layout: _TokenLayout) -> dict[str, NDArray[Any]]:
        """Returns the range of this step's tokens to pool, for each prompt that ends in it."""
        num_pooled = layout.seq_lens - self._slot_records["pooling_start"][layout.slots]
        starts = layout.query_ends - num_pooled.clip(1, layout.token_counts)
        is_ending = np.array(plan.should_sample, bool)
        return {"span_starts": starts[is_ending], "span_ends": layout.query_ends[is_ending]}

    def _pad(self, layout: _TokenLayout, shape: BatchShape) -> _TokenLayout:
        """Appends sequences that have no tokens, and tokens that belong to no sequence."""
        return _TokenLayout(
            slots=_padded(layout.slots, shape.sequences, self._padding_slot),
            query_ends=_padded(layout.query_ends, shape.sequences, layout.query_ends[-1]),
            seq_lens=_padded(layout.seq_lens, shape.sequences, 0),
            token_counts=layout.token_counts,
            token_ids=_padded(layout.token_ids, shape.tokens, 0),
            token_slots=_padded(layout.token_slots, shape.tokens, self._padding_slot),
            positions=_padded(layout.positions, shape.tokens, 0),
        )

    def _batch_arrays(self, layout: _TokenLayout) -> dict[str, NDArray[Any]]:
        """Returns the arrays that the model reads. `Batch` describes them."""
        token_slots = layout.token_slots
        slot_mappings = self._tables.slot_mappings(token_slots, layout.positions)
        return {
            **dict(zip(self._slot_mapping_names, slot_mappings, strict=True)),
            "token_ids": layout.token_ids,
            "token_slots": token_slots,
            "positions": layout.positions,
            "rope_rows": layout.positions + self._slot_records["rotation_offset"][token_slots],
            "adapter_slots": self._slot_records["adapter_slot"][token_slots],
            "query_starts": np.concatenate(([0], layout.query_ends)),
            "seq_lens": layout.seq_lens,
            "table_rows": layout.slots,
        }

    def _encoder_arrays(
        self, encoder: EncoderInputs, layout: _TokenLayout
    ) -> dict[str, NDArray[Any]]:
        """Returns the arrays of an `EncoderBatch`."""
        second_segment_starts = self._slot_records["second_segment_start"][layout.token_slots]
        return {
            "position_rows": encoder.position_rows(layout.token_ids, layout.positions),
            "token_types": encoder.token_types(layout.positions, second_segment_starts),
        }

    def _fill_in_pending_tokens(self, token_ids: Tensor, token_slots: Tensor) -> None:
        """Replaces each PENDING_TOKEN, on the device, with the token last sampled for its slot."""
        last_sampled = self._last_sampled.index_select(0, token_slots)  # [tokens]
        torch.where(token_ids < 0, last_sampled, token_ids, out=token_ids)

    def _batch(self, tensors: dict[str, Tensor], max_query_len: int, has_adapters: bool) -> Batch:
        slot_mappings = [tensors[name] for name in self._slot_mapping_names]
        tables = list(map(BlockTable, slot_mappings, self._tables.block_tables))
        state_table = self._tables.state_table
        states = None
        if state_table is not None:
            states = StateBatch(tensors["state_sources"], tensors["state_targets"], state_table)
        encoder = None
        if self._encoder:
            encoder = EncoderBatch(tensors["position_rows"], tensors["token_types"])
        return Batch(
            token_ids=tensors["token_ids"],
            positions=tensors["positions"],
            rope_rows=tensors["rope_rows"],
            adapter_slots=tensors["adapter_slots"],
            slot_mapping=tables[0].slot_mapping,
            query_starts=tensors["query_starts"],
            seq_lens=tensors["seq_lens"],
            table_rows=tensors["table_rows"],
            block_tables=tables[0].block_tables,
            block_size=self._block_size,
            max_query_len=max_query_len,
            has_adapters=has_adapters,
            tables=tables,
            states=states,
            encoder=encoder,
        )


def _array_specs(max_tokens: int, num_slots: int, max_samples: int) -> dict[str, ArraySpec]:
    """Lists the arrays that a step uploads, whatever the model's cache groups are."""
    return {
        "token_ids": ArraySpec(torch.int32, max_tokens),
        "token_slots": ArraySpec(torch.int32, max_tokens),
        "positions": ArraySpec(torch.int32, max_tokens),
        "rope_rows": ArraySpec(torch.int32, max_tokens),
        "adapter_slots": ArraySpec(torch.int32, max_tokens),
        "query_starts": ArraySpec(torch.int32, num_slots),
        "seq_lens": ArraySpec(torch.int32, num_slots),
        "table_rows": ArraySpec(torch.int32, num_slots),
        "sample_rows": ArraySpec(torch.int32, max_samples),
        "top_k": ArraySpec(torch.int32, max_samples),
        "vocab_size": ArraySpec(torch.int32, max_samples),
        "temperature": ArraySpec(torch.float32, max_samples),
        "top_p": ArraySpec(torch.float32, max_samples),
        "min_p": ArraySpec(torch.float32, max_samples),
        "rng_keys": ArraySpec(torch.int64, max_samples),
        "sample_slots": ArraySpec(torch.int64, max_samples),
    }


def _lay_out_tokens(plan: Plan) -> _TokenLayout:
    per_sequence = np.array([plan.slots, plan.start_positions, plan.token_counts], np.int64)
    slots, start_positions, token_counts = per_sequence
    query_ends = token_counts.cumsum()
    seq_lens = start_positions + token_counts
    # Within one sequence, a token's position and its index in the batch differ by a constant.
    position_offsets = seq_lens - query_ends  # [sequences]
    token_indices = np.arange(query_ends[-1])  # [tokens]
    return _TokenLayout(
        slots=slots,
        query_ends=query_ends,
        seq_lens=seq_lens,
        token_counts=token_counts,
        token_ids=np.array(plan.token_ids),
        token_slots=slots.repeat(token_counts),
        positions=token_indices + position_offsets.repeat(token_counts),
    )


def _state_arrays(states: StatePlan, layout: _TokenLayout) -> dict[str, NDArray[Any]]:
    """Returns the arrays of a `StateBatch`. Padding and dummy sequences have no state."""
    # The plan's ZERO_STATE has the value of the kernels' NO_STATE, so sources pass unchanged.
    sources = _padded(np.array(states.sources, np.int64), len(layout.slots), NO_STATE)
    targets = np.full(len(layout.token_ids), NO_STATE)
    targets[np.array(states.target_rows, np.int64)] = states.target_ids
    return {"state_sources": sources, "state_targets": targets}


def _padded(values: NDArray[np.int64], size: int, padding: int) -> NDArray[np.int64]:
    padded = np.full(size, padding, np.int64)
    padded[: len(values)] = values
    return padded


def _sampling_metadata(tensors: dict[str, Tensor]) -> SamplingMetadata:
    return SamplingMetadata(
        temperature=tensors["temperature"],
        top_p=tensors["top_p"],
        min_p=tensors["min_p"],
        top_k=tensors["top_k"],
        vocab_size=tensors["vocab_size"],
        rng_keys=tensors["rng_keys"],
    )


def sampling_keys(
    seeds: NDArray[np.int64], output_positions: NDArray[np.integer]
) -> NDArray[np.int64]:
    """Returns each sample's random key, which depends only on its seed and output position."""
    hashed_seeds = _splitmix64(seeds.astype(np.uint64))
    keys = _splitmix64(hashed_seeds + output_positions.astype(np.uint64))
    return keys.view(np.int64)


def _splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
