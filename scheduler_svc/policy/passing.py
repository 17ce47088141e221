"""Lets a short prompt pass a long one that is being computed, without starving the long one."""

from collections.abc import Iterable
from itertools import islice

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.policy.advisor import PolicyAdvisor
from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.sequence import Sequence

_LOOK_AHEAD = 64  # the waiting sequences that are looked at in each step
_SHORT_SHARE = 1 / 4  # of the long prompt's length


class PassingRule:
    """Finds the prompts of one tenant that go before its most urgent prefill in the next step.

    A prompt is long if it needs more than one step's token budget. Another is short beside it if it
    does not, or if it has at most a quarter as many tokens to compute. Short prompts pass only
    while they have had no more work than the long one, so it takes at most twice as long.
    """

    def __init__(
        self,
        limits: Capabilities,
        blocks: BlockManager,
        cost_model: CostModel,
        advisor: PolicyAdvisor,
    ) -> None:
        self._step_tokens = limits.max_num_batched_tokens
        self._blocks = blocks
        self._cost_model = cost_model
        self._advisor = advisor

    def passers(self, prefills: list[Sequence], queue: Iterable[Sequence]) -> list[Sequence]:
        """The running and waiting sequences that pass `prefills[0]`, the shortest first."""
        if not prefills or not self._may_be_passed(prefills[0]):
            return []
        long = prefills[0]
        waiting = list(islice(queue, _LOOK_AHEAD))
        if waiting and waiting[0].place.sort_key < long.place.sort_key:
            return []  # this one goes first in any case, and nobody may pass it

        waiting = [each for each in waiting if not self._blocks.is_awaiting_writer(each)]
        max_tokens = max(self._step_tokens, _SHORT_SHARE * _prefill_length(long))
        num_uncomputed = {each: self._num_uncomputed(each) for each in prefills[1:] + waiting}
        short = [each for each, count in num_uncomputed.items() if count <= max_tokens]
        less_urgent = self._advisor.displaced_by(long, short) if short else []
        return sorted(
            (each for each in short if each not in less_urgent), key=num_uncomputed.__getitem__
        )

    def _may_be_passed(self, sequence: Sequence) -> bool:
        is_long = _prefill_length(sequence) > self._step_tokens
        start = sequence.num_cached_at_start
        own_work = self._cost_model.work(start, sequence.num_scheduled - start)
        has_target = sequence.place.first_token_due is not None
        return is_long and not has_target and sequence.work_passed_by <= own_work

    def _num_uncomputed(self, sequence: Sequence) -> int:
        num_ready = self._blocks.num_ready_tokens(sequence)
        return len(sequence.token_ids) - num_ready


def _prefill_length(sequence: Sequence) -> int:
    return len(sequence.token_ids) - sequence.num_cached_at_start
