"""The model of how long a step takes, for deadlines, gaps and shares.

A step's size is its *work*. Each token counts as one unit, plus a share for the earlier tokens
that its attention reads, and more if its prompt logprob is wanted. A step reads the weights and
multiplies by them, and the two overlap, but not fully:

    seconds = hypot(read_seconds, work * token_seconds)

The two parameters start from the workers' StepTimings, if they measured any. After each prefill
step, they are refitted so that the curve passes through the average of the recent prefill steps.
"""

import math
from collections import deque

from nanoserve.protos.worker_pb2 import Capabilities, StepTimings
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step, num_keys_read

# The model learns only from steps with this much work, because the time of a smaller one says
# little about a prompt's.
MIN_PREFILL_WORK = 16

# The first steps run cold, so the shortest step's time is trusted only after this many.
_MIN_TIMED_STEPS = 6
_DECAY = 0.8  # the share of the average that the earlier steps keep when a new one is added
# An older fit is not used to refuse requests. Otherwise one slow step could have every request
# refused, and then no step would ever run to correct it.
_STALE_SECONDS = 30
# A step that takes this many times its estimate, and over a second, was probably paused.
_OUTLIER_FACTOR = 10


class CostModel:
    """Predicts the time of a step from its work, and learns from the steps that are committed."""

    def __init__(self, limits: Capabilities) -> None:
        # Limits that leave this unset make attention free.
        self._keys_per_unit = limits.keys_per_token_of_work or math.inf
        self._prompt_logprob_work = limits.prompt_logprob_work
        self._timings = limits.step_timings  # all zero unless the workers timed their steps
        self._was_measured = limits.step_timings.read_seconds > 0

        # What the committed steps have shown.
        self._num_steps = 0
        self._shortest_seconds = limits.step_timings.read_seconds or math.inf
        max_in_flight = max(limits.pipeline_parallel_size, 2)
        self._recent_seconds: deque[float] = deque(maxlen=max_in_flight)
        self._average_work = 0.0
        self._average_seconds = 0.0
        self._latest_work_per_second: float | None = None
        self._fitted_at = -math.inf
        self._was_outlier = False  # whether the last prefill was one

        self._last_commit_at = 0.0
        self._work_in_flight: dict[Step, float] = {}

    def work(self, start: int, num_tokens: int) -> float:
        """The work of computing `num_tokens` tokens of one sequence, from position `start` on."""
        return num_tokens + num_keys_read(start, num_tokens) / self._keys_per_unit

    def chunk_work(self, sequence: Sequence, start: int, num_tokens: int) -> float:
        """Like `work`, but it also counts the prompt logprobs that the sequence wants."""
        num_logprobs = len(sequence.prompt_logprob_positions(start, start + num_tokens))
        return self.work(start, num_tokens) + num_logprobs * self._prompt_logprob_work

    def step_work(self, step: Step) -> float:
        logprob_work = step.num_prompt_logprobs * self._prompt_logprob_work
        return step.num_tokens + step.num_keys_read / self._keys_per_unit + logprob_work

    @property
    def work_in_flight(self) -> float:
        return sum(self._work_in_flight.values())

    def seconds(self, work: float) -> float:
        """How long a step with this much work takes."""
        return step_seconds(self._timings, work)

    @property
    def knows_decode_time(self) -> bool:
        return self._was_measured or self._num_steps >= _MIN_TIMED_STEPS

    def decode_seconds(self, work: float) -> float:
        """How long a step of decodes takes at best. Slow prefills do not raise its fixed cost."""
        return math.hypot(self._shortest_seconds, work * self._timings.token_seconds)

    def optimistic_seconds(self, work: float, now: float) -> float:
        """The time that this work adds to steps that run anyway, or 0 without a recent fit.

        It errs on the short side, because a request that is refused gets no second chance.
        """
        if self._is_stale(now):
            return 0.0
        # Fitted to short prompts, the curve overshoots for long ones. So never charge more for a
        # unit of work than the recent prefills were seen to add to the shortest step.
        added_seconds = max(self._average_seconds - self._shortest_seconds, 0)
        return min(self.seconds(work) - self.seconds(0), work * added_seconds / self._average_work)

    def max_work(self, seconds: float) -> float:
        """The most work that a step can have and still end in time, or 0 if nothing is known.

        It errs on the small side, because a late token cannot be made up for.
        """
        read_seconds = self.seconds(0)
        if not 0 < read_seconds < seconds:
            return 0.0
        token_seconds = self._timings.token_seconds
        work = math.inf
        if token_seconds > 0:
            work = math.sqrt(seconds**2 - read_seconds**2) / token_seconds
        # The curve is unreliable far beyond the steps that it was fitted to, and the average is
        # slow to follow a sudden slowdown. So never count on more speed than the last prefill had.
        if self._latest_work_per_second is not None:
            work = min(work, seconds * self._latest_work_per_second)
        return work

    def on_planned(self, step: Step) -> None:
        self._work_in_flight[step] = self.step_work(step)

    def on_committed(self, step: Step, now: float) -> None:
        work = self._work_in_flight.pop(step)

        # A step cannot start before the previous one has ended. In a pipeline it can, and this is
        # then the interval between two steps, which is what limits throughput.
        seconds = now - max(step.planned_at, self._last_commit_at)
        has_overlapped = step.planned_at < self._last_commit_at
        self._last_commit_at = now
        if seconds <= 0:
            return
        # If the scheduler is held up, the results in flight arrive together, and all but the first
        # seem to take no time. So a step behind another counts only if those before it agree.
        self._recent_seconds.append(seconds)
        sure_seconds = max(self._recent_seconds) if has_overlapped else seconds
        self._shortest_seconds = min(self._shortest_seconds, sure_seconds)
        self._num_steps += 1

        has_prefill = not step.chunks[-1].is_decode
        if has_prefill and work >= MIN_PREFILL_WORK and not self._is_lone_outlier(work, seconds):
            decay = 0 if self._is_stale(now) else _DECAY
            self._average_work = decay * self._average_work + (1 - decay) * work
            self._average_seconds = decay * self._average_seconds + (1 - decay) * seconds
            self._latest_work_per_second = work / seconds
            self._fitted_at = now
            self._fit(self._average_work, self._average_seconds)

    def _is_lone_outlier(self, work: float, seconds: float) -> bool:
        """Whether a prefill was too slow to learn from. A second in a row is a real slowdown."""
        follows_outlier = self._was_outlier
        has_estimate = self._average_work > 0
        self._was_outlier = has_estimate and seconds > max(_OUTLIER_FACTOR * self.seconds(work), 1)
        return self._was_outlier and not follows_outlier

    def _fit(self, work: float, seconds: float) -> None:
        """Moves the curve so that a step of `work` takes `seconds`."""
        read_seconds = self._shortest_seconds  # No step can be faster than reading the weights.
        token_seconds = math.sqrt(max(seconds**2 - read_seconds**2, 0)) / work
        self._timings = StepTimings(read_seconds=read_seconds, token_seconds=token_seconds)

    def _is_stale(self, now: float) -> bool:
        return now >= self._fitted_at + _STALE_SECONDS


def step_seconds(timings: StepTimings, work: float) -> float:
    return math.hypot(timings.read_seconds, work * timings.token_seconds)
