"""Changes logits before sampling: penalties, logit biases, min_tokens, bans and grammars.

A sequence's state here is rebuilt from its tokens whenever it is admitted, so preemption and
recovery need no special case. Only a grammar makes the host wait for the last step's tokens.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED
from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import Admission, Capabilities, LogitsProcessing, Plan
from nanoserve.worker.device.transfers import to_device
from nanoserve.worker.sampling.bans import TokenBans
from nanoserve.worker.sampling.grammars import (
    GrammarCompiler,
    GrammarMasker,
    GrammarSamples,
    GrammarState,
)


class _Penalties(NamedTuple):
    """One sequence's penalties. The defaults change nothing."""

    repetition: float = 1
    frequency: float = 0
    presence: float = 0


@dataclass(frozen=True)
class _ProcessingState:
    """What the processor keeps for a sequence that asked for logits processing."""

    slot: int
    num_prompt_tokens: int
    options: LogitsProcessing
    stop_token_ids: list[int]
    penalties: _Penalties | None
    bans: TokenBans | None
    grammar: GrammarState | None

    @property
    def needs_history(self) -> bool:
        if self.penalties:
            return True
        return self.bans is not None and self.bans.needs_history


class LogitsRow(NamedTuple):
    """A row of a step's logits that needs processing."""

    sample_index: int  # the row's index in the logits
    length: int  # the number of tokens in the sequence before this sample
    state: _ProcessingState
    draft_token_id: int | None  # the draft token that this sample verifies, if there is one


class LogitsProcessor:
    """Keeps the state of logits processing for each slot.

    In each step, the sampler calls `prepare`. If that returns rows, it calls `apply` before it
    samples, and `record_sampled` afterwards.
    """

    def __init__(self, limits: Capabilities, compiler: GrammarCompiler, kernels: Kernels) -> None:
        self._compiler = compiler
        self._masker = GrammarMasker(kernels)
        self._device = kernels.device
        self._states: dict[int, _ProcessingState] = {}  # by slot
        # [slots, positions]: the tokens of the sequences that need their history. On a CPU, the
        # rows of the other sequences cost no memory, because they are never written.
        shape = limits.max_num_seqs, limits.max_seq_len + 1
        self._history = torch.empty(shape, dtype=torch.int32, device=self._device)

    def prepare(self, plan: Plan) -> list[LogitsRow]:
        """Takes in the plan's admissions, and returns the rows that need processing."""
        for admission in plan.admissions:
            self._states.pop(admission.slot, None)
            if admission.HasField("logits_processing"):
                self._admit(admission)
        if not self._states:
            return []
        return self._find_rows(plan)

    def apply(self, logits: Tensor, rows: list[LogitsRow]) -> None:
        """Changes float32 logits, [samples, vocabulary], in place."""
        self._write_drafts_to_history(rows)
        self._apply_penalties(logits, rows)
        self._apply_biases_and_min_tokens(logits, rows)
        self._apply_bans(logits, rows)
        self._masker.apply(logits, _group_by_grammar(rows))

    def record_sampled(self, token_ids: Tensor, logits: Tensor, rows: list[LogitsRow]) -> None:
        """Adds the sampled tokens to the state. Error codes replace those that had no choice."""
        self._mark_dead_ends(token_ids, logits, rows)
        entries = []
        for row in rows:
            if row.state.needs_history:
                entries.append((row.sample_index, row.state.slot, row.length))
        if entries:
            sample_indices, slots, positions = self._to_device(entries, torch.int64).T
            self._history[slots, positions] = token_ids[sample_indices]
        self._masker.record_sampled(token_ids)

    def _admit(self, admission: Admission) -> None:
        options = admission.logits_processing
        token_ids = admission.token_ids
        stop_token_ids = list(admission.stop_token_ids)
        penalties = _Penalties(
            repetition=options.repetition_penalty or 1,
            frequency=options.frequency_penalty,
            presence=options.presence_penalty,
        )
        bans = None
        if options.HasField("bans"):
            bans = TokenBans(options.bans, admission.num_prompt_tokens, self._device)
        grammar = None
        if options.grammar:
            compiled = self._compiler.compile(options.grammar)
            output_token_ids = token_ids[admission.num_prompt_tokens :]
            grammar = GrammarState(compiled, output_token_ids, stop_token_ids)

        state = _ProcessingState(
            slot=admission.slot,
            num_prompt_tokens=admission.num_prompt_tokens,
            options=options,
            stop_token_ids=stop_token_ids,
            penalties=None if penalties == _Penalties() else penalties,
            bans=bans,
            grammar=grammar,
        )
        if state.needs_history:
            self._history[state.slot, : len(token_ids)] = self._to_device(token_ids, torch.int32)
        self._states[state.slot] = state

    def _find_rows(self, plan: Plan) -> list[LogitsRow]:
        draft_counts = plan.draft_counts or [0] * len(plan.slots)
        sequences = zip(
            plan.slots, plan.token_counts, draft_counts, plan.should_sample, strict=True
        )
        start_positions = plan.start_positions
        rows = []
        first_sample = 0  # the index of this sequence's first sample
        tokens_end = 0  # the index in plan.token_ids after this sequence's last token
        for index, (slot, num_tokens, num_drafts, should_sample) in enumerate(sequences):
            tokens_end += num_tokens
            if not should_sample:
                continue
            state = self._states.get(slot)
            if state:
                length = start_positions[index] + num_tokens - num_drafts
                drafts = plan.token_ids[tokens_end - num_drafts : tokens_end]
                # Each sample verifies one draft token, except for the last.
                for offset, draft in enumerate([*drafts, None]):
                    rows.append(LogitsRow(first_sample + offset, length + offset, state, draft))
            first_sample += num_drafts + 1
        return rows

    def _write_drafts_to_history(self, rows: list[LogitsRow]) -> None:
        """The sample after a draft token must see that token in its history."""
        entries = []
        for row in rows:
            if row.draft_token_id is not None and row.state.needs_history:
                entries.append((row.state.slot, row.length, row.draft_token_id))
        if entries:
            slots, positions, token_ids = self._to_device(entries, torch.int32).T
            self._history[slots, positions] = token_ids

    def _apply_penalties(self, logits: Tensor, all_rows: list[LogitsRow]) -> None:
        """Penalizes the logit of every token in each row's history.

        The repetition penalty counts the prompt. The other two count only the output.
        """
        rows = [row for row in all_rows if row.state.penalties]
        if not rows:
            return
        vocab_size = logits.shape[1]
        row_values = []
        row_penalties = []
        for sample_index, length, state, _ in rows:
            assert state.penalties is not None
            row_values.append((sample_index, state.slot, state.num_prompt_tokens, length))
            row_penalties.append(state.penalties)
        sample_indices, slots, prompt_lengths, lengths = self._to_columns(row_values, torch.int64)
        repetition, frequency, presence = self._to_columns(row_penalties, torch.float32)

        # From here on, tensors are [rows, positions]. A row that is shorter than the longest
        # repeats its last token, whose logit is then written several times with the same value.
        positions = torch.arange(max(row.length for row in rows), device=logits.device)
        token_ids = self._history[slots, positions.minimum(lengths - 1)]
        # After a failed sample, the history holds a negative code.
        token_ids = token_ids.clamp(0, vocab_size - 1).long()

        is_output = ((prompt_lengths <= positions) & (positions < lengths)).float()
        counts_by_token = is_output.new_zeros(len(rows), vocab_size)  # [rows, vocabulary]
        counts_by_token.scatter_add_(1, token_ids, is_output)
        counts = counts_by_token.gather(1, token_ids)

        values = logits[sample_indices, token_ids]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits[sample_indices, token_ids] = values - frequency * counts - presence * (counts > 0)

    def _apply_biases_and_min_tokens(self, logits: Tensor, rows: list[LogitsRow]) -> None:
        """Adds the logit biases. Until min_tokens is reached, each stop token's bias is -inf."""
        vocab_size = logits.shape[1]
        biases: dict[int, float] = {}  # by the index in the flattened logits
        for sample_index, length, state, _ in rows:
            row_start = sample_index * vocab_size
            for token_id, bias in state.options.logit_bias.items():
                biases[row_start + token_id] = bias
            num_output_tokens = length - state.num_prompt_tokens
            if num_output_tokens < state.options.min_tokens:
                for token_id in state.stop_token_ids:
                    biases[row_start + token_id] = -math.inf
        if biases:
            indices = self._to_device(list(biases), torch.int64)
            values = self._to_device(list(biases.values()), torch.float32)
            logits.view(-1).index_add_(0, indices, values)

    def _apply_bans(self, logits: Tensor, rows: list[LogitsRow]) -> None:
        for sample_index, length, state, _ in rows:
            if state.bans:
                state.bans.apply(logits[sample_index], self._history[state.slot, :length])

    def _mark_dead_ends(self, token_ids: Tensor, logits: Tensor, rows: list[LogitsRow]) -> None:
        """If bans leave no token, the request is at fault. The kernel would blame the model."""
        sample_indices = [row.sample_index for row in rows if row.state.bans]
        if sample_indices:
            indices = self._to_device(sample_indices, torch.int64)
            is_dead_end = logits[indices].amax(dim=1) == -math.inf
            token_ids[indices] = token_ids[indices].masked_fill(is_dead_end, GRAMMAR_FAILED)

    def _to_device(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        return to_device(values, dtype, self._device)

    def _to_columns(self, table: ArrayLike, dtype: torch.dtype) -> Tensor:
        """Uploads [rows, columns] in one copy. The result unpacks into columns of [rows, 1]."""
        return self._to_device(table, dtype).T[:, :, None]


def _group_by_grammar(rows: list[LogitsRow]) -> list[GrammarSamples]:
    """Gathers the rows of each sequence that has a grammar."""
    sequences: dict[GrammarState, GrammarSamples] = {}
    for row in rows:
        grammar = row.state.grammar
        if grammar is None:
            continue
        if grammar not in sequences:
            sequences[grammar] = GrammarSamples(grammar, row.sample_index, [])
        if row.draft_token_id is not None:
            sequences[grammar].draft_token_ids.append(row.draft_token_id)
    return list(sequences.values())
