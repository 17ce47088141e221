"""The token budget: how many tokens of a prompt, or how many drafts, still fit in a step."""

import math
from bisect import bisect_right
from functools import partial

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.policy.cost_model import CostModel
from nanoserve.scheduler_svc.policy.gap_limit import GapLimit
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step

# A pipeline stage idles while its neighbour runs a longer step. To keep steps of similar length,
# prompts get only this share of max_num_batched_tokens.
_PIPELINE_PREFILL_SHARE = 1 / 16


class TokenBudget:
    """Shares out what is left of one step after its decodes have been added.

    Four things limit the step: max_num_batched_tokens, the prefill share of a pipeline, the gap
    between tokens, and the first-token targets of the prompts that are already in it.
    """

    def __init__(
        self, step: Step, limits: Capabilities, cost_model: CostModel, gap_limit: GapLimit
    ) -> None:
        self._step = step
        self._cost_model = cost_model
        self._gap_limit = gap_limit
        self._needs_whole_prompts = limits.needs_whole_prompts
        self._decode_work = cost_model.step_work(step)
        self._is_shared = any(chunk.is_decode for chunk in step.chunks)

        self._max_tokens = 1 if gap_limit.needs_small_step else limits.max_num_batched_tokens
        if limits.pipeline_parallel_size > 1:
            prefill_share = max(int(self._max_tokens * _PIPELINE_PREFILL_SHARE), 1)
            self._max_tokens = min(self._max_tokens, step.num_tokens + prefill_share)
        self._max_work_for_ttft = math.inf

    def keep_short(self) -> None:
        """Limits the step as if a stream were in it, because another request waits for its end."""
        self._is_shared = True

    def start_tenant(self) -> None:
        """A tenant's first-token targets must not keep another's prompts out of the step."""
        self._max_work_for_ttft = math.inf

    def close(self) -> None:
        """Ends the step at a prompt that did not fit, so that no later one passes it."""
        self._max_tokens = 0

    @property
    def is_spent(self) -> bool:
        return self._step.num_tokens >= self._max_tokens

    @property
    def num_tokens_left(self) -> int:
        tokens_left = self._max_tokens - self._step.num_tokens
        # Every token is at least one unit of work.
        work_left = self._max_work_for_ttft - self._cost_model.step_work(self._step)
        return max(int(min(tokens_left, work_left)), 0)

    def has_room_for(self, sequence: Sequence) -> bool:
        """Whether the step can take a chunk of the sequence. An empty step always can."""
        if not self._step.chunks:
            return True
        smallest_chunk = len(sequence.token_ids) if self._needs_whole_prompts else 1
        return smallest_chunk <= self.num_tokens_left

    def add_prefill_chunk(self, sequence: Sequence) -> None:
        """Adds as many of the sequence's uncomputed tokens to the step as fit, and at least one."""
        num_tokens = min(len(sequence.token_ids), sequence.capacity) - sequence.num_scheduled
        if not self._needs_whole_prompts:
            num_tokens = min(num_tokens, self.num_tokens_left)
            num_tokens = self._cut_to_work(sequence, num_tokens, self._max_work_for_ttft)
            num_tokens = self._cut_to_gap(sequence, num_tokens)
        self._step.add_chunk(sequence, max(num_tokens, 1))

        if sequence.num_scheduled < len(sequence.token_ids):
            self.close()
        else:
            self._protect_first_token_target(sequence)

    def _cut_to_work(self, sequence: Sequence, num_tokens: int, max_work: float) -> int:
        """How many of the sequence's next `num_tokens` tokens keep the step within `max_work`."""
        work_of = partial(self._cost_model.chunk_work, sequence, sequence.num_scheduled)
        work_left = max_work - self._cost_model.step_work(self._step)
        if work_of(num_tokens) <= work_left:
            return num_tokens
        return bisect_right(range(1, num_tokens + 1), work_left, key=work_of)

    def _cut_to_gap(self, sequence: Sequence, num_tokens: int) -> int:
        """How many of the sequence's next `num_tokens` tokens keep the step within the gap."""
        max_work = self._gap_limit.max_work(self._decode_work, self._is_shared)
        num_fitting = self._cut_to_work(sequence, num_tokens, max_work)
        # Prompts always get some work, even where decoding alone takes too long. That also gives
        # the cost model a step to learn from.
        prefill_work = self._cost_model.step_work(self._step) - self._decode_work
        missing_work = self._gap_limit.min_prefill_work - prefill_work
        token_work = self._cost_model.chunk_work(sequence, sequence.num_scheduled, 1)
        min_tokens = math.ceil(missing_work / token_work)
        return min(max(num_fitting, min_tokens), num_tokens)

    def _protect_first_token_target(self, sequence: Sequence) -> None:
        """Keeps later prompts from making the step so long that this one misses its target."""
        due = sequence.place.first_token_due
        has_output = len(sequence.token_ids) > sequence.options.num_prompt_tokens
        if due is None or has_output:
            return
        cost_model = self._cost_model
        seconds_left = due - self._step.planned_at
        max_work = cost_model.max_work(seconds_left) - cost_model.work_in_flight
        can_meet_target = max_work >= cost_model.step_work(self._step)
        if can_meet_target:
            self._max_work_for_ttft = min(self._max_work_for_ttft, max_work)
