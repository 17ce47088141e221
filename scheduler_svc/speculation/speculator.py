"""Adds draft tokens to a step where they are likely to pay, and verifies them afterwards.

A small step is bound by reading the weights, so a few more tokens in it cost almost nothing. A
draft is worth adding if its gain exceeds its cost, both in tokens. The gain is the probability that
it is accepted. The cost is the time that it adds to the step, times the step's tokens per second.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, MAX_DRAFTS_PER_SEQUENCE, PENDING_TOKEN
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.speculation.acceptance import MAX_MATCH_LENGTH, AcceptanceRates
from nanoserve.scheduler_svc.speculation.draft_costs import DraftCosts
from nanoserve.scheduler_svc.speculation.sequence_drafts import Drafts, SequenceDrafts
from nanoserve.scheduler_svc.step import Chunk, Step

_MIN_PROBABILITY = 0.15  # a draft that is less likely to be accepted is never added
_MARGIN = 1.15  # drafts must gain this many times their cost, as some costs are not modelled
# Under max_token_gap_ms, the draft model computes at most this many tokens in a step.
_MAX_DRAFT_PASS_WITH_GAP = 32
_MAX_EXPECTED_TOKENS = 128  # an output is not expected to go on for longer than this


@dataclass(eq=False)
class _Proposal:
    """The draft tokens that one decode could have, and how many of them the step takes."""

    chunk: Chunk
    token_ids: list[int]
    probabilities: list[float]  # that each draft is accepted, along with all those before it
    work_per_token: float
    num_chosen: int = 0


class Speculator:
    """Chooses each step's draft tokens, which come from lookup, grammars or a draft model."""

    def __init__(
        self, limits: Capabilities, blocks: BlockManager, cost_model: CostModel, has_max_gap: bool
    ) -> None:
        self._blocks = blocks
        self._cost_model = cost_model
        self._costs = DraftCosts(limits)
        self._max_drafts_per_step = limits.max_drafts
        if blocks.state_group:
            self._max_drafts_per_step = min(limits.max_drafts, blocks.state_group.max_drafts)
        self._has_draft_model = limits.HasField("draft_timings")
        self._max_draft_pass_tokens = limits.max_num_batched_tokens
        if has_max_gap:
            self._max_draft_pass_tokens = min(self._max_draft_pass_tokens, _MAX_DRAFT_PASS_WITH_GAP)
        self._overall_rates = AcceptanceRates()
        self._states: WeakKeyDictionary[Sequence, SequenceDrafts] = WeakKeyDictionary()

    def add_drafts(self, step: Step, num_tokens_left: int) -> None:
        """Adds up to `num_tokens_left` draft tokens to the step's decodes."""
        self._overall_rates.count_step()
        if self._is_too_full_for_drafts(step):
            return
        if not self._has_draft_model:
            self._ask_for_grammar_drafts(step)
        proposals = [self._propose(chunk) for chunk in step.chunks if chunk.is_decode]
        max_drafts = min(num_tokens_left, self._max_drafts_per_step)
        seconds_saved = self._choose_drafts(step, proposals, max_drafts)
        if seconds_saved <= 0:
            return
        if self._has_draft_model and not self._draft_prefill_pays(proposals, seconds_saved):
            return

        for proposal in proposals:
            if proposal.num_chosen == 0:
                continue
            chunk = proposal.chunk
            if self._has_draft_model and self._draft_pass_end(step, chunk) < chunk.end:
                self._add_to_draft_pass(step, chunk)  # it can propose only once it has caught up
            # Nobody is preempted for the sake of drafts.
            elif self._blocks.grow(chunk.sequence, chunk.end, proposal.num_chosen):
                if self._has_draft_model:
                    self._add_to_draft_pass(step, chunk)
                step.add_drafts(chunk, proposal.token_ids[: proposal.num_chosen])

    def verify_drafts(self, step: Step, result: StepResult) -> None:
        """Finds the accepted drafts, rolls back the others, and updates the acceptance rates."""
        if not step.plan.draft_counts:
            return
        step.check_drafts(result)
        for chunk in step.chunks:
            if not chunk.drafts or not chunk.is_current:
                continue
            chunk.sequence.roll_back_rejected_drafts(len(chunk.drafts), chunk.num_accepted)
            # The draft model has computed every draft but the last. It keeps the accepted ones' KV,
            # but a recurrent one has kept only its state from before them.
            if self._blocks.state_group is None:
                num_kept = min(chunk.num_accepted, len(chunk.drafts) - 1)
                chunk.sequence.num_draft_model_tokens = chunk.end + num_kept
            # The drafts after the first rejected one were never put to the test.
            num_tested = min(chunk.num_accepted + 1, len(chunk.drafts))
            rates = self._states[chunk.sequence].rates
            for index in range(num_tested):
                rates.record(chunk.draft_kinds[index], is_accepted=index < chunk.num_accepted)

    def keep_grammar_drafts(self, step: Step, result: StepResult) -> None:
        """Call it once the step's tokens have been appended, because the drafts follow those."""
        sequences = {c.sequence.serial_number: c.sequence for c in step.chunks if c.is_current}
        for draft in result.grammar_drafts:
            if sequence := sequences.get(draft.sequence_id):
                self._state_of(sequence).set_grammar_draft(draft, len(sequence.token_ids))

    def _state_of(self, sequence: Sequence) -> SequenceDrafts:
        if sequence not in self._states:
            self._states[sequence] = SequenceDrafts(self._overall_rates, len(sequence.token_ids))
        return self._states[sequence]

    def _ask_for_grammar_drafts(self, step: Step) -> None:
        for chunk in step.chunks:
            sequence = chunk.sequence
            if chunk.num_samples and sequence.has_grammar:
                step.plan.wants_grammar_drafts = True
                step.awaits_drafts |= self._state_of(sequence).expects_grammar_draft(chunk.end)

    def _is_too_full_for_drafts(self, step: Step) -> bool:
        """Whether even a draft that is sure to be accepted would not pay.

        This spares a large batch the search for drafts. It leaves attention out of the work,
        because a draft's attention costs about as much as that of the step's other tokens.
        """
        seconds = self._costs.seconds(step.num_tokens)
        seconds_with_draft = self._costs.seconds(step.num_tokens + 1)
        cost_in_tokens = step.num_tokens * (seconds_with_draft / seconds - 1)
        return _MARGIN * cost_in_tokens >= 1

    def _propose(self, chunk: Chunk) -> _Proposal:
        sequence = chunk.sequence
        state = self._state_of(sequence)
        state.rates.count_step()

        max_drafts = min(MAX_DRAFTS_PER_SEQUENCE, sequence.length_limit - chunk.end - 1)
        num_pending = chunk.end - len(sequence.token_ids)  # steps in flight are sampling these
        if self._has_draft_model:
            # The draft model must compute the pending tokens, and a plan can name only the latest.
            count = max_drafts if num_pending <= 1 else 0
            token_ids, kinds = Drafts([DRAFT_TOKEN] * count, [MAX_MATCH_LENGTH] * count)
            num_skipped = 0
        else:
            # The proposal must predict the pending tokens too, and the drafts are those after them.
            token_ids, kinds = state.propose(sequence.token_ids, num_pending + max_drafts)
            num_skipped = num_pending

        probabilities = []
        probability = 1.0
        for kind in kinds:
            probability *= state.rates.probability(kind)
            if probability <= _MIN_PROBABILITY:
                break
            probabilities.append(probability)

        chunk.draft_kinds = tuple(kinds[num_skipped:])
        work_per_token = self._cost_model.work(chunk.end, 1)
        return _Proposal(
            chunk, token_ids[num_skipped:], probabilities[num_skipped:], work_per_token
        )

    def _choose_drafts(self, step: Step, proposals: list[_Proposal], max_drafts: int) -> float:
        """Sets `num_chosen` in the proposals. Returns the seconds saved on each output token.

        Each round gives one more draft to every proposal whose next draft is worth its work. The
        rounds go on while they raise the step's expected tokens per second. The stall is paid once
        for all the drafts, so the saving can still come out negative.
        """
        costs = self._costs
        expected_tokens = float(step.num_tokens)
        work = self._cost_model.step_work(step)
        seconds_without_drafts = costs.seconds(work)
        overhead_seconds = costs.stall_seconds
        seconds = seconds_without_drafts + overhead_seconds

        for depth in range(MAX_DRAFTS_PER_SEQUENCE):
            seconds_per_work = costs.seconds(work + 1) - costs.seconds(work)
            tokens_per_work = _MARGIN * seconds_per_work * expected_tokens / seconds
            proposals = _worth_extending(proposals, depth, tokens_per_work)[:max_drafts]
            if not proposals:
                break

            added_tokens = sum(proposal.probabilities[depth] for proposal in proposals)
            added_work = sum(proposal.work_per_token for proposal in proposals)
            overhead_seconds += costs.draft_pass_seconds(added_work)
            new_seconds = costs.seconds(work + added_work) + overhead_seconds
            if added_tokens / expected_tokens <= _MARGIN * (new_seconds / seconds - 1):
                break

            for proposal in proposals:
                proposal.num_chosen += 1
            expected_tokens += added_tokens
            work += added_work
            seconds = new_seconds
            max_drafts -= len(proposals)
        return seconds_without_drafts - seconds * step.num_tokens / expected_tokens

    def _draft_prefill_pays(self, proposals: list[_Proposal], seconds_saved: float) -> bool:
        """Whether the drafts should save twice the time that the draft model needs to catch up.

        The draft model computes a sequence's KV only once its drafts are wanted. Otherwise it
        would slow down every prompt.
        """
        missing_work = 0.0
        remaining_tokens = 0
        for proposal in proposals:
            if proposal.num_chosen == 0:
                continue
            chunk = proposal.chunk
            num_missing = chunk.start - chunk.sequence.num_draft_model_tokens
            missing_work += num_missing * proposal.work_per_token
            num_remaining = chunk.sequence.options.max_length - chunk.end
            remaining_tokens += min(num_remaining, _MAX_EXPECTED_TOKENS)
        expected_saving = seconds_saved * remaining_tokens / max(len(proposals), 1)
        return expected_saving > 2 * self._costs.draft_prefill_seconds(missing_work)

    def _draft_pass_end(self, step: Step, chunk: Chunk) -> int:
        """How far the draft model gets with the chunk's sequence, in what is left of its pass."""
        num_tokens_left = self._max_draft_pass_tokens - len(step.plan.draft_pass.token_ids)
        return min(chunk.end, chunk.sequence.num_draft_model_tokens + num_tokens_left)

    def _add_to_draft_pass(self, step: Step, chunk: Chunk) -> None:
        """Has the draft model compute as many of the tokens that it lacks as fit in its pass."""
        draft_pass = step.plan.draft_pass
        sequence = chunk.sequence
        start = sequence.num_draft_model_tokens
        end = self._draft_pass_end(step, chunk)
        if end == start:
            return
        draft_pass.slots.append(sequence.slot)
        draft_pass.start_positions.append(start)
        draft_pass.token_counts.append(end - start)
        draft_pass.should_sample.append(end == chunk.end)
        draft_pass.token_ids.extend(sequence.token_ids[start:end])
        if end > len(sequence.token_ids):
            draft_pass.token_ids.append(PENDING_TOKEN)
        if self._blocks.state_group:
            last_row = len(draft_pass.token_ids) - 1
            self._blocks.state_group.write_draft_pass(draft_pass.states, sequence, start, last_row)
        sequence.num_draft_model_tokens = end


def _worth_extending(
    proposals: list[_Proposal], depth: int, tokens_per_work: float
) -> list[_Proposal]:
    """The proposals whose draft at `depth` should gain more tokens than its work would."""
    return [
        each
        for each in proposals
        if depth < len(each.probabilities)
        and each.probabilities[depth] > tokens_per_work * each.work_per_token
    ]
