"""Puts the scheduler's questions about sequences to the scheduling policy."""

from collections.abc import Iterable

from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.policy.policies import RequestInfo
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence, by_sort_key


class PolicyAdvisor:
    """Asks the policy about sequences. The policy itself sees only a RequestInfo for each."""

    def __init__(
        self,
        policy: GuardedPolicy,
        running: RunningSet,
        blocks: BlockManager,
        cost_model: CostModel,
    ) -> None:
        self.now = 0.0  # the Scheduler sets this whenever it is told the time
        self.refreshes_keys = policy.refreshes_keys
        self.may_displace = policy.may_displace
        self._policy = policy
        self._running = running
        self._blocks = blocks
        self._cost_model = cost_model

    def key(self, sequence: Sequence) -> tuple[float, ...]:
        return self._policy.key(self._describe(sequence))

    def refuses(self, sequence: Sequence) -> bool:
        return sequence.place.may_be_refused and self._policy.refuses(self._describe(sequence))

    def displaces(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether `sequence` is so much more urgent that it may take the place of `other`."""
        return bool(self.displaced_by(sequence, [other]))

    def displaced_by(self, sequence: Sequence, others: Iterable[Sequence]) -> list[Sequence]:
        """Those of `others` whose place `sequence` may take."""
        if not self.may_displace:
            return []
        request = self._describe(sequence)
        return [other for other in others if self._policy.displaces(request, self._describe(other))]

    def choose_victim(self, running: Iterable[Sequence]) -> Sequence:
        """The one to preempt, among some running sequences of one tenant."""
        candidates = sorted(running, key=by_sort_key)
        index = self._policy.victim([self._describe(sequence) for sequence in candidates])
        return candidates[index]

    def _describe(self, sequence: Sequence) -> RequestInfo:
        options = sequence.options
        place = sequence.place
        cost_model = self._cost_model
        num_ready = self._blocks.num_ready_tokens(sequence)
        num_uncached = max(len(sequence.token_ids) - num_ready, 0)
        prefill_work = cost_model.work(num_ready, num_uncached)
        # Each running sequence will have at least one token in the next step.
        work_ahead = cost_model.work_in_flight + len(self._running)
        return RequestInfo(
            now=self.now,
            arrival=place.arrival,
            priority=place.priority,
            first_token_due=place.first_token_due,
            prompt_tokens=options.num_prompt_tokens,
            output_tokens=len(sequence.token_ids) - options.num_prompt_tokens,
            max_tokens=options.max_length - options.num_prompt_tokens,
            uncached_tokens=num_uncached,
            prefill_seconds=cost_model.optimistic_seconds(prefill_work, self.now),
            busy_seconds=cost_model.optimistic_seconds(work_ahead, self.now),
            adapter=sequence.variant.adapter,
        )
