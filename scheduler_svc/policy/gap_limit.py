"""How long a step may take, which is how long a stream or a new request waits for it."""

import math

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.policy.cost_model import MIN_PREFILL_WORK, CostModel

# A step aims at this share of max_token_gap_ms. The rest is for noise and the way to the client.
_GAP_SHARE = 0.75

# By default, a step takes at most this many times as long as its decodes alone. A chunk costs about
# one more decode step, for reading the weights and the KV again, so a prompt loses about a tenth.
_DECODE_STEPS = 10
# Prompts that nobody else waits for get longer steps, which delay only the next new request.
_UNSHARED_FACTOR = 3
# A prefill step has fixed costs that a replayed decode has not, such as launching its kernels and
# reading every expert. These two keep those costs from crowding out the prompt.
_MIN_GAP_SECONDS = 0.03
_MIN_SHARE_OF_BUDGET = 1 / 8


class GapLimit:
    """Turns max_token_gap_ms, or else a multiple of a decode step's time, into a step's work."""

    def __init__(
        self, limits: Capabilities, cost_model: CostModel, max_gap_ms: float | None
    ) -> None:
        """`max_gap_ms` is None for the default, and infinite for no limit at all."""
        self._cost_model = cost_model
        self._max_gap_ms = max_gap_ms
        # A model that pools has no streams, and no decode step to compare with.
        self._is_off = max_gap_ms == math.inf or limits.pooled_size > 0
        self.min_prefill_work: float = MIN_PREFILL_WORK
        if max_gap_ms is None:
            share = _MIN_SHARE_OF_BUDGET * limits.max_num_batched_tokens
            self.min_prefill_work = max(MIN_PREFILL_WORK, share)

    @property
    def needs_small_step(self) -> bool:
        """Whether the step gets one token, to time a decode. Only an epoch's first few do."""
        return not self._is_off and not self._cost_model.knows_decode_time

    def max_work(self, decode_work: float, is_shared: bool) -> float:
        """The most work for a step. `is_shared` means that another request waits for its end."""
        seconds = math.inf if self._is_off else self._max_seconds(decode_work, is_shared)
        return math.inf if seconds == math.inf else self._cost_model.max_work(seconds)

    def _max_seconds(self, decode_work: float, is_shared: bool) -> float:
        decode_seconds = self._cost_model.decode_seconds(decode_work)
        default = max(_DECODE_STEPS * decode_seconds, _MIN_GAP_SECONDS)
        gap = default if self._max_gap_ms is None else _GAP_SHARE * self._max_gap_ms / 1000
        return gap if is_shared else max(gap, _UNSHARED_FACTOR * default)
