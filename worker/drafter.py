"""Proposes draft tokens with a small draft model, for speculative decoding.

The draft model shares the target's block tables and random keys, so where the two models give the
same probabilities they also sample the same token. Rank 0 runs the whole draft model.
"""

from dataclasses import dataclass
from itertools import compress

from nanoserve.common.cluster.protocol import DRAFT_TOKEN
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.forward import Forward
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.sampling.sampler import Sampler
from nanoserve.worker.step_inputs import StepInputs


@dataclass
class _DraftProposal:
    """The draft tokens proposed so far for one sequence."""

    start_position: int  # the position of the real token that the first draft token follows
    num_wanted: int
    token_ids: list[int]


class Drafter:
    """Runs the draft model once for each draft token. The host reads each to plan the next pass."""

    def __init__(self, loaded: LoadedModel, inputs: StepInputs, can_replay: bool) -> None:
        self.forward = Forward(loaded, inputs, can_replay)
        self.sampler = Sampler(loaded)

    def propose(self, plan: Plan) -> list[int]:
        """Returns the draft tokens that the plan asks for, sequence after sequence."""
        proposals: dict[int, _DraftProposal] = {}  # by slot
        for index, num_drafts in enumerate(plan.draft_counts):
            if num_drafts:
                start_position = plan.start_positions[index]
                proposals[plan.slots[index]] = _DraftProposal(start_position, num_drafts, [])

        draft_pass = _first_pass(plan)
        while draft_pass.slots:
            sampling_slots = compress(draft_pass.slots, draft_pass.should_sample)
            unfinished = {}
            for slot, token_id in zip(sampling_slots, self._run(draft_pass), strict=True):
                proposal = proposals[slot]
                # A failed sample has a negative code. Any token can stand in, as it is verified.
                proposal.token_ids.append(max(token_id, 0))
                if len(proposal.token_ids) < proposal.num_wanted:
                    unfinished[slot] = proposal
            draft_pass = _next_pass(unfinished)

        draft_token_ids = []
        for proposal in proposals.values():
            draft_token_ids += proposal.token_ids
        return draft_token_ids

    def _run(self, draft_pass: Plan) -> list[int]:
        step_tensors, hidden = self.forward(draft_pass)
        logits = self.sampler.compute_logits(step_tensors, hidden)
        self.sampler.sample(draft_pass, step_tensors, logits)
        token_ids: list[int] = step_tensors.sampled_token_ids.tolist()
        return token_ids


def with_draft_tokens(plan: Plan, draft_token_ids: list[int]) -> Plan:
    """Returns a copy of the plan, with the draft tokens in place of its DRAFT_TOKEN codes."""
    drafts = iter(draft_token_ids)
    filled = Plan()
    filled.CopyFrom(plan)
    filled.token_ids[:] = [
        next(drafts) if token_id == DRAFT_TOKEN else token_id for token_id in plan.token_ids
    ]
    return filled


def _first_pass(plan: Plan) -> Plan:
    """The draft model runs before the target, so it must apply the plan's new slots and blocks."""
    first_pass = Plan(
        admissions=plan.admissions,
        table_slots=plan.table_slots,
        table_indices=plan.table_indices,
        table_block_ids=plan.table_block_ids,
    )
    first_pass.MergeFrom(plan.draft_pass)
    return first_pass


def _next_pass(proposals: dict[int, _DraftProposal]) -> Plan:
    """Plans a decode step on the latest draft token of each proposal."""
    return Plan(
        slots=list(proposals),
        start_positions=[each.start_position + len(each.token_ids) for each in proposals.values()],
        token_counts=[1] * len(proposals),
        should_sample=[True] * len(proposals),
        token_ids=[each.token_ids[-1] for each in proposals.values()],
    )
