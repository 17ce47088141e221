"""Sizes prompts' chunks, so that the streams in a step get their next token in time.

Work is counted in tokens, and more for a token far into its sequence. A step's time grows with its
work from a fixed start, so scaling the last step's work to the time allowed closes in on the limit.
"""

from collections.abc import Iterable

from nanoserve.scheduler_svc.step import Chunk, Step

_AIM = 0.75  # of the gap; the rest is for noise, and the way to the client
_LEAST_WORK = 16  # for prompts, even where decoding alone takes too long


class Pacer:
    def __init__(self, gap_seconds: float, keys_per_token_of_work: int) -> None:
        self._goal = _AIM * gap_seconds
        self._keys_per_token = max(keys_per_token_of_work, 1)
        self._allowed = 0.0

    def limit(self, step: Step, start: int, count: int) -> int:
        """How many of the `count` tokens from `start` on may join the step."""
        if not (decoding := [chunk for chunk in step.chunks if chunk.is_decoding]):
            return count
        left = max(self._allowed, self._work(decoding) + _LEAST_WORK) - self._work(step.chunks)
        return min(max(int(left / self._cost(start)), 1), count)

    def learn(self, step: Step, seconds: float) -> None:
        if seconds > 0:
            scaled = self._work(step.chunks) * self._goal / seconds
            self._allowed = (min if seconds > self._goal else max)(self._allowed, scaled)

    def _work(self, chunks: Iterable[Chunk]) -> float:
        return sum((c.end - c.start + len(c.drafts)) * self._cost(c.start) for c in chunks)

    def _cost(self, position: int) -> float:
        return 1 + position / self._keys_per_token
