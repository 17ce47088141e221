"""Proposes draft tokens with a small draft model, for speculative decoding.

The draft model shares the target's block tables and random keys, so where the two models give the
same probabilities they also sample the same token. Rank 0 runs the whole draft model.

A recurrent draft model shares the target's state ids too. It stores its state after a draft token
under the id that the target uses for the same token, so its own state never has to be rolled back.
"""

from dataclasses import dataclass
from itertools import accumulate, compress

from nanoserve.common.cluster.protocol import DRAFT_TOKEN
from nanoserve.protos.worker_pb2 import Plan, StatePlan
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
    # With a recurrent target: the ids of the draft model's own state, and of one for each draft.
    state_ids: list[int]


class Drafter:
    """Runs the draft model once for each draft token. The host reads each to plan the next pass."""

    def __init__(self, loaded: LoadedModel, inputs: StepInputs, can_replay: bool) -> None:
        self.forward = Forward(loaded, inputs, can_replay)
        self.sampler = Sampler(loaded)

    def propose(self, plan: Plan) -> list[int]:
        """Returns the draft tokens that the plan asks for, sequence after sequence."""
        proposals = _empty_proposals(plan)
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


def _empty_proposals(plan: Plan) -> dict[int, _DraftProposal]:
    """Returns a proposal for each sequence that the plan wants drafts for, by slot."""
    draft_pass = plan.draft_pass
    own_state_ids = dict(zip(draft_pass.slots, draft_pass.states.target_ids, strict=False))
    state_id_by_row = dict(zip(plan.states.target_rows, plan.states.target_ids, strict=True))
    end_rows = list(accumulate(plan.token_counts))
    proposals = {}
    for index, num_drafts in enumerate(plan.draft_counts):
        if num_drafts == 0:
            continue
        slot = plan.slots[index]
        state_ids = []
        if own_state_ids:
            draft_rows = range(end_rows[index] - num_drafts, end_rows[index])
            state_ids = [own_state_ids[slot], *(state_id_by_row[row] for row in draft_rows)]
        proposals[slot] = _DraftProposal(plan.start_positions[index], num_drafts, [], state_ids)
    return proposals


def _first_pass(plan: Plan) -> Plan:
    """The draft model runs before the target, so it must apply the plan's new slots and blocks."""
    new_states = StatePlan(new_ids=plan.states.new_ids, new_block_ids=plan.states.new_block_ids)
    first_pass = Plan(
        admissions=plan.admissions, table_changes=plan.table_changes, states=new_states
    )
    first_pass.MergeFrom(plan.draft_pass)
    return first_pass


def _next_pass(proposals: dict[int, _DraftProposal]) -> Plan:
    """Plans a decode step on the latest draft token of each proposal."""
    plan = Plan(slots=list(proposals))
    for row, proposal in enumerate(proposals.values()):
        num_drafts = len(proposal.token_ids)
        plan.start_positions.append(proposal.start_position + num_drafts)
        plan.token_counts.append(1)
        plan.should_sample.append(True)
        plan.token_ids.append(proposal.token_ids[-1])
        if proposal.state_ids:
            plan.states.sources.append(proposal.state_ids[num_drafts - 1])
            plan.states.target_rows.append(row)
            plan.states.target_ids.append(proposal.state_ids[num_drafts])
    return plan
