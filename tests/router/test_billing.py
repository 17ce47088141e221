"""Tests what is counted and charged for a key, over links that only record what they are sent."""

import asyncio
import math
from unittest.mock import Mock

import pytest

from nanoserve import SamplingParams
from nanoserve.common.api.request import ChoiceSoFar, Request
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import Reason
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.inference_pb2 import GenerateRequest
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.router import pooling_call
from nanoserve.router.call_record import CallRecord
from nanoserve.router.cluster import dispatcher
from nanoserve.router.cluster.dispatcher import Dispatcher
from nanoserve.router.cluster.placement import Affinity
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.keys.keys_file import KeyEntry
from nanoserve.router.keys.receipts import Receipt, receipt_secret
from nanoserve.router.keys.tenant import Tenant
from nanoserve.router.metrics import Metrics
from nanoserve.router.refusal_log import RefusalLog
from tests.router.test_dispatcher import MODEL, RecordingLink, set_state
from tests.support.local import text_pipeline
from tests.support.servers import parse_metrics

RATE = 60  # a token a second


class Bench:
    """A dispatcher with one replica, and one key whose clock stands still."""

    def __init__(self, pipeline):
        self.now = 0
        self.tenant = Tenant(KeyEntry("team", weight=2, tokens_per_minute=RATE), lambda: self.now)
        self.link = RecordingLink("only", max_seq_len=999)
        self.link.capabilities.block_size = 16
        self.metrics = Metrics()
        models = Mock(current=MODEL, is_gone=lambda model: False)
        self.dispatcher = Dispatcher([self.link], models, 60, self.metrics.of("m"), Recorder())
        self._pipeline = pipeline

    def call(self, num_prompt_tokens, resumed=(), **sampling):
        call = ModelCall(CallRecord(0, math.inf, tenant=self.tenant), MODEL, is_pinned=False)
        params = SamplingParams(seed=1, ignore_eos=True, **sampling)
        request = Request([5] * num_prompt_tokens, params, resumed=resumed)
        call.add(self._pipeline.prepare(request, 999), Affinity())
        return call

    def update(self, index=-1, **fields):
        self.dispatcher.on_updates([Update(id=self.link.submissions[index].id, **fields)])

    def counted(self):
        sums = parse_metrics(self.metrics.render().decode())
        kinds = "prompt", "cached", "output"
        return [sums[f'nanoserve_{kind}_tokens_total{{key="team"}}'] for kind in kinds]

    def charged(self):
        return self.tenant.token_limit._used


@pytest.fixture(scope="module")
def pipeline(tiny_model):
    return text_pipeline(tiny_model)


@pytest.fixture
def bench(pipeline):
    return Bench(pipeline)


def test_unread_output_is_charged_at_once_and_a_shared_prompt_once(bench):
    with bench.dispatcher.running(bench.call(40, n=2)):
        share = bench.link.submissions[0].share
        assert (share.tenant, share.weight) == ("team", 2)
        bench.update(0, token_id=7, position=40, num_cached_tokens=16)
        bench.update(1, token_id=7, position=40, num_cached_tokens=32)
        bench.update(1, token_id=7, position=41)
        assert (bench.counted(), bench.charged()) == ([40, 16, 3], 43)


def test_a_stream_that_the_router_resubmits_is_billed_once(bench):
    def crash():
        set_state(bench.dispatcher, bench.link, "down")
        set_state(bench.dispatcher, bench.link, "ready")

    with bench.dispatcher.running(bench.call(40)):
        bench.update(position=32)
        crash()
        bench.update(position=16)
        bench.update(token_id=7, position=40)
        crash()
        bench.update(position=32, num_cached_tokens=16)
        bench.update(token_id=7, position=41, num_cached_tokens=16)
    assert (bench.counted(), bench.charged()) == ([40, 0, 2], 42)


@pytest.mark.parametrize(
    ("ending", "counted", "charged"),
    [
        (None, 32, 50),
        (Ending.ENDING_TIMEOUT, 32, 50),
        (Ending.ENDING_BAD_ADAPTER, 32, 32),
        (Ending.ENDING_GRAMMAR_FAILED, 50, 50),
    ],
)
def test_a_call_that_ends_in_its_prompt_counts_what_was_computed(bench, ending, counted, charged):
    call = bench.call(50)
    with bench.dispatcher.running(call):
        bench.update(position=32, num_cached_tokens=16, queue_seconds=2, num_preemptions=1)
        if ending:
            bench.update(ending=ending)
    assert (bench.counted(), bench.charged()) == ([counted, 16, 0], charged)
    assert (call.record.queue_seconds, call.record.num_preemptions) == (2, 1)


def test_a_call_that_is_shed_costs_nothing(bench):
    with bench.dispatcher.running(bench.call(50)):
        bench.update(ending=Ending.ENDING_QUEUE_FULL)
    assert (bench.counted(), bench.charged()) == ([0, 0, 0], 0)


@pytest.mark.parametrize(
    ("is_paid", "num_cached", "counted"),
    [
        (True, 0, [0, 0, 1]),
        (False, 48, [2, 0, 1]),  # the cache shows that the stream ran
        (False, 32, [50, 32, 1]),  # a known prompt, and fresh text dressed as its answer
        (False, 0, [50, 0, 1]),
    ],
)
def test_a_resume_pays_for_what_nothing_vouches_for(bench, is_paid, num_cached, counted):
    call = bench.call(20, resumed=[ChoiceSoFar([7] * 30)])
    call.is_paid = is_paid
    with bench.dispatcher.running(call):
        bench.update(token_id=7, position=50, num_cached_tokens=num_cached)
    assert (bench.counted(), bench.charged()) == (counted, counted[0] + 1)
    assert call.requests[0].usage.cached_tokens == min(num_cached, 20)


def test_streams_far_past_their_rate_pause_and_then_go_on_at_that_rate(bench):
    call = bench.call(500, n=2)  # the prompt alone is far past the rate, and pauses nothing
    positions = [500, 500]

    def generate():
        """Runs steps until the streams leave the replica, and returns their number."""
        num_steps = 0
        while bench.link.num_streams:
            ids = [each.id for each in bench.link.submissions[-2:]]
            updates = [Update(id=ids[i], token_id=7, position=positions[i]) for i in range(2)]
            bench.dispatcher.on_updates(updates)
            positions[:] = [position + 1 for position in positions]
            num_steps += 1
        return num_steps

    with bench.dispatcher.running(call):
        assert generate() == RATE  # a minute's quota, and a minute's debt
        for _ in range(120):
            bench.now += 1
            bench.dispatcher.tick()
            generate()
        assert 2 * RATE + 108 <= bench.counted()[2] <= 2 * RATE + 122
        assert bench.link.submissions[-1].is_retry
        assert bench.dispatcher.num_streams == 2
    assert bench.dispatcher.num_streams == 0
    assert call.record.paused_seconds > 0


def test_a_pause_is_no_gap_in_the_latency_metrics(bench, monkeypatch):
    monkeypatch.setattr(dispatcher, "time", Mock(monotonic=lambda: bench.now))
    with bench.dispatcher.running(bench.call(5)):
        bench.tenant.spend_output(2 * RATE)
        bench.update(token_id=7, position=5)
        bench.now += 30
        bench.dispatcher.tick()
        bench.now += 1
        bench.update(token_id=7, position=6)
    assert parse_metrics(bench.metrics.render().decode())["nanoserve_inter_token_seconds_sum"] == 1


def test_a_pooling_call_waits_between_batches_only_while_it_is_a_minute_in_debt(bench, monkeypatch):
    async def sleep(seconds):
        bench.now += seconds

    monkeypatch.setattr(pooling_call.asyncio, "sleep", sleep)
    caller = Mock(tenant=bench.tenant, record=CallRecord(0, math.inf))
    for num_tokens, waited in (2 * RATE - 1, 0), (25, 25):
        bench.tenant.token_limit.spend(num_tokens)
        asyncio.run(pooling_call._pause_for_rate(caller))
        assert caller.record.paused_seconds == bench.now == waited


def test_a_receipt_vouches_for_one_keys_request_and_exactly_its_ids():
    first = GenerateRequest(prompt="a", sampling={"n": 3})
    stream = Receipt(b"secret", "team", first, seed=9)
    for index, token_ids in (1, [4]), (0, [1, 2]), (2, []), (1, [5]):
        receipt = stream.add(index, token_ids)

    def is_paid(ids=([1, 2], [4, 5], []), secret=b"secret", key="team", seed=9, **changes):
        fields = {"prompt": "a", "sampling": {"n": 3, "seed": seed}, "resume_receipt": receipt}
        fields["resume_choices"] = [{"token_ids": each} for each in ids]
        request = GenerateRequest(request_id="r", fingerprint="fp", **fields | changes)
        return Receipt(secret, key, request, seed).is_paid

    assert is_paid()
    for ids in ([1, 2, 3], [4, 5], []), ([4, 5], [1, 2], []), ([1, 2], [4, 5], [6]):
        assert not is_paid(ids)
    assert not is_paid(([], [], []), resume_receipt=bytes(12))
    assert not is_paid(([8], [8], []), resume_receipt=bytes(12))
    for change in {"secret": b"x"}, {"key": "x"}, {"seed": 8}, {"prompt": "b"}, {"cache_salt": "x"}:
        assert not is_paid(**change)


def test_routers_share_a_receipt_secret_and_start_without_a_home(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "nanoserve")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    keyed = Settings(model="m", cluster_key="k" * 32)
    assert receipt_secret(keyed) == receipt_secret(keyed)
    assert not any(tmp_path.iterdir())

    keyless = Settings(model="m", trust_network=True)
    assert receipt_secret(keyless) == receipt_secret(keyless) != receipt_secret(keyed)
    (tmp_path / "file").touch()
    for folder in tmp_path / "file", "~no-such-user":
        monkeypatch.setenv("XDG_STATE_HOME", str(folder))
        assert receipt_secret(keyless) != receipt_secret(keyless)
    assert "may be charged again" in caplog.text


def test_a_flood_of_refusals_gets_one_line_and_hides_no_other_keys(caplog):
    caplog.set_level("INFO", "nanoserve")
    refusals = RefusalLog()
    assert sum(refusals.allows("flood", Reason.RATE_LIMITED) for _ in range(5000)) == 100
    assert refusals.allows("polite", Reason.RATE_LIMITED)
    refusals.flush()
    expected = {"key": "flood", "reason": "RATE_LIMITED", "calls": 4900}
    assert [record.fields for record in caplog.records] == [expected]
    assert refusals.allows("flood", Reason.RATE_LIMITED)


@pytest.mark.parametrize(
    ("reason", "outcome"),
    [
        (Reason.RATE_LIMITED, "limited"),
        (Reason.OVERLOADED, "limited"),
        (Reason.REQUEST_TOO_LARGE, "rejected"),
        (Reason.INVALID_FIELD, "rejected"),
        (Reason.UNAVAILABLE, "failed"),
    ],
)
def test_a_keys_outcome_says_whose_fault_it_was(reason, outcome):
    metrics = Metrics()
    metrics.count_outcome("", "generate", reason.status, reason, "team")
    assert f'key_requests_total{{key="team",outcome="{outcome}"}} 1.0' in metrics.render().decode()
