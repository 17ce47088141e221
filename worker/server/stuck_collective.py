"""Ends a worker that NCCL holds in a collective with a dead rank.

NCCL's kernels wait for their peers without a limit. Mostly the host is not waiting for them, so it
hears that the epoch is over and aborts the group. But it does wait in a step with a grammar or a
draft model, when an adapter loads, and while it warms up. Another thread cannot safely abort the
group then, because the abort waits for the CUDA graphs that the main thread is using. So the
process exits, and is started again while the dead rank is.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.worker.server.scheduler_connection import SchedulerConnection


@contextmanager
def exiting_if_stuck(
    link: SchedulerConnection, heartbeat: Heartbeat, seconds: float
) -> Iterator[None]:
    """Once the epoch is over, the block has `seconds` to end."""
    has_left = threading.Event()

    def watch() -> None:
        while not has_left.wait(seconds / 5):
            if link.is_epoch_over() and heartbeat.time_left > seconds:
                heartbeat.allow(seconds, "a collective of an epoch that is over")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_left.set()
        watcher.join()
