"""Logits processing crosses each link once, and sequences wait for their grammars outside steps."""

import asyncio
import random
from unittest.mock import patch

import pytest

from nanoserve.common.cluster.protocol import GRAMMAR_PENDING
from nanoserve.common.config.settings import Settings
from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import LogitsProcessing, StepResult
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.scheduler_svc import grammar_waits, processing_table
from tests.support.harness import Harness
from tests.support.simulated_worker import expected_output


def processing(name, length=10, tenant=""):
    return LogitsProcessing(id=name.encode(), grammar="a" * length, tenant=tenant)


class LateMasks:
    """Makes a harness's worker pause the sequences for which `is_late()` says so."""

    def __init__(self, harness, is_late, is_ready):
        self.paused = set()
        self._is_late = is_late
        self._is_ready = is_ready
        self._sequence_ids = {}  # by slot
        self._execute = harness.worker._execute
        harness.worker._execute = self

    def __call__(self, plan):
        result = self._execute(plan) if plan.slots else StepResult()
        self.paused -= set(plan.ended_sequence_ids)
        for admission in plan.admissions:
            self._sequence_ids.pop(admission.slot, None)
            if admission.logits_processing_id:
                self._sequence_ids[admission.slot] = admission.sequence_id
                self.paused.discard(admission.sequence_id)
        slots = [
            slot for slot, samples in zip(plan.slots, plan.should_sample, strict=True) if samples
        ]
        for index, sequence_id in enumerate(map(self._sequence_ids.get, slots)):
            if sequence_id is not None and (sequence_id in self.paused or self._is_late()):
                self.paused.add(sequence_id)
                result.token_ids[index] = GRAMMAR_PENDING
        result.ready_sequence_ids.extend(each for each in self.paused if self._is_ready())
        return result


def run_to_the_end(harness):
    for _ in range(2000):
        if not harness.engine.has_work:
            break
        harness.step()
    assert not harness.engine.has_work
    for submission in harness.submissions:
        if harness.endings[submission.id] == Ending.ENDING_LENGTH:
            assert harness.outputs[submission.id] == expected_output(submission)
    assert not harness.scheduler.grammar_waits
    assert harness.blocks.num_used_blocks == 0


def sent_ids(harness):
    return [each.id for plan in harness.worker.plans for each in plan.new_logits_processing]


def test_a_message_to_the_scheduler_has_one_copy():
    async def messages():
        link = SchedulerLink("127.0.0.1:1", Settings(model="none"), models=None)  # it never runs
        for _ in range(2):
            for name in "abab":
                link.submit(Submission(), processing(name))
            yield link._take_unsent()
        await link.close()

    async def ids():
        return [[each.id for each in message.logits_processing] async for message in messages()]

    assert asyncio.run(ids()) == [[b"a", b"b"]] * 2


def test_workers_get_one_copy_despite_preemption_and_drop_it_at_the_end():
    harness = Harness(num_blocks=6, slots=3)
    for seed in range(8):
        harness.add([seed], max_tokens=14, processing=processing("a"))
    run_to_the_end(harness)
    assert harness.scheduler.num_preemptions
    assert sent_ids(harness) == [b"a"]
    harness.add([1])
    run_to_the_end(harness)
    plans = harness.worker.plans
    assert [each for plan in plans for each in plan.dropped_logits_processing_ids] == [b"a"]
    assert sorted(each for plan in plans for each in plan.ended_sequence_ids) == [*range(8)]


@pytest.mark.parametrize("seed", range(5))
def test_pauses_and_cancellations_change_no_token(seed):
    rng = random.Random(seed)
    harness = Harness(num_blocks=16, slots=3, budget=8)
    LateMasks(harness, lambda: rng.random() < 0.3, lambda: rng.random() < 0.3)
    with patch.object(grammar_waits, "_MAX_BYTES_PER_TENANT", 1_500_000):
        for index in range(12):
            shared = [None, processing("a"), processing("b", 20_000), processing("c", 20_000)]
            fields = {"processing": rng.choice(shared), "is_suspect": index == 7}
            harness.add([index] * rng.randint(1, 9), max_tokens=9, **fields)
            harness.step()
            if index % 4 == 3:
                harness.cancel(rng.randrange(index))
        run_to_the_end(harness)
    assert set(harness.endings.values()) == {Ending.ENDING_LENGTH, "cancelled"}


def test_a_crash_while_a_suspect_is_paused_is_blamed_on_it():
    harness = Harness()
    LateMasks(harness, lambda: True, lambda: False)
    suspect = harness.add([1], processing=processing("a"), is_suspect=True)
    harness.add([2])
    for _ in range(3):
        harness.step()
    harness.record(harness.engine.fail_steps_in_flight())
    assert harness.endings == {suspect: Ending.ENDING_CRASHED_ALONE}


def test_a_tenants_large_grammars_wait_for_memory_and_nobody_elses_do():
    harness = Harness(slots=256, budget=256, num_blocks=256)
    for _ in range(100):
        harness.add([1], processing=processing("a", 1 << 20))
    other = harness.add([1], processing=processing("b", 1 << 20, tenant="other"))
    harness.step()
    # The compiled grammar takes just over 64 of the 96 MiB, and each sequence 1 MiB.
    assert [sequence.id for sequence in harness.scheduler.running] == [*range(31), other]
    run_to_the_end(harness)
    assert set(harness.endings.values()) == {Ending.ENDING_LENGTH}


def test_a_tenant_with_too_many_different_grammars_is_refused():
    harness = Harness(max_waiting=100)
    with patch.object(processing_table, "_MAX_BYTES_PER_TENANT", 2000):
        for name in "aba":
            harness.add([1], processing=processing(name, 1000))
        harness.add([1], processing=processing("c", tenant="other"))
        harness.add([1], processing=processing("d"), is_retry=True)
        refused = harness.add([1], processing=processing("e"))
        assert harness.endings == {refused: Ending.ENDING_QUEUE_FULL}
        run_to_the_end(harness)
        assert harness.add([1], processing=processing("e")) not in harness.endings


def test_paused_sequences_count_against_the_queues_limit():
    harness = Harness(max_waiting=2)
    LateMasks(harness, lambda: True, lambda: False)
    for _ in range(3):
        last = harness.add([1], processing=processing("a"))
        harness.step()
        harness.step()
    assert harness.endings == {last: Ending.ENDING_QUEUE_FULL}
