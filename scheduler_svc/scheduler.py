"""The life of a sequence: it is added, gets tokens as steps are committed, and ends.

The scheduler is pure: it has no tensors, sockets or clock of its own.

A step may be planned before the previous one is committed. Workers run steps in order, so a freed
block or slot can go to another sequence at once, even if a step in flight still writes to it.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable

from nanoserve.common.cluster.protocol import GRAMMAR_PENDING, pooled_rows
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Capabilities, LogitsProcessing, Logprobs, StepResult
from nanoserve.scheduler_svc.deadlines import Deadlines
from nanoserve.scheduler_svc.grammar_waits import GrammarWaits
from nanoserve.scheduler_svc.planner import Planner
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.processing_table import ProcessingTable
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Chunk, Step

# After a slow step the workers wait a millisecond or two for the next plan. That costs under 1% of
# their time, or 2% where tenants share them and one's long steps must not hold up another.
_SLOW_STEP_SECONDS = 0.25
_SLOW_SHARED_STEP_SECONDS = 0.1

# Updates for the routers, each with the owner of its sequence.
Updates = list[tuple[Hashable, Update]]


class Scheduler:
    """Holds every live sequence. It has the Planner plan each step, and commits the results.

    A sequence ends through `_finish`, whether by its last token, a cancellation or a failure.
    """

    def __init__(
        self,
        limits: Capabilities,
        max_waiting: float = math.inf,
        max_gap_ms: float | None = math.inf,
        policy: GuardedPolicy | None = None,
    ) -> None:
        self.limits = limits
        self.sequences: dict[tuple[Hashable, int], Sequence] = {}  # by owner and id
        self.on_finish: Callable[[Sequence], None] = lambda sequence: None

        self._planner = Planner(limits, policy or GuardedPolicy(), max_gap_ms)
        self.waiting = self._planner.waiting
        self.running = self._planner.running
        self.blocks = self._planner.blocks
        self._accounts = self._planner.accounts
        self._advisor = self._planner.advisor
        self._admission = self._planner.admission
        self.processing = ProcessingTable()
        self.grammar_waits = GrammarWaits(self.waiting, self.running, self.processing)

        self._max_waiting = max_waiting
        # A suspect was running in several crashes of the workers. Each runs alone until it has
        # sampled a token, so that another crash can be blamed on it.
        self._suspects: dict[Sequence, None] = {}
        self._timeouts: Deadlines[Sequence] = Deadlines()
        self._first_token_targets: Deadlines[Sequence] = Deadlines()
        self._tie_breakers = itertools.count()

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def num_preemptions(self) -> int:
        return self._admission.num_preemptions

    def is_slow(self, step: Step) -> bool:
        """Whether the step is too slow to plan another behind it, which would delay arrivals."""
        cost_model = self._planner.cost_model
        added_seconds = cost_model.seconds(cost_model.step_work(step)) - cost_model.seconds(0)
        is_shared = self._accounts.are_several
        return added_seconds > (_SLOW_SHARED_STEP_SECONDS if is_shared else _SLOW_STEP_SECONDS)

    def add(
        self,
        owner: Hashable,
        submission: Submission,
        now: float,
        processing: LogitsProcessing | None = None,
    ) -> Updates:
        """Queues a sequence. Returns the ending of the sequence that is turned away, if one is."""
        is_duplicate = (owner, submission.id) in self.sequences
        lacks_processing = submission.logits_processing_id and processing is None
        sibling = self._sibling_of(owner, submission)
        shared_ids = sibling.token_ids[: submission.num_prompt_tokens] if sibling else []
        own_ids = submission.token_ids[len(shared_ids) :]
        if is_duplicate or lacks_processing or not _is_runnable(submission, own_ids, self.limits):
            return [(owner, Update(id=submission.id, ending=Ending.ENDING_INVALID))]
        if processing and self._has_too_much_waiting(submission, processing):
            return [(owner, Update(id=submission.id, ending=Ending.ENDING_QUEUE_FULL))]

        self._advisor.now = now
        tie_breaker = next(self._tie_breakers)
        sequence = Sequence(owner, submission, tie_breaker, now, self.limits, shared_ids + own_ids)
        if sibling:
            sequence.copy_prompt_hashes(sibling, self.blocks.block_size)
        self.sequences[owner, submission.id] = sequence
        self._accounts.join(sequence, submission.share, now)
        self.waiting.add(sequence)
        if processing:
            self.processing.add(sequence, processing)
            sequence.has_grammar = self.processing[sequence].grammar_length > 0
            self.grammar_waits.add(sequence, is_suspect=submission.is_suspect)
        if submission.HasField("timeout_seconds"):
            self._timeouts.add(sequence, now + submission.timeout_seconds)
        if sequence.place.first_token_due is not None:
            self._first_token_targets.add(sequence, sequence.place.first_token_due)
        if submission.is_suspect:
            self._suspects[sequence] = None

        if self._advisor.refuses(sequence):
            return self._fail([sequence], Ending.ENDING_REFUSED_BY_POLICY)
        # A call enters the queue whole, so only its first sequence is checked against the limit.
        return [] if submission.is_later_in_call else self._shed_if_full()

    def _sibling_of(self, owner: Hashable, submission: Submission) -> Sequence | None:
        """The live sequence that has the same prompt, if the submission names one."""
        if not submission.HasField("same_prompt_as"):
            return None
        sibling = self.sequences.get((owner, submission.same_prompt_as))
        length = submission.num_prompt_tokens
        fits = sibling and sibling.options.num_prompt_tokens == length <= len(submission.token_ids)
        return sibling if fits else None

    def _shed_if_full(self) -> Updates:
        """Ends the least urgent new sequence of the tenant that has the most for its weight."""
        queues = self.waiting.new_sequences
        if sum(map(len, queues.values())) <= self._max_waiting:
            return []
        tenant = max(queues, key=lambda each: len(queues[each]) / self._accounts[each].weight)
        return self._fail([queues[tenant][-1]], Ending.ENDING_QUEUE_FULL)

    def _has_too_much_waiting(self, submission: Submission, processing: LogitsProcessing) -> bool:
        """Whether a tenant's logits processing leaves no room for its new call."""
        if submission.is_retry or self._max_waiting == math.inf:
            return False
        if not self.processing.has_room(processing):
            return True
        is_queue_full = self.grammar_waits.count(processing.tenant) >= self._max_waiting
        return is_queue_full and not submission.is_later_in_call

    def cancel(self, owner: Hashable, sequence_id: int) -> None:
        sequence = self.sequences.get((owner, sequence_id))
        if sequence is not None:
            self._finish(sequence)

    def cancel_all(self, owner: Hashable) -> None:
        for sequence in list(self.sequences.values()):
            if sequence.owner == owner:
                self._finish(sequence)

    def expire(self, now: float) -> Updates:
        """Ends the sequences that have timed out, and the waiting ones that the policy refuses.

        The policy is asked about those whose first-token target has just passed, and about each
        tenant's new sequence that is next to start.
        """
        self._advisor.now = now
        updates = self._fail(self._timeouts.pop_due(now), Ending.ENDING_TIMEOUT)

        late = self._first_token_targets.pop_due(now)
        refused = [sequence for sequence in late if self._advisor.refuses(sequence)]
        updates += self._fail(refused, Ending.ENDING_REFUSED_BY_POLICY)

        queues = self.waiting.new_sequences
        for tenant in list(queues):
            while tenant in queues and self._advisor.refuses(queues[tenant][0]):
                updates += self._fail([queues[tenant][0]], Ending.ENDING_REFUSED_BY_POLICY)
        return updates

    def fail_crashed(self, steps: Iterable[Step]) -> Updates:
        """Ends the sequences of the steps that were in flight when the workers were lost."""
        present = {chunk.sequence: None for step in steps for chunk in step.chunks}
        # Their grammars were being compiled or followed, which can crash a worker too.
        if not self._suspects:
            present |= dict.fromkeys(self.grammar_waits.paused)
        elif not present:
            present = {next(iter(self._suspects)): None}
        ending = Ending.ENDING_CRASHED_ALONE if len(present) == 1 else Ending.ENDING_CRASHED
        live = [sequence for sequence in present if (sequence.owner, sequence.id) in self.sequences]
        return self._fail(live, ending)

    def plan(self, now: float = 0, may_poll: bool = False) -> Step | None:
        """With `may_poll`, an empty step is returned while sequences only wait for grammars."""
        self._advisor.now = now
        first_suspect = next(iter(self._suspects), None)
        step = None
        if first_suspect not in self.grammar_waits:
            step = self._planner.plan(now, first_suspect)
        if step is None and may_poll and self.grammar_waits.paused:
            step = Step(now)
        if step:
            self.processing.write_changes(step.plan)
        return step

    def commit(self, step: Step, result: StepResult, now: float = 0) -> Updates:
        """Applies a step's result: caches the blocks that it filled, and appends its tokens."""
        self._advisor.now = now
        if not step.chunks:
            self.grammar_waits.resume(result.ready_sequence_ids)
            return []
        self._planner.cost_model.on_committed(step, now)
        updates = self._fail_bad_adapters(step, result) if result.adapter_failures else []
        if self.limits.pooled_size:
            return updates + self._commit_pooled(step, result, now)
        speculator = self._planner.speculator
        if speculator:
            speculator.verify_drafts(step, result)
        step.store_prompt_logprobs(result)

        token_ids = list(result.token_ids)
        logprobs = step.sample_logprobs(result)
        block_size = self.blocks.block_size
        has_states = self.blocks.state_group is not None
        for chunk in step.chunks:
            sequence = chunk.sequence
            # This is `not chunk.is_current`, written out because it runs for every token.
            if chunk.run_id != sequence.run_id:
                continue
            sequence.num_committed = chunk.end + chunk.num_accepted
            if has_states or chunk.start // block_size < chunk.end // block_size:
                self.blocks.commit(sequence, chunk.start, chunk.end)
            if chunk.num_samples:
                index = chunk.first_sample
                self._commit_token(sequence, token_ids[index], logprobs.get(index), now, updates)
            elif sequence.options.wants_progress:
                updates.append((sequence.owner, sequence.progress()))
            if chunk.num_accepted:
                self._commit_accepted_drafts(chunk, token_ids, logprobs, now, updates)
        if speculator and result.grammar_drafts:
            speculator.keep_grammar_drafts(step, result)
        self.grammar_waits.resume(result.ready_sequence_ids)
        return updates

    def _commit_token(
        self,
        sequence: Sequence,
        token_id: int,
        logprobs: Logprobs | None,
        now: float,
        updates: Updates,
    ) -> None:
        """Appends a sampled token to its sequence, and the router's update to `updates`."""
        if token_id == GRAMMAR_PENDING:
            self.grammar_waits.pause(sequence)
            return
        if self._suspects:
            self._suspects.pop(sequence, None)
        update = sequence.append_token(token_id, logprobs, now)
        updates.append((sequence.owner, update))
        if update.ending:
            self._finish(sequence)
        elif len(sequence.token_ids) == sequence.length_limit:
            # It has outgrown longrope's short factors, so all its KV must be recomputed.
            sequence.choose_rope(self.limits.short_rope_length)
            self._admission.requeue(sequence)

    def _commit_accepted_drafts(
        self,
        chunk: Chunk,
        token_ids: list[int],
        logprobs: dict[int, Logprobs],
        now: float,
        updates: Updates,
    ) -> None:
        """An accepted draft has valid KV, so the token that was sampled after it counts too."""
        sequence = chunk.sequence
        for offset in range(chunk.num_accepted):
            if not chunk.is_current:  # the token before this one ended the sequence
                return
            position = chunk.end + offset
            self.blocks.commit(sequence, position, position + 1)
            index = chunk.first_sample + 1 + offset
            self._commit_token(sequence, token_ids[index], logprobs.get(index), now, updates)

    def _commit_pooled(self, step: Step, result: StepResult, now: float) -> Updates:
        """Commits a step of a model that pools. A sequence ends with its prompt's last chunk."""
        rows = list(pooled_rows(result.pooled, self.limits.pooled_size))
        updates: Updates = []
        for chunk in step.chunks:
            if not chunk.is_current:
                continue
            sequence = chunk.sequence
            sequence.num_committed = chunk.end
            self.blocks.commit(sequence, chunk.start, chunk.end)
            if chunk.num_samples:
                update = sequence.end_with_pooled(rows[chunk.first_sample], now)
                updates.append((sequence.owner, update))
                self._finish(sequence)
            elif sequence.options.wants_progress:
                updates.append((sequence.owner, sequence.progress()))
        return updates

    def _fail_bad_adapters(self, step: Step, result: StepResult) -> Updates:
        """Fails the sequences whose adapter did not load, before their KV is cached."""
        updates: Updates = []
        for chunk in step.chunks:
            if chunk.is_current and chunk.sequence.slot in result.adapter_failures:
                cause = result.adapter_failures[chunk.sequence.slot]
                updates += self._fail([chunk.sequence], Ending.ENDING_BAD_ADAPTER, cause)
        return updates

    def _fail(
        self, sequences: list[Sequence], ending: Ending.ValueType, cause: str = ""
    ) -> Updates:
        updates: Updates = []
        for sequence in sequences:
            self._finish(sequence)
            updates.append((sequence.owner, Update(id=sequence.id, ending=ending, cause=cause)))
        return updates

    def _finish(self, sequence: Sequence) -> None:
        del self.sequences[sequence.owner, sequence.id]
        self._timeouts.discard(sequence)
        self._first_token_targets.discard(sequence)
        self._suspects.pop(sequence, None)
        if sequence in self.running:
            self.running.remove(sequence)  # this frees its blocks
        elif sequence not in self.grammar_waits:
            self.waiting.remove(sequence)
        if sequence.options.logits_processing_id:
            self.grammar_waits.remove(sequence)
            self.processing.remove(sequence)
        self._accounts.leave(sequence)
        self.on_finish(sequence)


def _is_runnable(submission: Submission, own_ids: list[int], limits: Capabilities) -> bool:
    """Checks what the scheduler itself relies on. The router has validated the rest.

    `own_ids` are the token ids that are not shared with a sibling, and so are not checked yet.
    """
    # A sequence within max_seq_len fits in the pool alone, so at least one can always advance.
    num_tokens = len(submission.token_ids)
    if limits.pooled_size:
        wants_logprobs = submission.HasField("logprobs") or submission.HasField("prompt_logprobs")
        if wants_logprobs or not 0 < num_tokens <= limits.max_seq_len:
            return False
    elif not 0 < num_tokens < submission.max_length <= limits.max_seq_len:
        return False
    if max(own_ids, default=0) >= 2**31:  # plans hold token ids as signed 32-bit numbers
        return False
    variant = submission.variant
    if bool(variant.adapter) != bool(variant.adapter_digest):
        return False
    if variant.adapter and limits.max_loras == 0:
        return False
    if not 0 <= submission.share.weight < math.inf:
        return False
    durations = submission.age_seconds, submission.timeout_seconds, submission.first_token_seconds
    return math.isfinite(sum(durations))
