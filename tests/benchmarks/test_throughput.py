"""The race's instruments, and a rehearsal without the peers that need installing."""

import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.limits import Limits, Work
from benchmarks.peers.servers import PORT, serving
from benchmarks.turns import ratio, seconds_in_turns
from nanoserve.bench.workloads import Shape
from tests.support.checkpoints import save_benchmark_checkpoint
from tests.support.local import ROOT
from tests.support.servers import wait_for


@pytest.fixture
def processes():
    started = [psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) for _ in "ab"]
    yield started
    for process in started:
        process.kill()
        process.wait()


def is_suspended(process):
    return process.status() == psutil.STATUS_STOPPED


def test_each_side_runs_while_the_other_is_suspended(processes):
    first, second = processes
    turns = []

    def run(own, other):
        for running, stopped in (own, other), (other, own), (own, other):
            wait_for(lambda r=running, s=stopped: is_suspended(s) and not is_suspended(r))
            turns.append(running)

    def until_the_first_is_done():
        wait_for(lambda: len(turns) == 3)

    seconds = seconds_in_turns(
        [(first, lambda: run(first, second)), (second, until_the_first_is_done)]
    )
    assert turns == [first, second, first]
    assert min(seconds) > 0
    wait_for(lambda: not any(map(is_suspended, processes)))


def test_a_failure_waits_for_no_other_side_and_leaves_nothing_suspended(processes):
    is_reported, outcomes = threading.Event(), []
    calls = lambda: outcomes.append(is_reported.wait(30)), lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        seconds_in_turns(list(zip(processes, calls, strict=True)))
    is_reported.set()
    wait_for(lambda: outcomes)
    assert outcomes == [True]
    wait_for(lambda: not any(map(is_suspended, processes)))


def test_a_ratio_has_its_confidence_interval():
    # The logs are 0, ln 2 and 2 ln 2, so the error is 4.30 ln 2 / sqrt 3.
    assert ratio([3, 10, 28], [3, 5, 7]) == "2.00 (0.36 to 11.18)"
    assert ratio([3], [2]) == "1.50"


def test_the_limit_is_the_time_of_the_products_and_the_reads():
    sizes = {"num_layers": 1, "head_size": 1, "num_heads": 2, "num_kv_heads": 1}
    head = {"vocab_size": 10, "hidden_size": 10, "tied_embeddings": True}
    config = SimpleNamespace(num_parameters=1100, **sizes, **head)
    workload = Shape(1, (3, 3), (3, 3)).draw(0)
    work = Work(config, 8, Limits(bandwidth=1, multiply_rates={16: 1, 8: 10}))
    assert work.prefill(workload) == (3 * 1000 + 100) / 10 + (1 + 2 + 3) * 4
    assert work.decode(workload) == 2 * 1100 + (4 + 5) * 4
    work = Work(config, 16, Limits(bandwidth=1e9, multiply_rates={16: 1}))
    assert work.decode(workload) == 2 * 1100 + (4 + 5) * 4  # now it is the products


@pytest.mark.slow
def test_the_race_runs_against_a_url_and_draws_its_chart(tmp_path):
    model = save_benchmark_checkpoint(tmp_path / "model")
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"

    def run(module, *flags):
        command = sys.executable, "-m", f"benchmarks.{module}", *map(str, flags)
        return subprocess.check_output(command, cwd=ROOT, text=True)

    script = ROOT / "benchmarks/peers/serve_transformers.py"
    with serving(sys.executable, script, PORT, model) as peer:
        rounds = "--workloads", "single", "--rounds", 2, "--bits", 16, "--output", results
        other = "--peers", "--url", "theirs", peer.stream.url, peer.process.pid
        printed = run("throughput", "--model", model, *rounds, *other)
    speeds = json.loads(results.read_text())["single"]["16"]
    assert {name: len(own) for name, own in speeds.items()} == dict.fromkeys(
        ["theirs", "nanoserve", "the limit"], 2
    )
    assert ratio(speeds["nanoserve"], speeds["theirs"]) in printed
    run("chart", results, "--output", chart)
    assert ">theirs<" in chart.read_text()
