"""Kernels trust their indices, so a damaged plan must stop here."""

from collections.abc import Iterable, Sized
from operator import add, sub

from nanoserve.common.cluster.protocol import num_samples
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.worker_pb2 import Capabilities, Plan


def check_plan(plan: Plan, limits: Capabilities, num_blocks: int, vocab_size: int) -> None:
    if plan.draft_pass.slots:
        check_plan(plan.draft_pass, limits, num_blocks, vocab_size)
    counts, table_width = plan.token_counts, -(-limits.max_seq_len // limits.block_size)
    parallel: list[list[Sized]] = [
        [counts, plan.slots, plan.start_positions, plan.should_sample, plan.draft_counts or counts],
        [plan.table_slots, plan.table_indices, plan.table_block_ids],
        [plan.prompt_logprob_rows, plan.prompt_logprob_token_ids],
    ]
    bounds: list[tuple[Iterable[int], int]] = [
        (plan.slots, limits.max_num_seqs),
        (plan.table_slots, limits.max_num_seqs),
        (plan.table_indices, table_width),
        (plan.table_block_ids, num_blocks),
        (map(add, plan.start_positions, counts), limits.max_seq_len + 1),
        (plan.prompt_logprob_rows, len(plan.token_ids)),
        (plan.sample_logprob_indices, num_samples(plan)),
        (map(sub, plan.draft_counts, counts), 0),
        ([sum(plan.draft_counts)], limits.max_drafts + 1),
    ]
    for admission in plan.admissions:
        bounds += [
            ([admission.slot], limits.max_num_seqs),
            ([admission.adapter_slot] if admission.variant.adapter else [], limits.max_loras),
            ([len(admission.token_ids)], limits.max_seq_len),
            ([*admission.stop_token_ids, *admission.logits_processing.logit_bias], vocab_size),
        ]
    if not (
        all(len(set(map(len, arrays))) == 1 for arrays in parallel)
        and 0 < len(counts) <= limits.max_num_seqs
        and min(counts) > 0
        and sum(counts) == len(plan.token_ids) <= limits.max_num_batched_tokens
        and len(plan.table_slots) <= limits.max_num_seqs * table_width
        and all(max(values, default=-1) < bound for values, bound in bounds)
    ):
        raise NanoserveError(Reason.INTERNAL, f"the plan of step {plan.step} is damaged")
