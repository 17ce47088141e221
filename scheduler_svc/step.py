"""One step as the workers hear of it: writes its plan, and reads its result."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from nanoserve.common.cluster.protocol import (
    DRAFT_TOKEN,
    PENDING_TOKEN,
    LogprobRow,
    logprob_rows,
    num_accepted,
)
from nanoserve.protos.worker_pb2 import Logprobs, Plan, StepResult
from nanoserve.scheduler_svc.sequence import Sequence


@dataclass(slots=True, eq=False)
class Chunk:
    sequence: Sequence
    turn: int
    start: int
    end: int
    num_samples: int  # one after its last token, if that is the sequence's last; one for each draft
    drafts: tuple[int, ...] = ()  # guessed tokens from `end` on
    num_accepted: int = 0  # of those
    evidence: int = 0  # for the first of them

    @property
    def is_current(self) -> bool:
        return self.turn == self.sequence.turn

    @property
    def is_decoding(self) -> bool:
        """It adds to an answer that has begun."""
        return (
            self.num_samples > 0 and self.sequence.num_prompt_tokens <= self.start == self.end - 1
        )


class Step:
    def __init__(self, planned_at: float, budget: int) -> None:
        self.planned_at, self._budget = planned_at, budget
        self.plan = Plan()
        self.chunks: list[Chunk] = []
        self.num_tokens = 0
        self._scored: list[tuple[Chunk, int]] = []  # with the number of its prompt's scores

    @property
    def room(self) -> int:
        return self._budget - self.num_tokens

    def limit(self, num_tokens: int) -> None:
        self._budget = min(self._budget, num_tokens)

    def add(self, sequence: Sequence, count: int) -> None:
        start = sequence.num_scheduled
        sequence.num_scheduled += count
        sequence.num_pending_tokens += (draws := sequence.num_scheduled == len(sequence.token_ids))
        self.chunks.append(Chunk(sequence, sequence.turn, start, start + count, draws))
        self.num_tokens += count

    def add_streams(self, streams: list[Sequence]) -> None:
        for sequence in streams:
            start = sequence.num_scheduled
            sequence.num_scheduled = end = start + 1
            sequence.num_pending_tokens += 1
            self.chunks.append(Chunk(sequence, sequence.turn, start, end, 1))
        self.num_tokens += len(streams)

    def add_drafts(self, chunk: Chunk, drafts: list[int]) -> None:
        """The sequence is then ahead of what is known, and so waits for the commit."""
        chunk.drafts, chunk.num_samples = tuple(drafts), 1 + len(drafts)
        chunk.sequence.num_scheduled += len(drafts)
        self.num_tokens += len(drafts)

    def write_plan(self) -> None:
        plan, chunks, num_samples = self.plan, self.chunks, 0
        token_ids: list[int] = []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.num_told_blocks < len(sequence.block_table):
                self._tell(sequence)
            if sequence.is_scored:
                self._ask_scores(chunk, len(token_ids), num_samples)
            token_ids += sequence.token_ids[chunk.start : chunk.end] or (PENDING_TOKEN,)
            token_ids += chunk.drafts
            num_samples += chunk.num_samples
        plan.token_ids.extend(token_ids)
        plan.slots.extend([chunk.sequence.slot for chunk in chunks])
        plan.start_positions.extend([chunk.start for chunk in chunks])
        plan.token_counts.extend([chunk.sequence.num_scheduled - chunk.start for chunk in chunks])
        plan.should_sample.extend([chunk.num_samples > 0 for chunk in chunks])
        if num_samples > sum(plan.should_sample):
            plan.draft_counts.extend([len(chunk.drafts) for chunk in chunks])

    def check_drafts(self, result: StepResult) -> None:
        made, first = iter(result.draft_token_ids), 0
        for chunk in self.chunks if self.plan.draft_counts else ():
            drafts = [next(made) if each == DRAFT_TOKEN else each for each in chunk.drafts]
            chunk.num_accepted = num_accepted(drafts, result.token_ids[first : first + len(drafts)])
            first += chunk.num_samples

    def read(
        self, result: StepResult
    ) -> Iterator[tuple[Chunk, int, int, int | None, Logprobs | None]]:
        """Each run of tokens whose KV is now right, with the token drawn after it and its score."""
        rows = logprob_rows(result.prompt_logprobs)
        for chunk, count in self._scored:
            for row in islice(rows, count):
                if chunk.is_current and (gathered := chunk.sequence.prompt_scores) is not None:
                    gathered.MergeFrom(_cut(row, chunk.sequence.prompt_logprobs))
        drawn, place = list(result.token_ids), 0
        scores = dict(
            zip(self.plan.sample_logprob_indices, logprob_rows(result.sample_logprobs), strict=True)
        )
        for chunk in self.chunks:
            if chunk.num_samples == 1 and not scores:  # nearly always
                yield chunk, chunk.start, chunk.end, drawn[place], None
            elif not chunk.num_samples:
                yield chunk, chunk.start, chunk.end, None, None
            else:
                start, top = chunk.start, chunk.sequence.logprobs
                for i in range(1 + chunk.num_accepted):
                    score = None if top is None else _cut(scores[place + i], top)
                    yield chunk, start, chunk.end + i, drawn[place + i], score
                    start = chunk.end + i
            place += chunk.num_samples

    def _tell(self, sequence: Sequence) -> None:
        """Whatever the workers do not know of it yet."""
        plan, first, table = self.plan, sequence.num_told_blocks, sequence.block_table
        if not first:
            plan.admissions.append(sequence.admission())
        plan.table_slots.extend([sequence.slot] * (len(table) - first))
        plan.table_indices.extend(range(first, len(table)))
        plan.table_block_ids.extend(table[first:])
        sequence.num_told_blocks = len(table)

    def _ask_scores(self, chunk: Chunk, first_row: int, first_draw: int) -> None:
        plan, sequence = self.plan, chunk.sequence
        if scored := sequence.to_score(chunk.start, chunk.end):
            plan.prompt_logprob_rows.extend(
                first_row + position - chunk.start for position in scored
            )
            plan.prompt_logprob_token_ids.extend(
                sequence.token_ids[scored.start + 1 : scored.stop + 1]
            )
            plan.num_top_logprobs = max(plan.num_top_logprobs, sequence.prompt_logprobs)
            self._scored.append((chunk, len(scored)))
        if chunk.num_samples and sequence.logprobs is not None:
            plan.sample_logprob_indices.extend(range(first_draw, first_draw + chunk.num_samples))
            plan.num_top_logprobs = max(plan.num_top_logprobs, sequence.logprobs)


def _cut(row: LogprobRow, num_top: int) -> Logprobs:
    """With no more of the likeliest tokens than its sequence wants."""
    logprob, ids, logprobs = row
    return Logprobs(
        logprobs=[logprob], top_token_ids=ids[:num_top], top_logprobs=logprobs[:num_top]
    )
