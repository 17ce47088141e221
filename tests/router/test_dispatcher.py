"""Tests what the dispatcher submits after crashes and drains, over links that only record it."""

import math
from unittest.mock import Mock

import pytest

from nanoserve import SamplingParams
from nanoserve.common.api.request import Request
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.router.call_record import CallRecord
from nanoserve.router.cluster.dispatcher import Dispatcher
from nanoserve.router.cluster.placement import Affinity
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.metrics import Metrics
from tests.support.local import text_pipeline

MODEL = Mock(fingerprint="fp")


class RecordingLink:
    """Stands in for a SchedulerLink, and keeps what it is sent."""

    def __init__(self, address, state="ready", max_seq_len=99):
        self.address = address
        self.state = state
        self.capabilities = Capabilities(max_seq_len=max_seq_len)
        self.model = MODEL
        self.load = None
        self.is_up = True
        self.num_streams = 0
        self.num_sequences = 0
        self.submissions = []
        self.cancellations = []
        self.submit = lambda submission, processing: self.submissions.append(submission)
        self.cancel = self.cancellations.append


@pytest.fixture(scope="module")
def pipeline(tiny_model):
    return text_pipeline(tiny_model)


def dispatcher_for(*links):
    models = Mock(current=MODEL, is_gone=lambda model: False)
    return Dispatcher(links, models, 60, Metrics().of("a model"), Recorder())


def call_for(pipeline, **sampling):
    call = ModelCall(CallRecord(0, math.inf, {}), MODEL, is_pinned=False)
    call.add(pipeline.prepare(Request([1, 2], SamplingParams(**sampling)), 99), Affinity())
    return call


def set_state(dispatcher, link, state):
    link.state = state
    dispatcher.on_link_change(link)


def test_choices_leave_a_draining_replica_once_another_is_ready(pipeline):
    old = RecordingLink("old")
    new = RecordingLink("new", state="down", max_seq_len=50)
    dispatcher = dispatcher_for(old, new)
    with dispatcher.running(call_for(pipeline, n=2)):
        assert [each.is_later_in_call for each in old.submissions] == [False, True]
        assert [each.HasField("same_prompt_as") for each in old.submissions] == [False, True]
        dispatcher.on_updates([Update(id=old.submissions[0].id, token_id=7, position=2)])
        set_state(dispatcher, old, "draining")
        assert old.num_streams == 2

        set_state(dispatcher, new, "ready")
        assert old.cancellations == [each.id for each in old.submissions]
        assert [each.token_ids for each in new.submissions] == [[1, 2, 7], [1, 2]]
        assert new.submissions[1].same_prompt_as == new.submissions[0].id
        assert {(each.is_retry, each.max_length) for each in old.submissions} == {(False, 99)}
        assert {(each.is_retry, each.max_length) for each in new.submissions} == {(True, 50)}
    assert new.cancellations == [each.id for each in new.submissions]
    assert dispatcher.num_streams == 0


def test_a_request_fails_only_after_it_has_crashed_twice_as_a_suspect(pipeline):
    link = RecordingLink("only")
    dispatcher = dispatcher_for(link)
    call = call_for(pipeline)
    with dispatcher.running(call):
        for _ in range(4):
            crash = Update(id=link.submissions[-1].id, ending=Ending.ENDING_CRASHED_ALONE)
            dispatcher.on_updates([crash])
            set_state(dispatcher, link, "down")
            set_state(dispatcher, link, "ready")
    assert [each.is_suspect for each in link.submissions] == [False, False, True, True]
    [piece] = call.requests[0].take()
    assert piece.error.reason == "CRASHES_WORKERS"


def test_a_token_at_the_wrong_position_starts_a_new_attempt(pipeline):
    link = RecordingLink("only")
    dispatcher = dispatcher_for(link)
    call = call_for(pipeline)
    with dispatcher.running(call):
        dispatcher.on_updates([Update(id=link.submissions[0].id, token_id=7, position=3)])
        first, second = link.submissions
        assert (link.cancellations, second.token_ids) == ([first.id], [1, 2])
        assert call.requests[0].take() == []


def test_a_call_lets_go_of_its_adapters_copy_when_it_ends(pipeline):
    call = call_for(pipeline)
    [request] = call.requests
    request.adapter_copy = copy = Mock()
    with dispatcher_for(RecordingLink("a")).running(call):
        assert request.adapter_copy is copy
    assert request.adapter_copy is None
