"""Adds drafts to a step where they are likely to pay, and settles them afterwards.

A small step is bound by reading the weights, so a few more tokens in it cost next to nothing. A
draft is worth adding if its chance is above the tokens that its time would yield otherwise.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, PENDING_TOKEN
from nanoserve.protos.worker_pb2 import Capabilities, StepResult, StepTimings
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.speculation.ngram import MAX_EVIDENCE, Lookup, Odds
from nanoserve.scheduler_svc.step import Chunk, Step

_MOST_DRAFTS = 16  # for one sequence in one step
_MARGIN = 1.15  # by which drafts must pay, for the costs that are not counted
_LEAST_CHANCE = 0.15
_PACED_READ = 32  # tokens; few enough to keep max_token_gap_ms
_HORIZON = 128  # tokens that an answer is expected to go on for, at most


@dataclass(eq=False)
class _Offer:
    chunk: Chunk
    guesses: list[int]
    chances: list[float]  # that each guess is accepted, along with all before it
    work: float  # of one token here; more, far into a sequence
    count: int = 0  # that the step takes


class Speculator:
    def __init__(self, limits: Capabilities, blocks: BlockManager, is_paced: bool) -> None:
        budget = limits.max_num_batched_tokens
        self._most_read = min(budget, _PACED_READ) if is_paced else budget  # by the draft model
        self._limits, self._blocks = limits, blocks
        self._has_model = limits.HasField("draft_timings")
        self._odds = Odds()
        self._own: WeakKeyDictionary[Sequence, tuple[Lookup, Odds]] = WeakKeyDictionary()

    def add_drafts(self, step: Step) -> None:
        cost, count = self._limits.step_timings, step.num_tokens
        self._odds.fade()
        if _MARGIN * count * (_seconds(cost, count + 1) / _seconds(cost, count) - 1) >= 1:
            return  # the step is so full that even a sure guess would not pay
        offers = [self._offer(chunk) for chunk in step.chunks if chunk.is_decoding]
        saving = self._choose(step, offers)
        if saving <= 0 or (self._has_model and not self._catching_up_pays(offers, saving)):
            return
        for offer in offers:
            chunk, sequence = offer.chunk, offer.chunk.sequence
            if not (offer.count and self._blocks.grow(sequence, chunk.end + offer.count)):
                continue
            if not self._has_model or self._add_draft_pass(step, chunk):
                step.add_drafts(chunk, offer.guesses[: offer.count])

    def settle(self, step: Step, result: StepResult) -> None:
        step.check_drafts(result)
        for chunk in [each for each in step.chunks if each.drafts and each.is_current]:
            chunk.sequence.settle(len(chunk.drafts), chunk.num_accepted)
            for i in range(min(chunk.num_accepted + 1, len(chunk.drafts))):
                self._own[chunk.sequence][1].note(chunk.evidence + i, i < chunk.num_accepted)

    def _offer(self, chunk: Chunk) -> _Offer:
        sequence = chunk.sequence
        if sequence not in self._own:
            self._own[sequence] = Lookup(), Odds(self._odds)
        lookup, odds = self._own[sequence]
        odds.fade()
        most = min(_MOST_DRAFTS, sequence.length_limit - chunk.end - 1)
        unseen = chunk.end - len(sequence.token_ids)  # tokens that steps in flight are drawing
        if self._has_model:
            guesses, evidence = [DRAFT_TOKEN] * (most if unseen < 2 else 0), MAX_EVIDENCE
        else:
            guesses, evidence = lookup.guess(sequence.token_ids, unseen + most)
        chance, chances = 1.0, []
        for i in range(len(guesses)):
            chances.append(chance := chance * odds.chance(evidence + i))
        skipped = 0 if self._has_model else unseen
        chunk.evidence = evidence + skipped
        work = 1 + chunk.end / max(self._limits.keys_per_token_of_work, 1)
        return _Offer(chunk, guesses[skipped:], chances[skipped:], work)

    def _choose(self, step: Step, offers: list[_Offer]) -> float:
        """Lengthens the offers round by round, while the step's rate rises.

        Returns the seconds that this is expected to save on each token of a sequence. The stall
        is paid once for all the drafts, so it can make that negative.
        """
        limits, tokens = self._limits, float(step.num_tokens)
        work = tokens + sum(offer.work - 1 for offer in offers)
        plain = _seconds(limits.step_timings, work)
        drafting = limits.step_timings.stall_seconds
        seconds = plain + drafting
        room = min(step.room, limits.max_drafts)
        for depth in range(_MOST_DRAFTS):
            marginal = _seconds(limits.step_timings, work + 1) - _seconds(limits.step_timings, work)
            price = _MARGIN * marginal * tokens / seconds  # in tokens, of one more unit of work
            offers = [
                each
                for each in offers
                if depth < len(each.chances)
                and each.chances[depth] > max(price * each.work, _LEAST_CHANCE)
            ][:room]
            if not offers:
                break
            gain, more = sum(each.chances[depth] for each in offers), sum(o.work for o in offers)
            drafting += _seconds(limits.draft_timings, more) + limits.draft_timings.stall_seconds
            longer = _seconds(limits.step_timings, work + more) + drafting
            if gain / tokens <= _MARGIN * (longer / seconds - 1):
                break
            tokens, work, seconds, room = tokens + gain, work + more, longer, room - len(offers)
            for offer in offers:
                offer.count += 1
        return plain - seconds * step.num_tokens / tokens

    def _catching_up_pays(self, offers: list[_Offer], saving: float) -> bool:
        """The draft model reads a sequence only once it is wanted, or all prompts would slow."""
        chosen = [offer for offer in offers if offer.count]
        unread = sum((o.chunk.start - o.chunk.sequence.num_drafted) * o.work for o in chosen)
        left = [min(o.chunk.sequence.max_length - o.chunk.end, _HORIZON) for o in chosen]
        expected = saving * sum(left) / max(len(offers), 1)
        return expected > 2 * unread * self._limits.draft_timings.token_seconds

    def _add_draft_pass(self, step: Step, chunk: Chunk) -> bool:
        """Has the draft model read on, within a step's budget. True if it gets to the end."""
        plan, sequence = step.plan.draft_pass, chunk.sequence
        start, room = sequence.num_drafted, self._most_read - len(plan.token_ids)
        if (end := min(chunk.end, start + room)) > start:
            plan.slots.append(sequence.slot)
            plan.start_positions.append(start)
            plan.token_counts.append(end - start)
            plan.should_sample.append(end == chunk.end)
            plan.token_ids.extend([*sequence.token_ids[start:end], PENDING_TOKEN][: end - start])
            sequence.num_drafted = end
        return end == chunk.end


def _seconds(cost: StepTimings, work: float) -> float:
    """Reading the weights and multiplying overlap, but not fully."""
    return math.hypot(cost.read_seconds, work * cost.token_seconds)
