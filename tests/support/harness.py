"""Runs the scheduler on a simulated worker, and checks its blocks and outputs."""

import math
from collections import Counter, defaultdict

from nanoserve.common.cluster.cache_groups import FULL_ATTENTION, blocks_to_run_alone
from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from tests.support.simulated_worker import SimulatedWorker, expected_output, pooled_row

B = 4  # the default block size


def _is_private(entry):
    return entry.ref_count == 1 and entry.block_hash is None


class Harness:
    """Runs the engine on a simulated worker, and audits the blocks after every step.

    Its clock advances by a second in each step. A request is known by the id that `add` returns.
    """

    def __init__(
        self,
        num_blocks=64,
        block_size=B,
        budget=64,
        slots=8,
        in_flight=2,
        max_waiting=math.inf,
        policy="priority",
        max_gap_ms=math.inf,
        **limits,
    ):
        limits.setdefault("pipeline_parallel_size", 1)
        limits.setdefault("cache_groups", [FULL_ATTENTION])
        capabilities = Capabilities(
            num_blocks=num_blocks,
            block_size=block_size,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
            **limits,
        )
        lengths = range(1, num_blocks * block_size + 1)
        fitting = [n for n in lengths if blocks_to_run_alone(capabilities, n) <= num_blocks]
        capabilities.max_seq_len = max(fitting)
        if capabilities.needs_whole_prompts:
            capabilities.max_seq_len = min(capabilities.max_seq_len, budget)
        self.worker = SimulatedWorker(capabilities, in_flight)
        self.engine = Engine(
            self.worker, max_waiting, None, max_gap_ms, GuardedPolicy(policy), lambda: self.now
        )
        self.scheduler = self.engine.scheduler
        self.blocks = self.scheduler.blocks
        self.submissions = []
        self.endings = {}  # in the order in which the requests ended
        self.cached = {}  # how many of each prompt's tokens came from the prefix cache
        self.outputs = defaultdict(list)
        self.now = 0

    def add(self, prompt, max_tokens=3, vocab_size=50, seed=0, processing=None, **fields):
        submission = Submission(
            id=len(self.submissions),
            token_ids=prompt,
            num_prompt_tokens=len(prompt),
            max_length=len(prompt) + max_tokens,
            sampling={"vocab_size": vocab_size, "seed": seed},
            logits_processing_id=processing.id if processing else None,
            **fields,
        )
        self.submissions.append(submission)
        self.record(self.scheduler.add("router", submission, self.now, processing))
        return submission.id

    def cancel(self, request):
        self.scheduler.cancel("router", request)
        self.endings.setdefault(request, "cancelled")

    def record(self, updates):
        for _, update in updates:
            assert update.id not in self.endings, "an update came after the end"
            if update.HasField("token_id"):
                prompt = self.submissions[update.id].token_ids
                assert update.position == len(prompt) + len(self.outputs[update.id])
                self.outputs[update.id].append(update.token_id)
                self.cached.setdefault(update.id, update.num_cached_tokens)
            if update.ending == Ending.ENDING_POOLED:
                prompt = self.submissions[update.id].token_ids
                assert update.pooled == pooled_row(prompt, self.scheduler.limits.pooled_size)
                self.cached[update.id] = update.num_cached_tokens
            if update.ending:
                self.endings[update.id] = update.ending

    def step(self):
        self.now += 1
        self.record(self.scheduler.expire(self.now) + self.engine.step())
        self.audit()

    def audit(self):
        """Checks that no block has leaked, and that no shared or cached one can be written to."""
        blocks = self.blocks
        running = list(self.scheduler.running)
        self._audit_pool(running)
        assert all(writer in running for writer in blocks.writer_by_hash.values())
        for group in blocks.attention_groups:
            assert list(group.tables) == running
            for sequence in running:
                self._audit_table(group, sequence)
        if blocks.state_group:
            assert list(blocks.state_group.states) == running
            self._audit_states(blocks.state_group)

    def _audit_pool(self, running):
        pool = self.blocks.pool
        held = Counter(each for sequence in running for each in self.blocks.held_entries(sequence))
        cached = []
        for number, group in enumerate(self.blocks.groups):
            entries = [entry for sequence in running for entry in group.held_entries(sequence)]
            cached += group.entry_by_hash.values()
            assert all(entry.block_hash == key for key, entry in group.entry_by_hash.items())
            for entry in *entries, *group.entry_by_hash.values():
                assert (entry.group, len(entry.block_ids)) == (number, group.entry_size)
        assert all(entry.ref_count == held[entry] for entry in [*held, *cached])
        assert set(pool.evictable) == set(cached) - set(held)

        held_blocks = [block for entry in held for block in entry.block_ids]
        idle_blocks = [block for entry in pool.evictable for block in entry.block_ids]
        assert sorted(held_blocks + idle_blocks + pool.empty_blocks) == list(range(pool.num_blocks))
        assert pool.num_free_blocks == pool.num_blocks - len(held_blocks)
        holders = Counter(entry.holder for entry in held for _ in entry.block_ids)
        assert pool.num_held_blocks == holders

    def _audit_table(self, group, sequence):
        block_size = self.blocks.block_size
        table = group.tables[sequence]
        assert sequence.num_scheduled <= sequence.capacity <= len(table.entries) * block_size
        assert all(map(_is_private, table.entries[sequence.num_committed // block_size :]))
        # A window frees its blocks whenever a block is filled.
        position = sequence.num_committed // block_size * block_size
        first_visible = max(position - group.window + 1, 0) if group.window else 0
        assert table.first >= first_visible // block_size

    def _audit_states(self, group):
        ids = []
        for sequence, states in group.states.items():
            ids += [state.id for state in (states.own, *states.saved.values())]
            assert _is_private(states.own.entry)
            for position, state in states.saved.items():
                assert sequence.num_committed <= position <= sequence.num_scheduled
                assert position == sequence.num_committed or _is_private(state.entry)
        assert sorted(ids + group._free_ids) == list(range(len(ids) + len(group._free_ids)))

    def finish(self):
        """Runs until no work is left, and checks that each request got the right output."""
        for _ in range(20_000):
            if not self.engine.has_work:
                break
            self.step()
        assert sorted(self.endings) == list(range(len(self.submissions)))
        assert self.blocks.num_used_blocks == 0
        for submission in self.submissions:
            output = self.outputs[submission.id]
            ending = self.endings[submission.id]
            if ending in (Ending.ENDING_LENGTH, Ending.ENDING_STOP_TOKEN):
                assert output == expected_output(submission)
            elif ending != Ending.ENDING_INVALID:
                assert output == expected_output(submission)[: len(output)]

    def run(self, prompt, **options):
        """Adds a request, and runs until no work is left."""
        request = self.add(prompt, **options)
        while self.engine.has_work:
            self.step()
        return request

    @property
    def tokens_computed(self):
        return sum(len(plan.token_ids) for plan in self.worker.plans)
