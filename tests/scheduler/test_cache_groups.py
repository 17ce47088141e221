"""Windows and recurrent states on a simulated worker: what they hold and leave cached."""

import pytest

from nanoserve.common.cluster.cache_groups import FULL_ATTENTION, blocks_to_run_alone, pool_size
from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.scheduler import Scheduler
from tests.scheduler.test_scheduler import NGRAM
from tests.support.harness import B, Harness

STATE_BLOCKS = 10
WINDOW = 2 * B
WINDOWED = [FULL_ATTENTION, {"window": WINDOW, "blocks_per_entry": 3}]
RECURRENT = [FULL_ATTENTION, {"is_state": True, "blocks_per_entry": STATE_BLOCKS}]
SYSTEM = list(range(100, 100 + 12 * B + 1))


def question(number):
    """It is longer than a template's opening of the reply, so no prompt's end lies in SYSTEM."""
    return [number] * 5 * B


def num_snapshots(harness):
    return len(harness.blocks.state_group.entry_by_hash)


def test_a_window_holds_a_bounded_number_of_blocks():
    harness = Harness(num_blocks=200, budget=B, cache_groups=WINDOWED)
    harness.add(range(50 * B), max_tokens=20 * B)
    [sequence] = harness.scheduler.sequences.values()
    held = []
    while not harness.endings:
        harness.step()
        if sequence in harness.scheduler.running:
            held.append(len(harness.blocks.groups[1].held_entries(sequence)))
    # The window takes two blocks. Two more are for a prefill's next steps, or one for decoding.
    assert (max(held), held[-1]) == (4, 3)
    harness.finish()


def test_a_window_does_not_shorten_the_chunks_of_a_prompt():
    harness = Harness(num_blocks=200, budget=5 * B, cache_groups=WINDOWED)
    harness.run(range(50 * B), max_tokens=1)
    assert [len(plan.token_ids) for plan in harness.worker.plans] == [5 * B] * 10


@pytest.mark.parametrize(("num_blocks", "largest_chunk"), [(200, 4096), (70, 2560)])
def test_a_large_step_takes_only_the_blocks_that_are_free(num_blocks, largest_chunk):
    groups = [FULL_ATTENTION, {"window": 256, "blocks_per_entry": 3}]
    limits = Capabilities(
        num_blocks=num_blocks,
        block_size=256,
        max_seq_len=9000,
        max_num_seqs=1,
        max_num_batched_tokens=4096,
        pipeline_parallel_size=1,
        cache_groups=groups,
    )
    assert blocks_to_run_alone(limits, 9000) <= 60
    scheduler = Scheduler(limits)
    scheduler.add(None, Submission(token_ids=[1] * 8960, max_length=8961), now=0)
    chunks = []
    while scheduler.sequences:
        step = scheduler.plan()
        chunks.append(step.num_tokens)
        scheduler.commit(step, StepResult(token_ids=[1]))
    assert (max(chunks), sum(chunks)) == (largest_chunk, 8960)


def test_a_sequence_may_be_longer_than_the_pool_would_hold_without_windows():
    harness = Harness(num_blocks=60, budget=B, cache_groups=WINDOWED)
    limit = harness.scheduler.limits.max_seq_len
    assert limit > 2 * B * 60 // pool_size(harness.scheduler.limits, 1)
    prompt = list(range(limit - 5))
    requests = [harness.run(prompt[:-9], max_tokens=1), harness.run(prompt, max_tokens=5)]
    assert [harness.endings[each] for each in requests] == [Ending.ENDING_LENGTH] * 2
    assert harness.cached[requests[1]] > limit - 5 * B
    harness.finish()


def test_a_hit_needs_only_the_window_before_its_end():
    harness = Harness(num_blocks=200, cache_groups=WINDOWED)
    harness.run(SYSTEM, max_tokens=1)
    entries = list(harness.blocks.groups[1].entry_by_hash.values())
    for index in 0, 1, 2, 7, 10:
        harness.blocks.pool.evict(entries[index])
    assert harness.cached[harness.run(SYSTEM)] == 10 * B
    harness.finish()


def test_a_prefill_whose_window_is_shared_gets_its_blocks_by_preemption():
    harness = Harness(num_blocks=64, budget=B, in_flight=1, cache_groups=WINDOWED)
    request = harness.add(range(20 * B), max_tokens=1)
    harness.step()
    # Stand in for other sequences, which take the free blocks and share all that it publishes.
    pool = harness.blocks.pool
    filler = pool.take(0, pool.num_free_blocks, "")
    [table] = harness.blocks.groups[1].tables.values()
    shared = list(table.entries)
    for entry in shared:
        pool.share(entry, "")
    for _ in range(4):
        harness.record(harness.engine.step())
    assert harness.scheduler.num_preemptions == 1
    for entry in filler, *shared:
        pool.release(entry)
    harness.finish()
    assert harness.endings[request] == Ending.ENDING_LENGTH


def test_a_state_counts_at_admission():
    harness = Harness(num_blocks=3 * (STATE_BLOCKS + 1) - 1, cache_groups=RECURRENT)
    for token in range(5):
        harness.add([token], max_tokens=B - 1)
    harness.step()
    assert len(harness.scheduler.running) == 2
    harness.finish()
    assert harness.scheduler.num_preemptions == 0


@pytest.mark.parametrize("features", [{}, NGRAM], ids=["plain", "drafts"])
@pytest.mark.parametrize("length", range(5 * B, 6 * B))
def test_the_next_turn_goes_on_from_the_end_of_the_answer(length, features):
    harness = Harness(num_blocks=400, cache_groups=RECURRENT, **features)
    answer = harness.outputs[harness.run(SYSTEM, max_tokens=length, vocab_size=2)]
    assert num_snapshots(harness) == 3, "the earlier ones of the answer must not fill the cache"
    assert any(plan.draft_counts for plan in harness.worker.plans) == bool(features)
    history = SYSTEM + answer
    assert harness.cached[harness.run(history + question(1))] == (len(history) - 1) // B * B
    # A template may trim the answer's end, or tokenize it in another way.
    assert harness.cached[harness.run(history[:-B] + question(2))] >= len(history) - 2 * B
    harness.finish()


@pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=["window", "state"])
def test_a_turn_that_drops_the_reasoning_goes_on_from_the_prompts_end(groups):
    """A request that ends during the reasoning has newer entries than those at that place."""
    harness = Harness(num_blocks=400, cache_groups=groups)
    harness.add([*SYSTEM, 1, 2], max_tokens=20 * B)
    harness.add([3] * 10 * B, max_tokens=10 * B)
    harness.finish()
    pool = harness.blocks.pool
    other_block = list(harness.blocks.groups[0].entry_by_hash.values())[13]
    while other_block in pool.evictable:
        pool.evict(next(iter(pool.evictable)))
    assert harness.cached[harness.run(SYSTEM + question(1))] >= len(SYSTEM) - 8 - B
    harness.finish()


def test_a_state_is_saved_where_two_prompts_were_seen_to_part():
    harness = Harness(num_blocks=400, cache_groups=RECURRENT)
    hits = [harness.cached[harness.run(SYSTEM + question(number))] for number in range(4)]
    assert hits == [0, 0, 12 * B, 12 * B]
    harness.finish()


@pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=["window", "state"])
@pytest.mark.parametrize("budget", [7, 512])
def test_prompts_that_arrive_together_compute_their_system_prompt_once(groups, budget):
    harness = Harness(num_blocks=600, budget=budget, cache_groups=groups)
    requests = [harness.add(SYSTEM + question(number)) for number in range(4)]
    harness.finish()
    assert [harness.cached[each] for each in requests] == [0, 12 * B, 12 * B, 12 * B]


@pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=["window", "state"])
def test_a_system_prompt_stays_cached_while_its_users_fill_the_pool(groups):
    harness = Harness(num_blocks=120, slots=32, cache_groups=groups)
    requests = [harness.add(SYSTEM + question(i), max_tokens=B + i % 9) for i in range(30)]
    harness.finish()
    assert [harness.cached[each] for each in requests] == [0] + [12 * B] * 29


def test_a_chat_of_its_own_holds_no_snapshot():
    harness = Harness(num_blocks=400, cache_groups=RECURRENT)
    answer = harness.outputs[harness.run(SYSTEM, max_tokens=2 * B)]
    harness.add(SYSTEM + answer + question(1), max_tokens=B)
    for _ in range(2):
        harness.step()
    [sequence] = harness.scheduler.running
    held = [entry for entry in harness.blocks.held_entries(sequence) if entry.group == 1]
    assert sequence.report.num_cached_tokens == 14 * B
    assert not any(entry.block_hash == sequence.block_hash(13, B) for entry in held)


@pytest.mark.parametrize("budget", [7, 512])
def test_choices_compute_their_prompt_once_with_room_for_only_three_states(budget):
    harness = Harness(num_blocks=60 + 3 * STATE_BLOCKS, budget=budget, cache_groups=RECURRENT)
    requests = [harness.add(range(50 * B), max_tokens=2 * B, seed=seed) for seed in range(4)]
    harness.finish()
    assert min(harness.cached[each] for each in requests[1:]) >= 48 * B


def test_a_long_prompt_has_snapshots_at_intervals():
    harness = Harness(num_blocks=400, cache_groups=RECURRENT)
    harness.run(range(60 * B), max_tokens=1)
    assert harness.cached[harness.run([*range(40 * B), *question(1)])] == 32 * B
    harness.finish()


def test_recomputed_blocks_take_the_place_of_their_older_equals():
    harness = Harness(num_blocks=400, cache_groups=RECURRENT)
    harness.run(SYSTEM + question(1))
    older = list(harness.blocks.pool.evictable)
    harness.run(SYSTEM + question(2))
    for entry in older:
        harness.blocks.pool.evict(entry)
    assert harness.cached[harness.run(SYSTEM + question(3))] == 12 * B


def test_snapshots_are_evicted_like_blocks():
    harness = Harness(num_blocks=5 * STATE_BLOCKS, cache_groups=RECURRENT)
    for token in range(10):
        harness.run([token] * 3 * B, max_tokens=B)
        assert 0 < num_snapshots(harness) <= 4
    hits = [harness.cached[harness.run([token] * 4 * B, max_tokens=1)] for token in (9, 0)]
    assert hits == [3 * B, 0]


@pytest.mark.parametrize("spare_blocks", range(4))
def test_a_snapshot_causes_no_preemption(spare_blocks):
    """Each sequence needs a state and two blocks, and the snapshot would take the second ones."""
    num_blocks = 3 * STATE_BLOCKS + 2 + spare_blocks
    harness = Harness(num_blocks=num_blocks, in_flight=1, cache_groups=RECURRENT)
    for token in range(2):
        harness.add([token], max_tokens=2 * B - 1)
    harness.finish()
    assert harness.scheduler.num_preemptions == 0
