"""Tests prefix-aware routing over real schedulers, in simulated time."""

import random
from collections import Counter, defaultdict
from itertools import count

import pytest

from nanoserve import Chat
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.router.cluster.placement import Affinity, affinity_of, choose
from nanoserve.scheduler_svc.scheduler import Scheduler


class Replica:
    """A real scheduler whose model always samples the token 7."""

    def __init__(self, number, num_blocks=1):
        sizes = {"max_seq_len": 4096, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
        cache = {"block_size": 16, "num_blocks": num_blocks, "cache_groups": [FULL_ATTENTION]}
        self.scheduler = Scheduler(Capabilities(pipeline_parallel_size=1, **cache, **sizes))
        self.address = f"replica-{number}:50052"

    @property
    def num_sequences(self):
        return len(self.scheduler.sequences)

    def add(self, number, token_ids, max_tokens):
        size = len(token_ids)
        lengths = {"num_prompt_tokens": size, "max_length": size + max_tokens}
        assert not self.scheduler.add(
            None, Submission(id=number, token_ids=token_ids, **lengths), 0
        )

    def step(self):
        step = self.scheduler.plan()
        if step:
            result = StepResult(token_ids=[7] * sum(step.plan.should_sample))
            yield from (update for _, update in self.scheduler.commit(step, result))


def turns(number):
    """Yields each turn of a chat: its prompt, the prompt's ids, and the answer's length."""
    rng = random.Random(number)
    # The chats share four system messages.
    messages = [{"role": "system", "content": str(number % 4)}]
    token_ids = [number % 4] * 150
    for _ in range(rng.randint(3, 10)):
        messages = [*messages, {"role": "user", "content": str(rng.random())}]
        token_ids = token_ids + rng.choices(range(1000), k=rng.randint(20, 200))
        length = rng.randint(4, 16)
        yield Chat(messages), token_ids, length
        messages = [*messages, {"role": "assistant", "content": ""}]
        token_ids = token_ids + [7] * length


def simulate(num_replicas, num_users, key=affinity_of):
    """Returns the prefix cache's hit rate, and the busiest replica's load over the mean."""
    replicas = [Replica(i, num_users * 256 // num_replicas) for i in range(num_replicas)]
    rng = random.Random(0)
    chats = map(turns, range(600))
    ids = count()
    due = defaultdict(list)  # the chats whose next turn comes at each step
    running = {}  # the chat of each sequence
    totals = Counter()
    loads = Counter()
    due[0] = [iter(())] * num_users
    now = 0
    while due or running:
        for chat in due.pop(now, ()):
            turn = next(chat, None)
            if turn is None:  # the user starts a new chat, if any is left
                chat = next(chats, iter(()))
                turn = next(chat, None)
            if turn:
                prompt, token_ids, length = turn
                number = next(ids)
                running[number] = chat
                choose(key(prompt, token_ids, ""), replicas).add(number, token_ids, length)
                totals["prompt"] += len(token_ids)
        for replica in replicas:
            loads[replica] += replica.num_sequences
            for update in replica.step():
                totals["cached"] += update.num_cached_tokens
                if update.ending:
                    due[now + rng.randint(1, 6)].append(running.pop(update.id))
        now += 1
    return totals["cached"] / totals["prompt"], max(loads.values()) * num_replicas / loads.total()


@pytest.mark.slow
def test_eight_replicas_hit_nearly_as_often_as_one_big_cache_and_share_the_load():
    num_users = 96
    best, _ = simulate(1, num_users)
    hit_rate, imbalance = simulate(8, num_users)
    assert hit_rate >= 0.9 * best
    assert imbalance <= 1.25
    scattered, _ = simulate(8, num_users, key=lambda _, ids, salt: Affinity(repr(ids).encode()))
    assert scattered < 0.7 * best


def test_one_key_for_everyone_is_spread_within_the_bound():
    replicas = [Replica(i, num_blocks=256) for i in range(8)]
    for number in range(400):
        choose(Affinity(b"popular"), replicas).add(number, [1], 1)
    assert max(each.num_sequences for each in replicas) <= 1.25 * 400 / 8


def test_a_replica_that_leaves_moves_only_its_own_keys():
    replicas = [Replica(i) for i in range(8)]
    for key in (Affinity(bytes([byte])) for byte in range(200)):
        first = choose(key, replicas)
        assert first is choose(key, replicas[::-1])
        assert first is replicas[0] or first is choose(key, replicas[1:])


def test_the_key_follows_a_chat_through_its_turns_and_no_further():
    def key(*contents, salt=""):
        roles = "system", "user", "assistant", "user"
        chat = Chat([{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)])
        return affinity_of(chat, [], salt).key

    assert key("be brief", "hi") == key("be brief", "hi", "hello", "bye")
    assert len({key("be brief", "hi"), key("be brief", "ho"), key("be brief", "hi", salt="x")}) == 3
    assert affinity_of("", [1] * 300, "") == affinity_of("", [1] * 300 + [2], "")
