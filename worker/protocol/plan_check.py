"""Checks a plan against a rank's limits. Kernels trust their indices, so damage must stop here.

Most of the plan's indices are unsigned, so only their upper bounds need a check.
"""

import math
import operator
from collections.abc import Iterable

from nanoserve.common.cluster.cache_groups import blocks_per_state, num_state_ids, zero_block
from nanoserve.common.cluster.protocol import ZERO_STATE, num_samples
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.worker_pb2 import (
    Admission,
    Capabilities,
    LogitsProcessing,
    Plan,
    TableChanges,
)


def check_plan(plan: Plan, limits: Capabilities, num_blocks: int, vocab_size: int) -> None:
    if plan.draft_pass.slots:
        check_plan(plan.draft_pass, limits, num_blocks, vocab_size)
    is_valid = (
        (not plan.slots or _has_valid_sequences(plan, limits))
        and (not limits.needs_whole_prompts or _has_whole_prompts(plan))
        and _has_valid_drafts(plan, limits)
        and all(_is_valid_change(each, limits, num_blocks) for each in plan.table_changes)
        and _all_below(plan.blocks_to_zero, num_blocks)
        and _has_valid_states(plan, limits, num_blocks)
        and _has_valid_logprob_indices(plan)
        and all(_is_valid_admission(each, limits) for each in plan.admissions)
        and all(_is_valid_processing(each, vocab_size) for each in plan.new_logits_processing)
    )
    if not is_valid:
        raise NanoserveError(Reason.INTERNAL, f"the plan of step {plan.step} is damaged")


def _has_valid_sequences(plan: Plan, limits: Capabilities) -> bool:
    num_sequences = len(plan.slots)
    token_counts = plan.token_counts
    lengths = map(operator.add, plan.start_positions, token_counts)
    return (
        num_sequences <= limits.max_num_seqs
        and len(token_counts) == num_sequences
        and len(plan.start_positions) == num_sequences
        and len(plan.should_sample) == num_sequences
        and max(plan.slots) < limits.max_num_seqs
        and min(token_counts) > 0
        and sum(token_counts) == len(plan.token_ids)
        and len(plan.token_ids) <= limits.max_num_batched_tokens
        and max(lengths) <= limits.max_seq_len
    )


def _has_whole_prompts(plan: Plan) -> bool:
    return not any(plan.start_positions) and all(plan.should_sample)


def _has_valid_drafts(plan: Plan, limits: Capabilities) -> bool:
    draft_counts = plan.draft_counts
    if not draft_counts:
        return True
    return (
        len(draft_counts) == len(plan.slots)
        and sum(draft_counts) <= limits.max_drafts
        # Each sequence has at least one real token before its draft tokens.
        and all(map(operator.lt, draft_counts, plan.token_counts))
    )


def _is_valid_change(changes: TableChanges, limits: Capabilities, num_blocks: int) -> bool:
    if changes.group >= len(limits.cache_groups):
        return False
    group = limits.cache_groups[changes.group]
    num_entries = len(changes.slots)
    return (
        not group.is_state
        and num_entries > 0
        and len(changes.indices) == num_entries
        and len(changes.block_ids) == num_entries * group.blocks_per_entry
        and _all_below(changes.slots, limits.max_num_seqs)
        and _all_below(changes.indices, math.ceil(limits.max_seq_len / limits.block_size))
        and max(changes.block_ids) <= zero_block(num_blocks)
    )


def _has_valid_states(plan: Plan, limits: Capabilities, num_blocks: int) -> bool:
    state_blocks = blocks_per_state(limits)
    if state_blocks == 0:
        return not plan.HasField("states")
    states = plan.states
    num_ids = num_state_ids(limits, num_blocks)
    return (
        len(states.new_block_ids) == len(states.new_ids) * state_blocks
        and len(states.sources) == len(plan.slots)
        and len(states.target_rows) == len(states.target_ids)
        and all(ZERO_STATE <= source < num_ids for source in states.sources)
        and _all_below(states.new_ids, num_ids)
        and _all_below(states.new_block_ids, num_blocks)
        and _all_below(states.target_rows, len(plan.token_ids))
        and _all_below(states.target_ids, num_ids)
    )


def _has_valid_logprob_indices(plan: Plan) -> bool:
    return (
        len(plan.prompt_logprob_rows) == len(plan.prompt_logprob_token_ids)
        and _all_below(plan.prompt_logprob_rows, len(plan.token_ids))
        and _all_below(plan.sample_logprob_indices, num_samples(plan))
    )


def _is_valid_admission(admission: Admission, limits: Capabilities) -> bool:
    if admission.variant.adapter and admission.adapter_slot >= limits.max_loras:
        return False
    return admission.slot < limits.max_num_seqs and len(admission.token_ids) < limits.max_seq_len


def _is_valid_processing(processing: LogitsProcessing, vocab_size: int) -> bool:
    bans = processing.bans
    ngrams = [each.token_ids for each in (*bans.sequences, *bans.answer_sequences)]
    id_lists = (
        *(processing.stop_token_ids, processing.logit_bias),
        *(bans.token_ids, bans.first_token_ids, bans.allowed_token_ids, *ngrams),
    )
    return all(ngrams) and all(_all_below(token_ids, vocab_size) for token_ids in id_lists)


def _all_below(values: Iterable[int], bound: int) -> bool:
    return max(values, default=-1) < bound
