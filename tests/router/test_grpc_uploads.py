"""Tests that gRPC messages from slow networks wait for their turn, on a simulated clock."""

import asyncio
import selectors
from types import SimpleNamespace

import pytest

from nanoserve import NanoserveError
from nanoserve.router.api.grpc_uploads import GrpcUploads
from nanoserve.router.fair_budget import CallBuffers, buffer_budget


class SkippingSelector(selectors.SelectSelector):
    """Advances a clock where it would have waited."""

    now = 0

    def select(self, timeout=None):
        self.now += timeout
        return []


def together(*calls):
    async def main():
        return await asyncio.gather(*calls)

    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main())


@pytest.fixture
def upload():
    """Reads a message that takes `seconds` to arrive. Gives how that ended, and when."""
    uploads, budget = GrpcUploads(), buffer_budget()

    async def read(peer, seconds, key="team"):
        context = SimpleNamespace(peer=lambda: peer, read=lambda: asyncio.sleep(seconds, b"a"))
        buffers = CallBuffers(budget, key)
        try:
            outcome = await uploads.read(context, key, buffers)
        except NanoserveError as error:
            outcome = error.reason
        buffers.release()
        return outcome, asyncio.get_running_loop().time()

    return read


def test_more_slow_messages_than_a_key_has_room_for_all_arrive(upload):
    ends = together(*(upload(peer, 1) for peer in range(100)))
    assert {outcome for outcome, _ in ends} == {b"a"}


def test_the_wait_behind_other_messages_does_not_count_as_uploading(upload):
    ends = together(*(upload("one", 5) for _ in range(100)))
    assert {outcome for outcome, _ in ends} == {b"a"}


def test_stalled_messages_are_refused_and_hold_up_no_other_key(upload):
    *stalled, polite = together(*(upload(peer, 999) for peer in range(40)), upload(0, 1, "other"))
    refused_at = [time for outcome, time in stalled if outcome == "OVERLOADED"]
    assert len(refused_at) == 40 - 12
    assert max(refused_at) < 4
    assert polite == (b"a", pytest.approx(1))
