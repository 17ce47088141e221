"""Shares the workers' time between tenants by weight. This is start-time fair queueing.

Each tenant is charged the work of its tokens, divided by its weight. The one that has had the least
goes first in the next step. A tenant that asks for less than its share saves up nothing, so it
cannot later shut the others out.
"""

from collections import defaultdict

from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.policy.tenants import TenantAccounts
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step

# A batch of decodes is large if it takes this many times as long as reading the weights. A smaller
# one costs little beside other work, so leaving it out would give nobody much.
_LARGE_BATCH_READS = 3


class TimeShares:
    """Decides whose prompts come first in a step, and whose decodes skip that step."""

    def __init__(self, accounts: TenantAccounts, cost_model: CostModel) -> None:
        self._accounts = accounts
        self._cost_model = cost_model

    def in_turn(self) -> list[str]:
        """The tenants, with the one that is furthest behind its share first."""
        accounts = self._accounts
        return sorted(accounts, key=lambda name: (accounts[name].lead, -accounts[name].weight))

    def decodes_in_turn(self, decodes: list[Sequence], prefills: list[Sequence]) -> list[Sequence]:
        """Leaves out each large batch whose tenant is ahead of one that can fill the step itself.

        A CPU is saturated long before its slots are, and only this gives weights an effect there.
        """
        if not self._accounts.are_several:
            return decodes
        work: defaultdict[str, float] = defaultdict(float)
        for sequence in decodes:
            work[sequence.tenant] += self._cost_model.work(sequence.num_scheduled, 1)
        large = {tenant for tenant in work if self._is_large(work[tenant])}

        # These are the leads that the tenants who can fill the step will have after their decodes.
        leads = [
            self._accounts[tenant].lead + work[tenant] / self._accounts[tenant].weight
            for tenant in large | {sequence.tenant for sequence in prefills}
        ]
        least_lead = min(leads, default=0)
        ahead = {tenant for tenant in large if self._accounts[tenant].lead > least_lead}
        return [sequence for sequence in decodes if sequence.tenant not in ahead]

    def charge(self, step: Step, left_wanting: str | None) -> None:
        """Charges a step that has been planned. The budget ran out in `left_wanting`'s turn."""
        accounts = self._accounts
        if not accounts.are_several:
            return
        work: defaultdict[str, float] = defaultdict(float)
        for chunk in step.chunks:
            sequence = chunk.sequence
            num_tokens = sequence.num_scheduled - chunk.start  # this counts its drafts too
            work[sequence.tenant] += self._cost_model.chunk_work(sequence, chunk.start, num_tokens)

        # All the tenants before this one have had what they could use, and are owed nothing.
        last_in_turn = left_wanting or max(work, key=lambda tenant: accounts[tenant].lead)
        baseline = accounts[last_in_turn].lead
        for tenant, account in accounts.items():
            account.lead = max(account.lead + work[tenant] / account.weight - baseline, 0)

    def _is_large(self, work: float) -> bool:
        return self._cost_model.seconds(work) > _LARGE_BATCH_READS * self._cost_model.seconds(0)
