"""Checks a plan against a rank's limits. Kernels trust their indices, so damage must stop here.

The plan's indices are unsigned, so only their upper bounds need a check.
"""

import math
import operator
from collections.abc import Iterable

from nanoserve.common.cluster.protocol import num_samples
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.worker_pb2 import Admission, Capabilities, Plan


def check_plan(plan: Plan, limits: Capabilities, num_blocks: int, vocab_size: int) -> None:
    if plan.draft_pass.slots:
        check_plan(plan.draft_pass, limits, num_blocks, vocab_size)
    is_valid = (
        _has_valid_sequences(plan, limits)
        and _has_valid_drafts(plan, limits)
        and _has_valid_table_entries(plan, limits, num_blocks)
        and _has_valid_logprob_indices(plan)
        and all(_is_valid_admission(each, limits, vocab_size) for each in plan.admissions)
    )
    if not is_valid:
        raise NanoserveError(Reason.INTERNAL, f"the plan of step {plan.step} is damaged")


def _has_valid_sequences(plan: Plan, limits: Capabilities) -> bool:
    num_sequences = len(plan.slots)
    token_counts = plan.token_counts
    lengths = map(operator.add, plan.start_positions, token_counts)
    return (
        0 < num_sequences <= limits.max_num_seqs
        and len(token_counts) == num_sequences
        and len(plan.start_positions) == num_sequences
        and len(plan.should_sample) == num_sequences
        and max(plan.slots) < limits.max_num_seqs
        and min(token_counts) > 0
        and sum(token_counts) == len(plan.token_ids)
        and len(plan.token_ids) <= limits.max_num_batched_tokens
        and max(lengths) <= limits.max_seq_len
    )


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


def _has_valid_table_entries(plan: Plan, limits: Capabilities, num_blocks: int) -> bool:
    num_entries = len(plan.table_slots)
    table_width = math.ceil(limits.max_seq_len / limits.block_size)
    return (
        num_entries <= limits.max_num_seqs * table_width
        and len(plan.table_indices) == num_entries
        and len(plan.table_block_ids) == num_entries
        and _all_below(plan.table_slots, limits.max_num_seqs)
        and _all_below(plan.table_indices, table_width)
        and _all_below(plan.table_block_ids, num_blocks)
    )


def _has_valid_logprob_indices(plan: Plan) -> bool:
    return (
        len(plan.prompt_logprob_rows) == len(plan.prompt_logprob_token_ids)
        and _all_below(plan.prompt_logprob_rows, len(plan.token_ids))
        and _all_below(plan.sample_logprob_indices, num_samples(plan))
    )


def _is_valid_admission(admission: Admission, limits: Capabilities, vocab_size: int) -> bool:
    if admission.variant.adapter and admission.adapter_slot >= limits.max_loras:
        return False
    return (
        admission.slot < limits.max_num_seqs
        and len(admission.token_ids) < limits.max_seq_len
        and _all_below(admission.stop_token_ids, vocab_size)
        and _all_below(admission.logits_processing.logit_bias, vocab_size)
    )


def _all_below(values: Iterable[int], bound: int) -> bool:
    return max(values, default=-1) < bound
