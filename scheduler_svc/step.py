"""One step as the workers hear of it: writes its plan, and reads its result."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nanoserve.protos.worker_pb2 import Plan, Scores, StepResult
from nanoserve.scheduler_svc.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    turn: int
    start: int
    end: int
    draws: bool
    num_scored: int  # tokens of the prompt

    @property
    def is_decoding(self) -> bool:
        """It adds one token to an answer that has begun."""
        return self.draws and self.sequence.num_prompt_tokens <= self.start == self.end - 1


@dataclass
class Step:
    planned_at: float
    plan: Plan = field(default_factory=Plan)
    chunks: list[Chunk] = field(default_factory=list)
    num_draws: int = 0
    is_out_of_time: bool = False

    def add(self, sequence: Sequence, count: int) -> None:
        plan, start = self.plan, sequence.num_scheduled
        token_ids, draws = sequence.advance(count)
        if scored := sequence.to_score(start, start + count):
            plan.scored_rows.extend(len(plan.token_ids) + position - start for position in scored)
            plan.scored_token_ids.extend(sequence.token_ids[scored.start + 1 : scored.stop + 1])
            plan.num_top_scores = max(plan.num_top_scores, sequence.prompt_logprobs)
        if draws and sequence.logprobs is not None:
            plan.scored_draws.append(self.num_draws)
            plan.num_top_scores = max(plan.num_top_scores, sequence.logprobs)
        self.num_draws += draws
        self.chunks.append(Chunk(sequence, sequence.turn, start, start + count, draws, len(scored)))
        plan.slots.append(sequence.slot)
        plan.start_positions.append(start)
        plan.token_counts.append(count)
        plan.samples.append(draws)
        plan.token_ids.extend(token_ids)

    def add_blocks(self, sequence: Sequence, first: int) -> None:
        for index in range(first, len(sequence.block_table)):
            self.plan.table_slots.append(sequence.slot)
            self.plan.table_indices.append(index)
            self.plan.table_block_ids.append(sequence.block_table[index])

    def read(
        self, result: StepResult
    ) -> Iterator[tuple[Chunk, int | None, Scores | None, Scores | None]]:
        """Each chunk with its token, that token's score, and its prompt tokens' scores."""
        drawn = iter(result.token_ids)
        rows, draws = _ScoreReader(result.row_scores), _ScoreReader(result.draw_scores)
        for chunk in self.chunks:
            top, prompt_top = chunk.sequence.logprobs, chunk.sequence.prompt_logprobs
            yield (
                chunk,
                next(drawn) if chunk.draws else None,
                draws.take(1, top) if chunk.draws and top is not None else None,
                rows.take(chunk.num_scored, prompt_top) if chunk.num_scored else None,
            )


class _ScoreReader:
    def __init__(self, scores: Scores) -> None:
        self._scores = scores
        self._width = len(scores.top_token_ids) // max(len(scores.logprobs), 1)
        self._next = 0

    def take(self, count: int, num_top: int) -> Scores:
        """The next scores, each with no more of the likeliest tokens than its sequence wants."""
        scores, first = self._scores, self._next
        self._next += count
        taken = Scores(logprobs=scores.logprobs[first : self._next])
        for row in range(first, self._next):
            top = slice(row * self._width, row * self._width + min(num_top, self._width))
            taken.top_token_ids.extend(scores.top_token_ids[top])
            taken.top_logprobs.extend(scores.top_logprobs[top])
        return taken
