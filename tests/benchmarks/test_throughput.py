"""Runs `throughput` against a peer that needs no installation, and plots its results."""

import json
import sys

import pytest

from benchmarks.peers.servers import PORT, serve_peer
from benchmarks.support.summaries import ratio_and_interval
from tests.support.checkpoints import save_benchmark_checkpoint
from tests.support.local import ROOT, run


def run_benchmark(module, *flags):
    return run(sys.executable, "-m", f"benchmarks.{module}", *flags, cwd=ROOT)


@pytest.mark.slow
def test_throughput_runs_against_a_url_and_its_results_are_plotted(tmp_path):
    model = save_benchmark_checkpoint(tmp_path / "model")
    results = tmp_path / "results.json"
    chart = tmp_path / "chart.svg"

    with serve_peer(
        sys.executable, "-m", "benchmarks.peers.serve_transformers", PORT, model
    ) as peer:
        rounds = "--workloads", "single", "--rounds", 2, "--bits", 16, "--output", results
        other = "--peers", "--url", "theirs", peer.stream.url, peer.process.pid
        printed = run_benchmark("throughput", "--model", model, *rounds, *other)
    speeds = json.loads(results.read_text())["single"]["16"]
    num_rounds = {name: len(values) for name, values in speeds.items()}
    assert num_rounds == {"theirs": 2, "nanoserve": 2, "the limit": 2}
    assert ratio_and_interval(speeds["nanoserve"], speeds["theirs"]) in printed
    run_benchmark("chart", results, "--output", chart)
    assert ">theirs<" in chart.read_text()
