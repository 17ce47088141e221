"""What draft tokens cost, by the timings that the workers took as they started.

Whether drafts pay depends only on the ratios between those timings. They come from steps with
drafts, on which the prefills that the cost model learns from cannot improve.
"""

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.policy.cost_model import step_seconds


class DraftCosts:
    """Predicts the times that the speculator compares. Work is as in the cost model."""

    def __init__(self, limits: Capabilities) -> None:
        self._timings = limits.step_timings
        self._draft_timings = limits.draft_timings

    def seconds(self, work: float) -> float:
        """How long a step with this much work takes."""
        return step_seconds(self._timings, work)

    @property
    def stall_seconds(self) -> float:
        """The extra time of a step that has drafts, however many."""
        return self._timings.stall_seconds

    def draft_pass_seconds(self, work: float) -> float:
        """How long one pass of the draft model takes. It is 0 without a draft model."""
        return step_seconds(self._draft_timings, work) + self._draft_timings.stall_seconds

    def draft_prefill_seconds(self, work: float) -> float:
        """How much longer the draft model's passes take if they also compute this much work."""
        return work * self._draft_timings.token_seconds
