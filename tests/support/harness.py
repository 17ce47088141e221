"""Runs the scheduler on a simulated worker, and checks its blocks and outputs."""

import math
from collections import Counter, defaultdict

from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from tests.support.simulated_worker import SimulatedWorker, expected_output

B = 4  # the default block size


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
        **limits,
    ):
        limits.setdefault("pipeline_parallel_size", 1)
        capabilities = Capabilities(
            num_blocks=num_blocks,
            block_size=block_size,
            max_seq_len=num_blocks * block_size,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
            **limits,
        )
        self.worker = SimulatedWorker(capabilities, in_flight)
        self.engine = Engine(
            self.worker, max_waiting, policy=GuardedPolicy(policy), clock=lambda: self.now
        )
        self.scheduler = self.engine.scheduler
        self.blocks = self.scheduler.blocks
        self.submissions = []
        self.endings = {}  # in the order in which the requests ended
        self.cached = {}  # how many of each prompt's tokens came from the prefix cache
        self.outputs = defaultdict(list)
        self.now = 0

    def add(self, prompt, max_tokens=3, vocab_size=50, seed=0, **fields):
        submission = Submission(
            id=len(self.submissions),
            token_ids=prompt,
            num_prompt_tokens=len(prompt),
            max_length=len(prompt) + max_tokens,
            sampling={"vocab_size": vocab_size, "seed": seed},
            **fields,
        )
        self.submissions.append(submission)
        self.record(self.scheduler.add("router", submission, self.now))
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
            if update.ending:
                self.endings[update.id] = update.ending

    def step(self):
        self.now += 1
        self.record(self.scheduler.expire(self.now) + self.engine.step())
        self.audit()

    def audit(self):
        """Checks that no block has leaked, and that no shared or cached one can be written to."""
        blocks = self.blocks
        sequences = self.scheduler.sequences.values()
        held = Counter(block for sequence in sequences for block in sequence.block_table)
        assert held == {block: count for block, count in enumerate(blocks.ref_counts) if count}
        assert sorted([*held, *blocks.free_blocks]) == list(range(len(blocks.ref_counts)))
        assert len(set(blocks.block_by_hash.values())) == len(blocks.block_by_hash)
        assert all(writer in self.scheduler.running for writer in blocks.writer_by_hash.values())
        for sequence in self.scheduler.running:
            writable = sequence.block_table[sequence.num_scheduled // blocks.block_size :]
            assert all(held[block] == 1 for block in writable)
            assert not set(writable) & set(blocks.block_by_hash.values())

    def finish(self):
        """Runs until no work is left, and checks that each request got the right output."""
        for _ in range(20_000):
            if not self.engine.has_work:
                break
            self.step()
        assert sorted(self.endings) == list(range(len(self.submissions)))
        assert not any(self.blocks.ref_counts)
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
