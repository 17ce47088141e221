"""One step: its chunks of tokens, the plan that is written from them, and its result."""

from dataclasses import dataclass

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, PENDING_TOKEN, num_accepted
from nanoserve.protos.worker_pb2 import Logprobs, Plan, StepResult
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.sequence import Sequence


@dataclass(slots=True, eq=False)
class Chunk:
    """The tokens `start:end` of one sequence, which a step computes, and any drafts after them."""

    sequence: Sequence
    run_id: int  # the sequence's run_id when the step was planned
    start: int
    end: int
    # A chunk that reaches the sequence's end samples one token, and one more after each draft.
    num_samples: int
    first_sample: int = 0  # the index of its first sample in StepResult.token_ids

    drafts: tuple[int, ...] = ()  # the draft tokens for the positions from `end` on
    num_accepted: int = 0  # how many of the drafts proved right
    draft_kinds: tuple[int, ...] = ()  # see speculation/acceptance.py

    @property
    def is_current(self) -> bool:
        """False if the sequence has ended or been preempted since the step was planned."""
        return self.run_id == self.sequence.run_id

    @property
    def is_decode(self) -> bool:
        """Whether the chunk is the latest token of an output that has begun.

        A prompt's last token is scheduled like a decode if it is left over alone, but is not one.
        """
        is_output = self.start >= self.sequence.options.num_prompt_tokens
        return is_output and self.end == self.start + 1 and self.num_samples > 0


def num_keys_read(start: int, num_tokens: int) -> int:
    """The earlier tokens that attention reads, summed over `num_tokens` tokens from `start` on."""
    return num_tokens * start + num_tokens * (num_tokens - 1) // 2


class Step:
    """One forward pass. The planner fills it, and the scheduler keeps it until its result comes.

    Adding a sequence's tokens to a step advances the sequence at once, so that the next step can
    be planned while this one is in flight.
    """

    def __init__(self, planned_at: float) -> None:
        self.planned_at = planned_at
        self.plan = Plan()
        self.chunks: list[Chunk] = []  # the decodes come first
        self.num_tokens = 0
        self.num_keys_read = 0
        self.num_prompt_logprobs = 0
        self.awaits_drafts = False  # its result is likely to have drafts for the next step
        # These record which chunk each row of the result's two kinds of logprobs belongs to.
        self._prompt_logprob_counts: list[tuple[Chunk, int]] = []
        self._num_top_by_sample: dict[int, int] = {}

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """Adds one token of each sequence. This is a faster `add_chunk` for the common case."""
        num_keys = 0
        for sequence in sequences:
            start = sequence.num_scheduled
            end = start + 1
            sequence.num_scheduled = end
            sequence.num_pending_tokens += 1
            self.chunks.append(Chunk(sequence, sequence.run_id, start, end, 1))
            num_keys += start
        self.num_tokens += len(sequences)
        self.num_keys_read += num_keys

    def add_chunk(self, sequence: Sequence, num_tokens: int) -> None:
        start = sequence.num_scheduled
        end = start + num_tokens
        num_samples = 1 if end == len(sequence.token_ids) else 0
        sequence.num_scheduled = end
        sequence.num_pending_tokens += num_samples
        self.chunks.append(Chunk(sequence, sequence.run_id, start, end, num_samples))
        self.num_tokens += num_tokens
        self.num_keys_read += num_keys_read(start, num_tokens)
        self.num_prompt_logprobs += len(sequence.prompt_logprob_positions(start, end))

    def add_drafts(self, chunk: Chunk, drafts: list[int]) -> None:
        """Appends drafts to a decode.

        The sequence is then scheduled beyond its own tokens, so no later step takes it until this
        one is committed.
        """
        chunk.drafts = tuple(drafts)
        chunk.num_samples = 1 + len(drafts)
        chunk.sequence.num_scheduled += len(drafts)
        self.num_tokens += len(drafts)
        self.num_keys_read += num_keys_read(chunk.end, len(drafts))

    def write_plan(self, blocks: BlockManager) -> None:
        """Writes the message for the workers, once all the chunks have been added."""
        plan = self.plan
        state_group = blocks.state_group
        token_ids: list[int] = []
        num_samples = 0
        for chunk in self.chunks:
            sequence = chunk.sequence
            chunk.first_sample = num_samples
            num_samples += chunk.num_samples
            if not sequence.is_admission_sent:
                sequence.is_admission_sent = True
                plan.admissions.append(sequence.admission())
            if state_group:
                state_group.write_chunk(plan.states, sequence, chunk.end, first_row=len(token_ids))
            if sequence.options.wants_any_logprobs:
                self._write_logprob_requests(chunk, first_row=len(token_ids))
            # The slice is empty if a step in flight is still sampling the chunk's one token.
            token_ids += sequence.token_ids[chunk.start : chunk.end] or (PENDING_TOKEN,)
            token_ids += chunk.drafts

        blocks.write_changes(plan)
        chunks = self.chunks
        plan.token_ids.extend(token_ids)
        plan.slots.extend([chunk.sequence.slot for chunk in chunks])
        plan.start_positions.extend([chunk.start for chunk in chunks])
        plan.token_counts.extend([chunk.sequence.num_scheduled - chunk.start for chunk in chunks])
        should_sample = [chunk.num_samples > 0 for chunk in chunks]
        plan.should_sample.extend(should_sample)
        has_drafts = num_samples > should_sample.count(True)
        if has_drafts:
            plan.draft_counts.extend([len(chunk.drafts) for chunk in chunks])

    def _write_logprob_requests(self, chunk: Chunk, first_row: int) -> None:
        """`first_row` is the index of the chunk's first token in `plan.token_ids`."""
        plan = self.plan
        sequence = chunk.sequence
        options = sequence.options

        positions = sequence.prompt_logprob_positions(chunk.start, chunk.end)
        if positions:
            rows = [first_row + position - chunk.start for position in positions]
            next_token_ids = sequence.token_ids[positions.start + 1 : positions.stop + 1]
            plan.prompt_logprob_rows.extend(rows)
            plan.prompt_logprob_token_ids.extend(next_token_ids)
            plan.num_top_logprobs = max(plan.num_top_logprobs, options.num_top_prompt_logprobs)
            self._prompt_logprob_counts.append((chunk, len(positions)))

        if chunk.num_samples and options.num_top_logprobs is not None:
            plan.num_top_logprobs = max(plan.num_top_logprobs, options.num_top_logprobs)
            for index in range(chunk.first_sample, chunk.first_sample + chunk.num_samples):
                plan.sample_logprob_indices.append(index)
                self._num_top_by_sample[index] = options.num_top_logprobs

    def check_drafts(self, result: StepResult) -> None:
        """Sets `num_accepted` in each chunk, by comparing its drafts with the sampled tokens."""
        from_draft_model = iter(result.draft_token_ids)
        for chunk in self.chunks:
            if not chunk.drafts:
                continue
            drafts = [
                next(from_draft_model) if draft == DRAFT_TOKEN else draft for draft in chunk.drafts
            ]
            sampled = result.token_ids[chunk.first_sample : chunk.first_sample + len(drafts) + 1]
            chunk.num_accepted = num_accepted(drafts, sampled)

    def store_prompt_logprobs(self, result: StepResult) -> None:
        """Adds the result's prompt logprobs to their sequences' reports."""
        first_row = 0
        for chunk, num_rows in self._prompt_logprob_counts:
            gathered = chunk.sequence.report.prompt_logprobs
            if chunk.is_current and gathered is not None:
                num_top = chunk.sequence.options.num_top_prompt_logprobs
                _append_rows(gathered, result.prompt_logprobs, first_row, num_rows, num_top)
            first_row += num_rows

    def sample_logprobs(self, result: StepResult) -> dict[int, Logprobs]:
        """The logprobs of the samples that want them, by their index in `result.token_ids`."""
        logprobs = {}
        for row, (index, num_top) in enumerate(self._num_top_by_sample.items()):
            logprobs[index] = Logprobs()
            _append_rows(logprobs[index], result.sample_logprobs, row, 1, num_top)
        return logprobs


def _append_rows(target: Logprobs, source: Logprobs, first: int, count: int, num_top: int) -> None:
    """Trims each row to `num_top` alternatives. All have as many as any in their step wanted."""
    width = len(source.top_token_ids) // len(source.logprobs)
    if count == len(source.logprobs) and num_top >= width:
        target.MergeFrom(source)
        return
    target.logprobs.extend(source.logprobs[first : first + count])
    for row in range(first, first + count):
        top = slice(row * width, row * width + min(num_top, width))
        target.top_token_ids.extend(source.top_token_ids[top])
        target.top_logprobs.extend(source.top_logprobs[top])
