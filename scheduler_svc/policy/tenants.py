"""The tenants that have work in the scheduler. A tenant is an API key, or a team's keys."""

import math
from dataclasses import dataclass

from nanoserve.protos.scheduler_pb2 import Share
from nanoserve.scheduler_svc.bookkeeping import OUTRANKING
from nanoserve.scheduler_svc.sequence import Sequence


@dataclass(eq=False)
class TenantAccount:
    """What a tenant is entitled to, and what it has had lately."""

    last_running_at: float  # when it last had a running sequence, or else when it came
    weight: float = 1.0
    num_sequences: int = 0
    adapter_wanted_at: float = math.inf  # since when it has waited for a LoRA slot
    # The work that it has had beyond the tenant whose turn is next, divided by its weight.
    lead: float = 0.0


class TenantAccounts(dict[str, TenantAccount]):
    """The account of each tenant that has a live sequence. One that has none is forgotten."""

    @property
    def are_several(self) -> bool:
        """With one tenant there is nothing to share, and the step loop skips all that work."""
        return len(self) > 1

    def join(self, sequence: Sequence, share: Share, now: float) -> None:
        account = self.setdefault(sequence.tenant, TenantAccount(now))
        account.weight = math.inf if sequence.tenant == OUTRANKING else share.weight or 1.0
        account.num_sequences += 1

    def leave(self, sequence: Sequence) -> None:
        account = self[sequence.tenant]
        account.num_sequences -= 1
        if account.num_sequences == 0:
            del self[sequence.tenant]
