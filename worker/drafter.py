"""A small model that guesses the next tokens.

It shares the target's block tables and random keys, so where the two agree on the odds they also
draw the same token. One rank runs all of it.
"""

from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.forward import Forward
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.sampling.sampler import Sampler
from nanoserve.worker.step_inputs import StepInputs


class Drafter:
    """Runs the draft model once for each guess. The host reads each guess to plan the next."""

    def __init__(self, loaded: LoadedModel, inputs: StepInputs, may_replay: bool) -> None:
        self.forward = Forward(loaded, inputs, may_replay)
        self.sampler = Sampler(loaded.kernels, loaded.model.vocabulary.logits, None)

    def guess(self, plan: Plan) -> list[int]:
        """The plan's drafts, sequence after sequence."""
        current = Plan(
            admissions=plan.admissions,
            table_slots=plan.table_slots,
            table_indices=plan.table_indices,
            table_block_ids=plan.table_block_ids,
        )
        current.MergeFrom(plan.draft_pass)
        chunks = zip(plan.slots, plan.start_positions, plan.draft_counts, strict=False)
        wanted = {slot: (start, count) for slot, start, count in chunks if count}
        guesses: dict[int, list[int]] = {slot: [] for slot in wanted}
        while current.slots:
            drawing = [
                slot for slot, s in zip(current.slots, current.should_sample, strict=True) if s
            ]
            for slot, token_id in zip(drawing, self._draw(current), strict=True):
                guesses[slot].append(max(token_id, 0))  # a failed draw is just a bad guess
            slots = [slot for slot in drawing if len(guesses[slot]) < wanted[slot][1]]
            current = Plan(
                slots=slots,
                start_positions=[wanted[slot][0] + len(guesses[slot]) for slot in slots],
                token_counts=[1] * len(slots),
                should_sample=[True] * len(slots),
                token_ids=[guesses[slot][-1] for slot in slots],
            )
        return [token_id for own in guesses.values() for token_id in own]

    def _draw(self, plan: Plan) -> list[int]:
        step, hidden = self.forward(plan)
        self.sampler.draw(plan, step, self.sampler.logits(step, hidden))
        drawn: list[int] = step.drawn.tolist()
        return drawn
