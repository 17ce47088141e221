"""A worker without a model, for testing the scheduler.

Its next token is a hash of all that it reads through the block table, so one stale or misplaced KV
entry changes the answer.
"""

import zlib
from collections import deque

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, PENDING_TOKEN
from nanoserve.protos.worker_pb2 import StepResult


def next_token(context, sampling):
    return zlib.crc32(repr((sampling.seed, context)).encode()) % sampling.vocab_size


def expected_output(submission):
    """The output that the submission must get, however it is scheduled."""
    tokens = list(submission.token_ids)
    while len(tokens) < submission.max_length:
        tokens.append(next_token(tokens, submission.sampling))
        if tokens[-1] in submission.stop_token_ids:
            break
    return tokens[len(submission.token_ids) :]


def _chunks(plan):
    """Yields each sequence's slot, start position and token count, and whether it samples."""
    return zip(plan.slots, plan.start_positions, plan.token_counts, plan.should_sample, strict=True)


class SimulatedWorker:
    """An Executor that checks every plan, and keeps them all in `plans`."""

    def __init__(self, capabilities, max_in_flight=2):
        self.capabilities = capabilities
        self.max_in_flight = max_in_flight
        self.plans = []
        self._results = deque()
        # The KV at (block, offset) is the tuple of all the tokens up to and including its own.
        self._cache = {}
        # These are by slot.
        self._block_tables = {}
        self._sampling = {}
        self._last_sampled = {}
        self._num_draft_model_tokens = {}

    def submit(self, plan):
        self.plans.append(plan)
        self._results.append(self._execute(plan))

    def collect(self):
        return self._results.popleft()

    def _execute(self, plan):
        assert len(plan.token_ids) <= self.capabilities.max_num_batched_tokens
        assert self.capabilities.pipeline_parallel_size < 2 or PENDING_TOKEN not in plan.token_ids
        assert len(set(plan.slots)) == len(plan.slots)
        assert max(plan.slots) < self.capabilities.max_num_seqs
        self._update_slots(plan)
        draft_counts = dict(zip(plan.slots, plan.draft_counts, strict=False))
        self._check_draft_pass(plan.draft_pass, draft_counts)

        result = StepResult()
        token_ids = iter(plan.token_ids)
        writers = {}  # the slot that writes to each block in this step
        for slot, start, count, should_sample in _chunks(plan):
            num_drafts = draft_counts.get(slot, 0)
            first_sampled_position = start + count - 1 - num_drafts
            context = []
            for position in range(start + count):
                index, offset = divmod(position, self.capabilities.block_size)
                block = self._block_tables[slot][index]
                if position >= start:
                    assert writers.setdefault(block, slot) == slot, "a block has two writers"
                    token_id = self._resolve(next(token_ids), slot, position, result)
                    self._cache[block, offset] = (*context, token_id)
                *prefix, token_id = self._cache[block, offset]
                assert prefix == context, "this KV was computed for another prefix"
                context.append(token_id)
                if should_sample and position >= first_sampled_position:
                    sampled = next_token(context, self._sampling[slot])
                    result.token_ids.append(sampled)
                    # After drafts, only the scheduler knows which sample is the last valid one.
                    self._last_sampled[slot] = None if num_drafts else sampled
        return result

    def _update_slots(self, plan):
        for admission in plan.admissions:
            self._sampling[admission.slot] = admission.sampling
            self._block_tables[admission.slot] = {}
            self._num_draft_model_tokens[admission.slot] = 0
            self._last_sampled.pop(admission.slot, None)
        entries = zip(plan.table_slots, plan.table_indices, plan.table_block_ids, strict=True)
        for slot, index, block in entries:
            self._block_tables[slot][index] = block

    def _resolve(self, token_id, slot, position, result):
        """Replaces a placeholder with a real token."""
        if token_id == PENDING_TOKEN:
            return self._last_sampled[slot]
        if token_id == DRAFT_TOKEN:
            # The simulated draft model is right two times in three.
            draft = result.token_ids[-1] if position % 3 else 0
            result.draft_token_ids.append(draft)
            return draft
        return token_id

    def _check_draft_pass(self, draft_pass, draft_counts):
        assert len(draft_pass.token_ids) <= self.capabilities.max_num_batched_tokens
        for slot, start, count, should_sample in _chunks(draft_pass):
            num_drafts = draft_counts.get(slot, 0)
            assert start <= self._num_draft_model_tokens[slot], "the draft model's KV has a gap"
            assert should_sample == bool(num_drafts)
            # The draft model goes on to compute every draft but the last.
            self._num_draft_model_tokens[slot] = start + count + max(num_drafts - 1, 0)
