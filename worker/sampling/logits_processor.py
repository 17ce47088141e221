"""Changes logits before a draw: penalties, biases, bans, min_tokens and grammars.

All that is kept here is rebuilt from a sequence's tokens when it is admitted, so it holds through
preemption and recovery. Only a grammar makes the host wait for the last step's tokens.
"""

from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoserve.common.cluster.protocol import num_accepted
from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import Admission, Capabilities, LogitsProcessing, Plan
from nanoserve.worker.device.transfers import PendingResult, send_up
from nanoserve.worker.sampling.bans import TokenBans
from nanoserve.worker.sampling.grammars import Cursor, Grammars

_COMPILE_WAIT_SECONDS = 0.005


@dataclass(frozen=True)
class _Sequence:
    slot: int
    num_prompt_tokens: int
    penalties: tuple[float, float, float] | None  # repetition, frequency and presence
    logits_processing: LogitsProcessing
    stop_ids: list[int]
    cursor: Cursor | None
    bans: TokenBans | None

    @property
    def needs_history(self) -> bool:
        return bool(self.penalties or (self.bans and self.bans.needs_history))


class Row(NamedTuple):
    place: int  # among the step's draws
    length: int  # the sequence's tokens before this draw
    sequence: _Sequence
    draft: int | None  # the guess that this draw checks, if another row follows


class _Run(NamedTuple):
    """The draws of one sequence that has a grammar."""

    cursor: Cursor
    first_place: int
    drafts: list[int]


class Shaper:
    def __init__(self, limits: Capabilities, grammars: Grammars, kernels: Kernels) -> None:
        self._grammars, self._kernels = grammars, kernels
        self._up = partial(send_up, device=kernels.device)
        self._sequences: dict[int, _Sequence] = {}  # by slot
        # The tokens of the sequences that need them. Host memory costs nothing until it is written.
        shape = limits.max_num_seqs, limits.max_seq_len + 1
        self._history = torch.empty(shape, dtype=torch.int32, device=kernels.device)
        self._refusals: dict[int, int] = {}  # of this step: what stands for a row's token
        self._unfollowed: tuple[PendingResult, list[_Run]] | None = None

    def load(self, plan: Plan) -> list[Row]:
        """The draws of this step that need shaping."""
        for admission in plan.admissions:
            self._sequences.pop(admission.slot, None)
            if admission.HasField("logits_processing"):
                self._sequences[admission.slot] = self._admit(admission)
        if not self._sequences:
            return []
        rows, place = [], 0
        drafted, ends = plan.draft_counts or repeat(0), accumulate(plan.token_counts)
        chunks = zip(
            plan.slots, plan.start_positions, plan.token_counts, drafted, ends, strict=False
        )
        for slot, start, count, num_drafts, end in compress(chunks, plan.should_sample):
            if sequence := self._sequences.get(slot):
                for i, draft in enumerate([*plan.token_ids[end - num_drafts : end], None]):
                    rows.append(Row(place + i, start + count - num_drafts + i, sequence, draft))
            place += 1 + num_drafts
        return rows

    def shape(self, logits: Tensor, rows: list[Row]) -> None:
        """Changes float32 logits in place."""
        self._note_drafts([row for row in rows if row.sequence.needs_history])
        self._penalise(logits, [row for row in rows if row.sequence.penalties])
        self._add_biases(logits, rows)
        for place, length, sequence, _ in rows:
            if sequence.bans:
                history = self._history[sequence.slot, :length]
                sequence.bans.apply(logits[place], history, length == sequence.num_prompt_tokens)
        self._mask(logits, _runs(rows))

    def follow(self, drawn: Tensor, rows: list[Row]) -> None:
        """Takes note of the tokens, and marks the rows that could have none."""
        followed = [(r.place, r.sequence.slot, r.length) for r in rows if r.sequence.needs_history]
        if followed:
            places, slots, lengths = self._up(followed, torch.int64).T
            self._history[slots, lengths] = drawn[places]
        if self._refusals:
            places, codes = self._up(list(self._refusals.items()), torch.int32).T
            drawn[places] = codes
        if runs := _runs(rows):
            self._unfollowed = PendingResult(drawn), runs

    def _admit(self, admission: Admission) -> _Sequence:
        shaping, token_ids = admission.logits_processing, admission.token_ids
        repetition = shaping.repetition_penalty or 1
        penalties = repetition, shaping.frequency_penalty, shaping.presence_penalty
        cursor, stop_ids = None, list(admission.stop_token_ids)
        if shaping.grammar:
            answer = token_ids[admission.num_prompt_tokens :]
            cursor = Cursor(self._grammars.compile(shaping.grammar), answer, stop_ids)
        sequence = _Sequence(
            admission.slot,
            admission.num_prompt_tokens,
            None if penalties == (1, 0, 0) else penalties,
            shaping,
            stop_ids,
            cursor,
            TokenBans(shaping.bans, self._kernels.device) if shaping.HasField("bans") else None,
        )
        if sequence.needs_history:
            self._history[admission.slot, : len(token_ids)] = self._up(token_ids, torch.int32)
        return sequence

    def _note_drafts(self, rows: list[Row]) -> None:
        """A row after a draft must see that draft in the history."""
        if drafts := [(r.sequence.slot, r.length, r.draft) for r in rows if r.draft is not None]:
            slots, lengths, token_ids = self._up(drafts, torch.int32).T
            self._history[slots, lengths] = token_ids

    def _penalise(self, logits: Tensor, rows: list[Row]) -> None:
        if not rows:
            return
        table = [(r.place, r.sequence.slot, r.sequence.num_prompt_tokens, r.length) for r in rows]
        places, slots, starts, ends = self._up(table, torch.int64).T[:, :, None]
        penalties = self._up([row.sequence.penalties or () for row in rows], torch.float32)
        repetition, frequency, presence = penalties.T[:, :, None]
        positions = torch.arange(max(row.length for row in rows), device=logits.device)
        # Past its end, a row repeats its last token, which then gets the same value again.
        ids = self._history[slots, positions.minimum(ends - 1)].clamp(0, logits.shape[1] - 1).long()
        in_answer = ((starts <= positions) & (positions < ends)).float()
        counts = in_answer.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, ids, in_answer)
        counts, values = counts.gather(1, ids), logits[places, ids]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits[places, ids] = values - frequency * counts - presence * (counts > 0)

    def _add_biases(self, logits: Tensor, rows: list[Row]) -> None:
        addends: dict[int, float] = {}  # by the place in the flat logits
        for place, length, sequence, _ in rows:
            first = place * logits.shape[1]
            addends |= {
                first + i: bias for i, bias in sequence.logits_processing.logit_bias.items()
            }
            if length - sequence.num_prompt_tokens < sequence.logits_processing.min_tokens:
                addends |= {first + i: -np.inf for i in sequence.stop_ids}
        if addends:
            values = self._up(list(addends.values()), torch.float32)
            logits.view(-1).index_add_(0, self._up(list(addends), torch.int64), values)

    def _mask(self, logits: Tensor, runs: list[_Run]) -> None:
        self._refusals = {}
        if not runs:
            return
        if self._unfollowed:
            (drawn, earlier), self._unfollowed = self._unfollowed, None
            token_ids = drawn.wait().token_ids
            for cursor, first, drafts in earlier:
                own = token_ids[first : first + len(drafts) + 1]
                cursor.unread += own[: 1 + num_accepted(drafts, own)]
        wait([run.cursor.compiled for run in runs], _COMPILE_WAIT_SECONDS)
        allowed = {
            place: bits
            for cursor, first, drafts in runs
            for place, bits in enumerate(cursor.allowed(logits.shape[1], drafts), first)
        }
        self._refusals = {place: code for place, code in allowed.items() if isinstance(code, int)}
        if masks := {place: bits for place, bits in allowed.items() if not isinstance(bits, int)}:
            packed = self._up(list(masks.values()), torch.uint8)
            self._kernels.mask(logits, self._up(list(masks), torch.int64), packed)


def _runs(rows: list[Row]) -> list[_Run]:
    runs: dict[Cursor, _Run] = {}
    for place, _, sequence, draft in rows:
        if cursor := sequence.cursor:
            run = runs.setdefault(cursor, _Run(cursor, place, []))
            run.drafts.extend([] if draft is None else [draft])
    return list(runs.values())
