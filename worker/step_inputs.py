"""Turns plans into tensors. The tensors never move, so that a captured step can be replayed.

A shape in a comment counts one step's [sequences], its [tokens], or its [samples]. A sequence has
no sample before the last chunk of its prompt. After that it has one, plus one for each draft token.

A "slot" on its own is a running sequence's row in the tables here. An `adapter_slot` is a place for
a LoRA adapter, and `slot_mapping` is, as in vLLM, each token's place in the KV cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.kernels.batch import (
    NO_STATE,
    Batch,
    BatchShape,
    BlockTable,
    EncoderBatch,
    SamplingMetadata,
    StateBatch,
)
from nanoserve.protos.worker_pb2 import Admission, Capabilities, Plan, StatePlan
from nanoserve.worker.batch_layout import BatchLayout, padded
from nanoserve.worker.cache_tables import CacheTables
from nanoserve.worker.device.transfers import ArraySpec, InputBuffer
from nanoserve.worker.encoder_inputs import EncoderInputs
from nanoserve.worker.sampling_keys import SamplingKeys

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


class _LoadedBatch(NamedTuple):
    """What the next step can use again, if it has the same sequences and chunk sizes."""

    layout: BatchLayout
    step_tensors: StepTensors
    rotation_offsets: NDArray[np.int32]  # [tokens]
    keys: SamplingKeys | None  # None if every sample is greedy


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
        self._loaded: _LoadedBatch | None = None

    def load(self, plan: Plan, shape: BatchShape | None = None) -> StepTensors:
        """Uploads a plan. If `shape` is given, the batch is padded to it."""
        for admission in plan.admissions:
            self._admit(admission)
        self._tables.update(plan)
        if not (self._loaded and self._loaded.layout.fits(plan, shape)):
            self._loaded = None  # Ctrl-C may leave the arrays half written.
            self._loaded = self._load_batch(plan, shape)
        self._load_tokens(plan, self._loaded)
        self._buffer.upload()

        step_tensors = self._loaded.step_tensors
        step_tensors.batch.attention_metadata.clear()
        if min(plan.token_ids[:]) < 0:
            self._fill_in_pending_tokens(step_tensors.batch.token_ids)
        return step_tensors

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

    def _load_batch(self, plan: Plan, shape: BatchShape | None) -> _LoadedBatch:
        """Writes the arrays that stay the same from one decode step to the next."""
        layout = BatchLayout(plan, shape, self._padding_slot)
        token_slots = layout.token_slots
        adapter_slots = self._slot_records["adapter_slot"][token_slots]
        sample_slots = token_slots[layout.sample_rows]
        records = self._slot_records[sample_slots]
        write = self._buffer.write
        write("token_slots", token_slots)
        write("adapter_slots", adapter_slots)
        write("query_starts", layout.query_starts)
        write("table_rows", layout.slots)
        write("sample_rows", layout.sample_rows)
        write("sample_slots", sample_slots)
        for name in "temperature", "top_p", "min_p", "top_k", "vocab_size":
            write(name, records[name])

        keys = None
        if records["temperature"].any():
            keys = SamplingKeys(records["seed"], records["num_prompt_tokens"])
        max_query_len = shape.max_query_len if shape else max(plan.token_counts)
        has_adapters = bool(adapter_slots.max() > _NO_ADAPTER)
        batch = self._batch(layout.shape, max_query_len, has_adapters)
        step_tensors = self._step_tensors(batch, len(sample_slots), len(plan.token_ids))
        rotation_offsets = self._slot_records["rotation_offset"][token_slots]
        return _LoadedBatch(layout, step_tensors, rotation_offsets, keys)

    def _load_tokens(self, plan: Plan, loaded: _LoadedBatch) -> None:
        """Writes the arrays that change in every step."""
        layout = loaded.layout
        positions, seq_lens = layout.place(plan)
        token_ids = padded(plan.token_ids, len(positions), 0)
        write = self._buffer.write
        write("token_ids", token_ids)
        write("positions", positions)
        write("rope_rows", positions + loaded.rotation_offsets)
        write("seq_lens", seq_lens)
        slot_mappings = self._tables.slot_mappings(layout.token_slots, positions)
        for name, slot_mapping in zip(self._slot_mapping_names, slot_mappings, strict=True):
            write(name, slot_mapping)
        if loaded.keys:
            write("rng_keys", loaded.keys.after(positions[layout.sample_rows]))

        if self._tables.state_table is not None:
            self._write_states(plan.states, layout.shape)
        if self._pools:
            self._write_spans(plan, layout, seq_lens)
        if self._encoder:
            second_segment_starts = self._slot_records["second_segment_start"][layout.token_slots]
            write("position_rows", self._encoder.position_rows(token_ids, positions))
            write("token_types", self._encoder.token_types(positions, second_segment_starts))

    def _write_states(self, states: StatePlan, shape: BatchShape) -> None:
        """Writes the arrays of a `StateBatch`. Padding and dummy sequences have no state."""
        # The plan's ZERO_STATE has the value of the kernels' NO_STATE, so sources pass unchanged.
        self._buffer.write("state_sources", padded(states.sources, shape.sequences, NO_STATE))
        targets = np.full(shape.tokens, NO_STATE)
        targets[np.array(states.target_rows, np.int64)] = states.target_ids
        self._buffer.write("state_targets", targets)

    def _write_spans(self, plan: Plan, layout: BatchLayout, seq_lens: NDArray[np.int64]) -> None:
        """Writes the range of this step's tokens to pool, for each prompt that ends in it."""
        [ending] = np.nonzero(plan.should_sample)
        num_pooled = seq_lens[ending] - self._slot_records["pooling_start"][layout.slots[ending]]
        ends = layout.query_starts[ending + 1]
        self._buffer.write("span_starts", ends - num_pooled.clip(1, layout.token_counts[ending]))
        self._buffer.write("span_ends", ends)

    def _fill_in_pending_tokens(self, token_ids: Tensor) -> None:
        """Replaces each PENDING_TOKEN, on the device, with the token last sampled for its slot."""
        token_slots = self._buffer.tensor("token_slots", token_ids.shape[0])
        last_sampled = self._last_sampled.index_select(0, token_slots)  # [tokens]
        torch.where(token_ids < 0, last_sampled, token_ids, out=token_ids)

    def _step_tensors(self, batch: Batch, num_samples: int, num_tokens: int) -> StepTensors:
        by_sample = partial(self._buffer.tensor, length=num_samples)
        sampling = {field.name: by_sample(field.name) for field in fields(SamplingMetadata)}
        spans = (by_sample("span_starts"), by_sample("span_ends")) if self._pools else None
        return StepTensors(
            batch=batch,
            sampling=SamplingMetadata(**sampling),
            sample_rows=None if num_samples == num_tokens else by_sample("sample_rows"),
            sample_slots=by_sample("sample_slots"),
            sampled_token_ids=self._sampled_token_ids[:num_samples],
            pooled_spans=spans,
        )

    def _batch(self, shape: BatchShape, max_query_len: int, has_adapters: bool) -> Batch:
        by_token = partial(self._buffer.tensor, length=shape.tokens)
        by_sequence = partial(self._buffer.tensor, length=shape.sequences)
        slot_mappings = map(by_token, self._slot_mapping_names)
        tables = list(map(BlockTable, slot_mappings, self._tables.block_tables))
        state_table = self._tables.state_table
        states = None
        if state_table is not None:
            sources = by_sequence("state_sources")
            states = StateBatch(sources, by_token("state_targets"), state_table)
        encoder = None
        if self._encoder:
            encoder = EncoderBatch(by_token("position_rows"), by_token("token_types"))
        return Batch(
            token_ids=by_token("token_ids"),
            positions=by_token("positions"),
            rope_rows=by_token("rope_rows"),
            adapter_slots=by_token("adapter_slots"),
            slot_mapping=tables[0].slot_mapping,
            query_starts=self._buffer.tensor("query_starts", shape.sequences + 1),
            seq_lens=by_sequence("seq_lens"),
            table_rows=by_sequence("table_rows"),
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
