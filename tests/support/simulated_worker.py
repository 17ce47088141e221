"""A worker without a model. Its next token is a hash of all that it reads through the block table,
so one stale or misplaced KV entry changes the answer."""

import zlib
from collections import deque

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, PENDING_TOKEN
from nanoserve.protos.worker_pb2 import StepResult


def next_token(context, seed, vocab_size):
    return zlib.crc32(repr((seed, context)).encode()) % vocab_size


def expected_output(submission):
    tokens = list(submission.token_ids)
    while len(tokens) < submission.max_length:
        tokens.append(next_token(tokens, submission.sampling.seed, submission.sampling.vocab_size))
        if tokens[-1] in submission.stop_token_ids:
            break
    return tokens[len(submission.token_ids) :]


class SimulatedWorker:
    def __init__(self, capabilities, max_in_flight=2):
        self.capabilities = capabilities
        self.max_in_flight = max_in_flight
        self.plans = []
        self._results, self._num_drafted = deque(), {}
        self._cache, self._tables, self._sampling, self._last_drawn = {}, {}, {}, {}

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
        for admission in plan.admissions:
            self._sampling[admission.slot] = admission.sampling
            self._tables[admission.slot], self._num_drafted[admission.slot] = {}, 0
            self._last_drawn.pop(admission.slot, None)
        entries = zip(plan.table_slots, plan.table_indices, plan.table_block_ids, strict=True)
        for slot, index, block in entries:
            self._tables[slot][index] = block

        tokens, writers, drawn, guesses = iter(plan.token_ids), {}, [], []
        drafted = dict(zip(plan.slots, plan.draft_counts, strict=False))
        self._check_draft_pass(plan, drafted)
        rows = zip(
            plan.slots, plan.start_positions, plan.token_counts, plan.should_sample, strict=True
        )
        for slot, start, count, samples in rows:
            size = self.capabilities.block_size
            places = [(self._tables[slot][p // size], p % size) for p in range(start + count)]
            context = []
            for position, place in enumerate(places):
                if position >= start:
                    assert writers.setdefault(place[0], slot) == slot, "a block has two writers"
                    if (token := next(tokens)) == DRAFT_TOKEN:  # right two times in three
                        guesses.append(token := drawn[-1] if position % 3 else 0)
                    self._cache[place] = (*context, self._last_drawn[slot] if token < 0 else token)
                *computed_after, token = self._cache[place]
                assert computed_after == context, "this KV was computed for another prefix"
                context.append(token)
                if samples and position >= start + count - 1 - drafted.get(slot, 0):
                    sampling = self._sampling[slot]
                    drawn.append(next_token(context, sampling.seed, sampling.vocab_size))
                    self._last_drawn[slot] = None if drafted.get(slot) else drawn[-1]
        return StepResult(token_ids=drawn, draft_token_ids=guesses)

    def _check_draft_pass(self, plan, drafted):
        own = plan.draft_pass
        assert len(own.token_ids) <= self.capabilities.max_num_batched_tokens
        rows = zip(own.slots, own.start_positions, own.token_counts, own.should_sample, strict=True)
        for slot, start, count, samples in rows:
            assert start <= self._num_drafted[slot], "the draft model has not read what came before"
            assert samples == bool(drafted.get(slot))
            self._num_drafted[slot] = start + count + max(drafted.get(slot, 0) - 1, 0)
