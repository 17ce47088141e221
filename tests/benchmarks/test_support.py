"""Tests the benchmarks' instruments: timing in turns, the A/B runner, ratios and the roofline."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.support import turns
from benchmarks.support.comparison import Side, compare
from benchmarks.support.limits import MachineLimits, Roofline
from benchmarks.support.summaries import ratio_and_interval
from benchmarks.support.turns import TimedCall, seconds_in_turns
from nanoserve.bench.workloads import Shape
from nanoserve.worker.models.cache_specs import AttentionSpec, StateSpec
from tests.support.servers import wait_for


@pytest.fixture
def processes():
    command = [sys.executable, "-c", "input()"]
    started = [psutil.Popen(command, stdin=subprocess.PIPE) for _ in range(2)]
    yield started
    for process in started:
        process.kill()
        process.wait()


def is_suspended(process):
    return process.status() == psutil.STATUS_STOPPED


def test_each_side_runs_while_the_other_is_suspended(processes):
    first, second = processes
    order = []

    def wait_for_turn(running, stopped):
        wait_for(lambda: is_suspended(stopped) and not is_suspended(running))
        order.append(running)

    def watch_three_turns():
        wait_for_turn(first, second)
        wait_for_turn(second, first)
        wait_for_turn(first, second)

    def wait_until_the_first_is_done():
        wait_for(lambda: len(order) == 3)

    seconds = seconds_in_turns(
        [TimedCall(first, watch_three_turns), TimedCall(second, wait_until_the_first_is_done)]
    )
    assert order == [first, second, first]
    assert min(seconds) > 0
    wait_for(lambda: not any(map(is_suspended, processes)))


def test_a_side_without_a_process_runs_first_while_the_others_are_suspended(processes):
    order = []

    def run_whole():
        wait_for(lambda: is_suspended(processes[0]))
        order.append("whole")

    in_turns = TimedCall(processes[0], lambda: order.append("in turns"))
    seconds_in_turns([in_turns, TimedCall(None, run_whole)])
    assert order == ["whole", "in turns"]


def test_a_failure_waits_for_no_other_side_and_leaves_nothing_suspended(processes):
    is_reported = threading.Event()
    outcomes = []
    slow = TimedCall(processes[0], lambda: outcomes.append(is_reported.wait(30)))
    failing = TimedCall(processes[1], lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        seconds_in_turns([slow, failing])
    is_reported.set()
    wait_for(lambda: outcomes)
    assert outcomes == [True]
    wait_for(lambda: not any(map(is_suspended, processes)))


def test_a_comparison_divides_by_the_baseline_and_does_not_time_preparation(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds):
        def run(num_tokens):
            clock.now += seconds
            return num_tokens

        return run

    sides = [Side("fast", taking(1), "slow", prepare=taking(100)), Side("slow", taking(2))]
    assert compare("title", sides, [10, 30]) == {"fast": [10, 30], "slow": [5, 15]}
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  fast  20.0 (10.0 to 30.0) tokens/s; 2.000 (2.000 to 2.000) times slow",
        "  slow  10.0 (5.0 to 15.0) tokens/s",
    ]


def test_a_ratio_has_its_confidence_interval():
    # The logs are 0, ln 2 and 2 ln 2, so the margin is 4.30 ln 2 / sqrt 3.
    assert ratio_and_interval([3, 10, 28], [3, 5, 7]) == "2.00 (0.36 to 11.18)"
    assert ratio_and_interval([3], [2]) == "1.50"


def test_the_roofline_is_the_time_of_the_products_and_the_reads():
    """The LM head has 100 weights and the layers have 1,000, of which the last MLP has 60."""
    sizes = {"products_per_key": 4, "cache_specs": lambda: [AttentionSpec(1, 1), StateSpec(5, 3)]}
    head = {"vocab_size": 10, "hidden_size": 10, "tied_embeddings": True}
    config = SimpleNamespace(
        num_parameters=1100, intermediate_size=2, experts=None, **sizes, **head
    )
    workload = Shape(1, (3, 3), (3, 3)).make_workload(0)
    memory_bound = Roofline(config, 8, MachineLimits(bandwidth=1, multiply_rates={16: 1, 8: 10}))
    assert memory_bound.prefill_seconds(workload) == (3 * 940 + 60 + 100) / 10 + (1 + 2 + 3) * 4
    assert memory_bound.decode_seconds(workload) == 2 * (1100 + 5 * 3 * 4) + (4 + 5) * 4
    compute_bound = Roofline(config, 16, MachineLimits(bandwidth=1e9, multiply_rates={16: 1}))
    assert compute_bound.decode_seconds(workload) == 2 * 1100 + (4 + 5) * 4


def test_the_roofline_counts_only_the_experts_that_tokens_go_to():
    """The experts have 1,200 weights, the LM head has 100, and the rest of the model has 50."""
    experts = SimpleNamespace(
        count=4, per_token=1, intermediate_size=10, shared_size=0, layers=(0,)
    )
    no_attention = {"products_per_key": 0, "cache_specs": list}
    head = {"vocab_size": 10, "hidden_size": 10, "tied_embeddings": True}
    mlp = {"num_layers": 1, "intermediate_size": 7, "experts": experts}
    config = SimpleNamespace(num_parameters=1350, **mlp, **no_attention, **head)
    roofline = Roofline(config, 8, MachineLimits(bandwidth=1, multiply_rates={16: 10, 8: 10}))
    one, two = (Shape(requests, (3, 3), (2, 2)).make_workload(0) for requests in (1, 2))
    assert roofline.prefill_seconds(one) == (3 * 50 + 300 + 100) / 10
    assert roofline.decode_seconds(one) == 50 + 300 + 100
    # The second token goes to another expert three times in four.
    assert roofline.decode_seconds(two) == 50 + 1.75 * 300 + 100
