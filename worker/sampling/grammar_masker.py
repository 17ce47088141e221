"""Structured output: masks the tokens that the grammars of a step's sequences forbid.

Most masks take microseconds, but any one can take a tenth of a second. So each tenant's masks are
computed on a thread of its own, and a step waits for them only for a while. A sequence whose mask
is late gets GRAMMAR_PENDING, and is paused. Its mask is finished in the background, and the
scheduler admits it again when told that it is ready. A pause changes no token.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.common.cluster.protocol import GRAMMAR_PENDING, num_accepted
from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import GrammarDraft
from nanoserve.worker.device.transfers import PendingResult, StepOutput, to_device
from nanoserve.worker.sampling.bitmasks import Bitmask
from nanoserve.worker.sampling.grammar_state import GrammarState
from nanoserve.worker.sampling.tenant_threads import TenantThreads

# A step waits for a tenant's masks as long as the model took, but at least this long,
_MIN_WAIT_SECONDS = 0.003
# and this much longer for each of the tenant's sequences.
_WAIT_SECONDS_PER_SEQUENCE = 0.0002
# It may overrun by this much, so that a rare slow mask pauses nobody. Later steps pay that back.
_MAX_OVERRUN_SECONDS = 0.03
# A small grammar that was first asked for this recently is worth waiting for, to spare a pause.
_COMPILE_WAIT_SECONDS = 0.005
_POLL_SECONDS = 0.005  # A new request can wait this long behind a poll.


class GrammarSamples(NamedTuple):
    """The samples of one sequence with a grammar: the first, and one after each draft token."""

    state: GrammarState
    first_index: int  # among the step's samples
    draft_token_ids: list[int]


class _MaskBatch:
    """One tenant's masks for one step. The step can take back those that are not begun."""

    def __init__(self, states: list[GrammarState]) -> None:
        # The cheap grammars go first, so that a slow one does not make them late.
        self._states = deque(sorted(states, key=lambda state: state.grammar.slowest_mask_seconds))
        self.is_done = threading.Event()
        self.done_at = 0.0

    def run(self) -> None:
        while state := self.take():
            state.compute()
        self.done_at = time.monotonic()
        self.is_done.set()

    def take(self) -> GrammarState | None:
        with suppress(IndexError):
            return self._states.popleft()
        return None


class GrammarMasker:
    """Masks each step's logits, and advances the grammars by the tokens that were sampled.

    The matchers run on the host, so a step with a grammar waits for the tokens of the last one.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._step_threads = TenantThreads("masks")
        self._background_threads = TenantThreads("late-masks")
        self._overrun_seconds: defaultdict[str, float] = defaultdict(float)  # by tenant
        self._paused: set[GrammarState] = set()
        self._has_late_mask = threading.Event()

        self._vocab_size = 0
        self._sequences: list[GrammarSamples] = []  # in the current step, unless paused
        self._error_codes: dict[int, int] = {}  # in the current step, by the index of the sample
        # The last step that had grammars, until the grammars have been given its tokens.
        self._unread_step: tuple[PendingResult, list[GrammarSamples]] | None = None

    def apply(self, logits: Tensor, sequences: list[GrammarSamples], step_began_at: float) -> None:
        """Sets the forbidden logits to -inf. `record_sampled` must follow after sampling."""
        self._sequences = []
        self._error_codes = {}
        if not sequences:
            return
        self.advance_grammars()
        self._vocab_size = logits.shape[1]
        drafts = {sequence.state: sequence.draft_token_ids for sequence in sequences}
        self._compute_bitmasks(drafts, time.monotonic() - step_began_at)

        indices = []
        bitmasks = []
        for sequence in sequences:
            results = self._bitmasks_or_pause(sequence)
            if results:
                self._sequences.append(sequence)
            results += [GRAMMAR_PENDING] * (len(sequence.draft_token_ids) + 1 - len(results))
            for index, result in enumerate(results, start=sequence.first_index):
                if isinstance(result, int):
                    self._error_codes[index] = result
                else:
                    indices.append(index)
                    bitmasks.append(result)
        if indices:
            device = self._kernels.device
            allowed = to_device(bitmasks, torch.uint8, device)  # [rows, ceil(vocabulary / 8)]
            self._kernels.apply_token_bitmask(
                logits, to_device(indices, torch.int64, device), allowed
            )

    def record_sampled(self, token_ids: Tensor) -> None:
        """Writes error codes over the samples that had no bitmask, and downloads the tokens."""
        if self._error_codes:
            pairs = list(self._error_codes.items())
            indices, codes = to_device(pairs, torch.int32, self._kernels.device).T
            token_ids[indices] = codes
        if self._sequences:
            self._unread_step = PendingResult(StepOutput(token_ids)), self._sequences

    def advance_grammars(self) -> None:
        """Gives each grammar its sequence's accepted draft tokens, and the token after them."""
        if self._unread_step is None:
            return
        pending, sequences = self._unread_step
        self._unread_step = None
        token_ids = pending.wait().token_ids
        for state, first_index, draft_token_ids in sequences:
            sampled = token_ids[first_index : first_index + len(draft_token_ids) + 1]
            num_kept = num_accepted(draft_token_ids, sampled) + 1
            state.append_tokens(sampled[:num_kept])

    def draft_for_next_step(self) -> list[GrammarDraft]:
        """Returns what the grammars expect after the step that has just sampled.

        That computes the next step's bitmasks, which then need not be computed again.
        """
        if self._unread_step is None:
            return []
        states = [each.state for each in self._unread_step[1] if each.state.grammar.is_fast]
        self.advance_grammars()
        # Only the least wait applies. A late mask has all of the next forward pass to finish.
        self._compute_bitmasks(dict.fromkeys(states), model_seconds=0)
        return [
            GrammarDraft(
                sequence_id=state.sequence_id,
                token_ids=state.draft_token_ids,
                is_forced=[draft.is_forced for draft in state.own_drafts],
            )
            for state in states
            if state.bitmasks and state.own_drafts
        ]

    def end_pause(self, state: GrammarState) -> None:
        """The sequence was admitted again, or has ended."""
        self._paused.discard(state)

    def ready_sequence_ids(self) -> list[int]:
        return [state.sequence_id for state in self._paused if state.bitmasks is not None]

    def wait_for_ready(self) -> list[int]:
        """Is like `ready_sequence_ids`, but waits a little if there are none."""
        self._has_late_mask.clear()
        if not self.ready_sequence_ids():
            self._has_late_mask.wait(_POLL_SECONDS)
        return self.ready_sequence_ids()

    def _compute_bitmasks(
        self, drafts: Mapping[GrammarState, list[int] | None], model_seconds: float
    ) -> None:
        """Starts on each bitmask that is not begun yet, and waits as long as its tenant may."""
        by_tenant = defaultdict(list)
        for state, draft_token_ids in drafts.items():
            if not state.needs_request(draft_token_ids):
                continue
            state.request(self._vocab_size, draft_token_ids)
            if _is_compiled_soon(state):
                by_tenant[state.grammar.tenant].append(state)
            else:
                self._compute_once_compiled(state)

        began_at = time.monotonic()
        batches = {tenant: _MaskBatch(states) for tenant, states in by_tenant.items()}
        for tenant, batch in batches.items():
            self._step_threads.submit(tenant, batch.run)
        for tenant, batch in batches.items():
            allowance = max(model_seconds, _MIN_WAIT_SECONDS)
            allowance += _WAIT_SECONDS_PER_SEQUENCE * len(by_tenant[tenant])
            overrun = self._overrun_seconds[tenant]
            deadline = began_at + allowance + _MAX_OVERRUN_SECONDS - overrun
            is_in_time = batch.is_done.wait(max(deadline - time.monotonic(), 0))
            overrun += (batch.done_at if is_in_time else deadline) - began_at - allowance
            self._overrun_seconds[tenant] = min(max(overrun, 0), _MAX_OVERRUN_SECONDS)
            while late_state := batch.take():
                self._compute_later(late_state)

    def _compute_once_compiled(self, state: GrammarState) -> None:
        # A future keeps its callbacks. One that kept the state would form a cycle with the grammar,
        # whose many megabytes would then wait for the garbage collector.
        pending = [state]
        state.grammar.compiled.add_done_callback(lambda _: self._compute_later(pending.pop()))

    def _compute_later(self, state: GrammarState) -> None:
        ticket = object()

        def compute() -> None:
            state.compute()
            state.grammar.late_work.discard(ticket)
            self._has_late_mask.set()

        state.grammar.late_work.add(ticket)
        self._background_threads.submit(state.grammar.tenant, compute, group=state.grammar)

    def _bitmasks_or_pause(self, sequence: GrammarSamples) -> list[Bitmask | int]:
        """Returns those of the sequence's bitmasks that are there. Without any, it is paused."""
        state = sequence.state
        # The scheduler plans ahead, so a paused sequence can be in one more step, without a token.
        if state.bitmasks is None or state in self._paused:
            self._paused.add(state)
            return []
        # If it was paused, the bitmasks may have been computed for other draft tokens.
        pairs = zip(state.draft_token_ids, sequence.draft_token_ids, strict=False)
        num_same_drafts = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return state.bitmasks[: num_same_drafts + 1]


def _is_compiled_soon(state: GrammarState) -> bool:
    grammar = state.grammar
    if grammar.is_quick_to_compile and not grammar.compiled.done():
        seconds_left = grammar.requested_at + _COMPILE_WAIT_SECONDS - time.monotonic()
        wait([grammar.compiled], max(seconds_left, 0))
    return grammar.compiled.done()
