"""Changes logits before sampling: penalties, logit biases, min_tokens, bans and grammars.

A sequence's state here can be rebuilt from the tokens in its admission, so preemption and recovery
need no special case. Only a grammar makes the host wait for the last step's tokens.
"""

import math
import time
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import Admission, Capabilities, Plan, StepResult
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.device.transfers import to_device
from nanoserve.worker.sampling.grammar_compiler import GrammarCompiler
from nanoserve.worker.sampling.grammar_masker import GrammarMasker, GrammarSamples
from nanoserve.worker.sampling.grammar_state import GrammarState
from nanoserve.worker.sampling.processing_options import ProcessingOptions


class _ProcessingState(NamedTuple):
    """What the processor keeps for a sequence that asked for logits processing."""

    slot: int
    num_prompt_tokens: int
    options: ProcessingOptions
    grammar: GrammarState | None


class LogitsRow(NamedTuple):
    """A row of a step's logits that needs processing."""

    sample_index: int  # the row's index in the logits
    length: int  # the number of tokens in the sequence before this sample
    state: _ProcessingState
    draft_token_id: int | None  # the draft token that this sample verifies, if there is one


class LogitsProcessor:
    """Keeps the state of logits processing for each slot.

    In each step, `begin_step` comes before the model runs. The sampler then calls `prepare`. If
    that returns rows, it calls `apply` before it samples, and `record_sampled` afterwards.
    `end_step` comes last.
    """

    def __init__(self, limits: Capabilities, compiler: GrammarCompiler, kernels: Kernels) -> None:
        self._compiler = compiler
        self.masker = GrammarMasker(kernels)
        self._device = kernels.device
        self._states: dict[int, _ProcessingState] = {}  # by slot
        # Each sequence's latest state, by its id. A preempted one is here too.
        self._latest_states: dict[int, _ProcessingState] = {}
        self._options: dict[bytes, ProcessingOptions] = {}  # by the message's id
        self._step_began_at = 0.0
        # [slots, positions]: the tokens of the sequences that need their history. On a CPU, the
        # rows of the other sequences cost no memory, because they are never written.
        shape = limits.max_num_seqs, limits.max_seq_len + 1
        self._history = torch.empty(shape, dtype=torch.int32, device=self._device)

    def begin_step(self, plan: Plan) -> None:
        """Takes in what is new and what has ended. So a grammar compiles while the model runs."""
        self._step_began_at = time.monotonic()
        if self._options:
            for sequence_id in plan.ended_sequence_ids:
                self._forget_sequence(sequence_id)
            for options_id in plan.dropped_logits_processing_ids:
                self._drop_options(options_id)
        for message in plan.new_logits_processing:
            self._drop_options(message.id)  # After Ctrl-C, a plan is launched again.
            with one_torch_thread():
                self._options[message.id] = ProcessingOptions(message, self._compiler, self._device)

    def end_step(self, plan: Plan, result: StepResult) -> None:
        """Adds what the scheduler must know of the grammars to the step's result."""
        if plan.wants_grammar_drafts:
            result.grammar_drafts.extend(self.masker.draft_for_next_step())
        result.ready_sequence_ids.extend(self.masker.ready_sequence_ids())

    def clear(self) -> None:
        """Forgets everything at the end of an epoch. That stops the work on its grammars."""
        for sequence_id in list(self._latest_states):
            self._forget_sequence(sequence_id)
        for options_id in list(self._options):
            self._drop_options(options_id)

    def prepare(self, plan: Plan) -> list[LogitsRow]:
        """Takes in the plan's admissions, and returns the rows that need processing."""
        for admission in plan.admissions:
            self._states.pop(admission.slot, None)
            if admission.logits_processing_id:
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
        self.masker.apply(logits, _group_by_grammar(rows), self._step_began_at)

    def record_sampled(self, token_ids: Tensor, logits: Tensor, rows: list[LogitsRow]) -> None:
        """Adds the sampled tokens to the state. Error codes replace those that had no choice."""
        self._mark_dead_ends(token_ids, logits, rows)
        entries = []
        for row in rows:
            if row.state.options.needs_history:
                entries.append((row.sample_index, row.state.slot, row.length))
        if entries:
            sample_indices, slots, positions = self._to_device(entries, torch.int64).T
            self._history[slots, positions] = token_ids[sample_indices]
        self.masker.record_sampled(token_ids)

    def _admit(self, admission: Admission) -> None:
        options = self._options.get(admission.logits_processing_id)
        if options is None:
            raise NanoserveError(Reason.INTERNAL, "a plan names unknown logits processing")
        sequence_id = admission.sequence_id
        token_ids = admission.token_ids
        output_token_ids = token_ids[admission.num_prompt_tokens :]
        grammar = self._take_back_grammar(sequence_id, options, output_token_ids)
        self._forget_sequence(sequence_id, kept_grammar=grammar)
        if options.grammar and grammar is None:
            grammar = GrammarState(
                sequence_id, self._compiler, options.grammar, options.stop_bitmask, output_token_ids
            )

        state = _ProcessingState(admission.slot, admission.num_prompt_tokens, options, grammar)
        if options.needs_history:
            self._history[state.slot, : len(token_ids)] = self._to_device(token_ids, torch.int32)
        self._states[state.slot] = state
        self._latest_states[sequence_id] = state

    def _take_back_grammar(
        self, sequence_id: int, options: ProcessingOptions, token_ids: list[int]
    ) -> GrammarState | None:
        """Returns the grammar's state from the sequence's last run, if that ended at `token_ids`.

        It has gone further if the sequence was preempted while a step of it was in flight.
        """
        state = self._latest_states.get(sequence_id)
        if state is None or state.grammar is None or state.options is not options:
            return None
        self.masker.advance_grammars()
        return state.grammar if state.grammar.token_ids == token_ids else None

    def _forget_sequence(self, sequence_id: int, kept_grammar: GrammarState | None = None) -> None:
        state = self._latest_states.pop(sequence_id, None)
        if state is None:
            return
        if self._states.get(state.slot) is state:
            del self._states[state.slot]
        if state.grammar:
            self.masker.end_pause(state.grammar)
            state.grammar.is_ended = state.grammar is not kept_grammar

    def _drop_options(self, options_id: bytes) -> None:
        options = self._options.pop(options_id, None)
        if options and options.grammar:
            self._compiler.release(options.grammar)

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
            if row.draft_token_id is not None and row.state.options.needs_history:
                entries.append((row.state.slot, row.length, row.draft_token_id))
        if entries:
            slots, positions, token_ids = self._to_device(entries, torch.int32).T
            self._history[slots, positions] = token_ids

    def _apply_penalties(self, logits: Tensor, all_rows: list[LogitsRow]) -> None:
        """Penalizes the logit of every token in each row's history.

        The repetition penalty counts the prompt. The other two count only the output.
        """
        rows = [row for row in all_rows if row.state.options.penalties]
        if not rows:
            return
        vocab_size = logits.shape[1]
        row_values = []
        row_penalties = []
        for sample_index, length, state, _ in rows:
            assert state.options.penalties is not None
            row_values.append((sample_index, state.slot, state.num_prompt_tokens, length))
            row_penalties.append(state.options.penalties)
        sample_indices, slots, prompt_lengths, lengths = self._to_columns(row_values, torch.int64)
        repetition, frequency, presence = self._to_columns(row_penalties, torch.float32)

        # From here on, tensors are [rows, positions]. A row that is shorter than the longest
        # repeats its last token, whose logit is then written several times with the same value.
        positions = torch.arange(max(row.length for row in rows), device=logits.device)
        token_ids = self._history[slots, positions.minimum(lengths - 1)]
        # After a failed sample, the history holds a negative code.
        token_ids = token_ids.clamp(0, vocab_size - 1).long()

        indices = (sample_indices * vocab_size + token_ids).flatten()  # into the flattened logits
        flat_logits = logits.view(-1)
        values = flat_logits.index_select(0, indices).view_as(token_ids)

        # The tokens are counted in the place of their logits. A table of their own would be as
        # large as the logits, and take longer to clear than a small model takes to run.
        is_output = ((prompt_lengths <= positions) & (positions < lengths)).float()
        flat_logits.index_fill_(0, indices, 0)
        flat_logits.index_add_(0, indices, is_output.flatten())
        counts = flat_logits.index_select(0, indices).view_as(token_ids)

        values = torch.where(values > 0, values / repetition, values * repetition)
        values = values - frequency * counts - presence * (counts > 0)
        flat_logits.scatter_(0, indices, values.flatten())

    def _apply_biases_and_min_tokens(self, logits: Tensor, rows: list[LogitsRow]) -> None:
        """Adds the logit biases. Until min_tokens is reached, each stop token's bias is -inf."""
        vocab_size = logits.shape[1]
        index_parts = []  # indices into the flattened logits
        bias_parts = []
        for sample_index, length, state, _ in rows:
            options = state.options
            row_start = sample_index * vocab_size
            if len(options.biases):
                index_parts.append(row_start + options.biased_token_ids)
                bias_parts.append(options.biases)
            if length < max(state.num_prompt_tokens + options.min_tokens, options.min_length):
                index_parts.append(row_start + options.stop_token_ids)
                bias_parts.append(options.stop_biases)
        if index_parts:
            indices = self._to_device(np.concatenate(index_parts), torch.int64)
            biases = self._to_device(np.concatenate(bias_parts), torch.float32)
            logits.view(-1).index_add_(0, indices, biases)

    def _apply_bans(self, logits: Tensor, rows: list[LogitsRow]) -> None:
        for sample_index, length, state, _ in rows:
            bans = state.options.bans
            if bans:
                history = self._history[state.slot, :length]
                bans.apply(logits[sample_index], history, state.num_prompt_tokens)

    def _mark_dead_ends(self, token_ids: Tensor, logits: Tensor, rows: list[LogitsRow]) -> None:
        """If bans leave no token, the request is at fault. The kernel would blame the model."""
        sample_indices = [row.sample_index for row in rows if row.state.options.bans]
        if sample_indices:
            indices = self._to_device(sample_indices, torch.int64)
            # Reading all the rows is quicker than copying many.
            is_few = len(sample_indices) <= len(logits) // 8
            maxima = logits[indices].amax(dim=1) if is_few else logits.amax(dim=1)[indices]
            is_dead_end = maxima == -math.inf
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
