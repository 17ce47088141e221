"""Pauses every process of a service for longer than its time limits, and then lets them go on."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.support.servers import refusal, request, serve, status_of, wait_for

LIMITS = "--heartbeat-timeout", 2, "--step-timeout", 2, "--recovery-timeout", 3
PAUSE_SECONDS = 3.5
LONG = request("a", seed=5, max_tokens=1500, ignore_eos=True)
# It waits for a line, and then says how long that took.
TIMER = """
import select, sys
from nanoserve.common.cluster.awake_time import READ_INTERVAL_SECONDS, awake_time
start = awake_time()
print(flush=True)
while not select.select([sys.stdin], [], [], READ_INTERVAL_SECONDS / 5)[0]:
    awake_time()
print(awake_time() - start)
"""


def token_ids(messages):
    return [token for message in messages for token in message.delta.token_ids]


@contextmanager
def paused(processes):
    """They wake in the order given."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
            time.sleep(0.1)


def test_the_clock_counts_the_time_awake_and_little_of_a_pause():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TIMER], **pipes) as timer:
        timer.stdout.readline()
        start = time.monotonic()
        time.sleep(0.3)
        timer.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        timer.send_signal(signal.SIGCONT)
        counted = float(timer.communicate("\n")[0])
        assert 0.3 < counted < time.monotonic() - start - 0.5


@pytest.mark.slow
def test_processes_and_streams_go_on_after_a_pause_in_a_step_or_a_recovery(endless_model):
    with serve(endless_model, "--max-seq-len", 2048, *LIMITS) as server:
        expected = token_ids(server.stub.GenerateStream(LONG))
        processes = [server.process, *server.process.children()]

        for order in processes, processes[::-1]:
            call = server.stub.GenerateStream(LONG)
            first = next(call)
            with paused(order):
                time.sleep(PAUSE_SECONDS)
            assert token_ids([first, *call]) == expected
        assert "restarting" not in server.log
        assert " within " not in server.log  # the scheduler's deadline for a step

        # The stream has begun its `recovery_timeout` when this pause comes.
        call = server.stub.GenerateStream(LONG)
        next(call)
        scheduler = server.child("scheduler")
        with paused([server.process]):  # so that the scheduler is not restarted
            scheduler.kill()
            wait_for(lambda: not status_of(server).schedulers[0].HasField("load"))
            with paused([each for each in processes[1:] if each != scheduler]):
                time.sleep(PAUSE_SECONDS)
            assert status_of(server).open_streams == 1
            # Time for which the router is awake does count.
            assert "within 3 s" in refusal(list, call).details()
