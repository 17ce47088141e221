"""A worker without a model, for testing the scheduler.

Its next token is a hash of all that it reads from its cache, so one stale or misplaced entry
changes the answer.
"""

import struct
import zlib
from collections import deque

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, PENDING_TOKEN, ZERO_STATE
from nanoserve.protos.worker_pb2 import StepResult
from nanoserve.worker.protocol.plan_check import check_plan
from tests.support.simulated_cache import SimulatedCache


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


def pooled_row(context, size):
    """The embedding of a prompt. One that ends in the token 0 is not finite."""
    value = zlib.crc32(repr(list(context)).encode()) % 2**20 if context[-1] else float("nan")
    return struct.pack(f"<{size}f", *(value + index for index in range(size)))


def _chunks(plan):
    """Yields each sequence's slot, start, token count, whether it samples, and its state's id."""
    sources = plan.states.sources or [None] * len(plan.slots)
    columns = plan.slots, plan.start_positions, plan.token_counts, plan.should_sample, sources
    return zip(*columns, strict=True)


class SimulatedWorker:
    """An Executor that checks every plan, and keeps them all in `plans`."""

    def __init__(self, capabilities, max_in_flight=2):
        self.capabilities = capabilities
        self.max_in_flight = max_in_flight
        self.plans = []
        self._results = deque()
        self._cache = SimulatedCache(capabilities)
        # These are by slot.
        self._sampling = {}
        self._last_sampled = {}
        self._num_draft_model_tokens = {}

    def submit(self, plan):
        self.plans.append(plan)
        self._results.append(self._execute(plan))

    def collect(self):
        return self._results.popleft()

    def _execute(self, plan):
        limits = self.capabilities
        check_plan(plan, limits, limits.num_blocks, vocab_size=2**31)
        assert limits.pipeline_parallel_size < 2 or PENDING_TOKEN not in plan.token_ids
        assert len(set(plan.slots)) == len(plan.slots)
        self._admit(plan.admissions)
        self._cache.begin_step(plan)
        draft_counts = dict(zip(plan.slots, plan.draft_counts, strict=False))
        self._check_draft_pass(plan.draft_pass, draft_counts)
        targets = dict(zip(plan.states.target_rows, plan.states.target_ids, strict=True))
        assert len(set(targets.values())) == len(plan.states.target_ids)

        result = StepResult()
        tokens = enumerate(plan.token_ids)
        for slot, start, count, should_sample, source in _chunks(plan):
            assert not limits.needs_whole_prompts or (start == 0 and should_sample)
            num_drafts = draft_counts.get(slot, 0)
            first_sampled_position = start + count - 1 - num_drafts
            context = self._cache.read_context(slot, start, source)
            for position in range(start, start + count):
                row, token_id = next(tokens)
                context += (self._resolve(token_id, slot, position, result),)
                self._cache.write_token(slot, context)
                if row in targets:
                    self._cache.write_state(slot, targets[row], context)
                if not should_sample or position < first_sampled_position:
                    continue
                if limits.pooled_size:
                    result.pooled += pooled_row(context, limits.pooled_size)
                    continue
                sampled = next_token(list(context), self._sampling[slot])
                result.token_ids.append(sampled)
                # After drafts, only the scheduler knows which sample is the last valid one.
                self._last_sampled[slot] = None if num_drafts else sampled
        return result

    def _admit(self, admissions):
        for admission in admissions:
            self._sampling[admission.slot] = admission.sampling
            self._num_draft_model_tokens[admission.slot] = 0
            self._last_sampled.pop(admission.slot, None)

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
        for slot, start, count, should_sample, source in _chunks(draft_pass):
            num_drafts = draft_counts.get(slot, 0)
            assert should_sample == bool(num_drafts)
            if source is None:
                assert start <= self._num_draft_model_tokens[slot], "the draft model's KV has a gap"
                # The draft model goes on to compute every draft but the last.
                self._num_draft_model_tokens[slot] = start + count + max(num_drafts - 1, 0)
            else:
                assert start == self._num_draft_model_tokens[slot], "its state is elsewhere"
                assert (source == ZERO_STATE) == (start == 0)
                self._num_draft_model_tokens[slot] = start + count
