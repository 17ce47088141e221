"""Tests gpu-check's runner, and runs its benchmarks at a tiny size, without needing a GPU."""

import math
import os
import sys
from pathlib import Path

import psutil
import pytest
import transformers

from benchmarks.gpu import check, experts, hybrids, kernels, linear, models, peer, timing
from benchmarks.gpu.check import CheckRunner, CheckStage
from benchmarks.support.models import CONFIGS, model_config
from nanoserve.bench.workloads import SHAPES, Job
from nanoserve.kernels.gpu.backend import TritonKernels
from tests.gpu.target import DEVICE, HALF, SETTINGS
from tests.support.local import ROOT
from tests.support.servers import is_gone, run_cli, wait_for

HANGS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid, flush=True)
time.sleep(100)
"""


def test_a_part_that_fails_or_hangs_does_not_affect_the_others(tmp_path):
    path = tmp_path / "report"
    stages = [
        CheckStage({"fails": ["-c", "raise SystemExit('the cause')"], "hangs": ["-c", HANGS]}, 3),
        CheckStage({"reads": ["-c", f"print('the cause' in open({str(path)!r}).read())"]}, 100),
    ]
    with path.open("w") as report:
        fails, hangs, reads = CheckRunner(report, os.environ).run(stages, seconds=103)
    assert [fails.status, hangs.status, reads.status] == ["FAILED", "TIMED OUT", "passed"]
    assert reads.lines == ["True"], "the report must be written as the check goes"
    assert "[fails] the cause\n" in path.read_text()
    grandchild = int(hangs.lines[0])
    wait_for(lambda: not psutil.pid_exists(grandchild) or is_gone(psutil.Process(grandchild)), 10)


@pytest.mark.slow
def test_a_failure_is_printed_before_the_tests_end(tmp_path):
    tests = "def test_first(): assert 1 + 1 == 3\ndef test_second(): __import__('time').sleep(100)"
    (tmp_path / "test_two.py").write_text(tests)
    arguments = *check.pytest_arguments(0), str(tmp_path)
    with (tmp_path / "report").open("w") as report:
        outcome = CheckRunner(report, os.environ).run_part("tests", [*arguments, "--timeout=1"], 60)
    printed = "\n".join(outcome.lines)
    assert printed.index("assert (1 + 1) == 3") < printed.index("test_second")
    assert outcome.status == "FAILED"


def test_measurements_continue_after_one_fails():
    done = []

    def measure(divisors):
        with timing.FailureCollector() as failures:
            for divisor in divisors:
                with failures.attempt(f"by {divisor}"):
                    done.append(6 // divisor)

    with pytest.raises(SystemExit, match="FAILED: by 0"):
        measure([0, 2])
    assert done == [3]


def test_each_part_can_run_alone_and_all_fit_ten_minutes():
    names = [name for stage in check.STAGES for name in stage.parts]
    for name in names:
        assert [list(stage.parts) for stage in check.choose(check.STAGES, [name])] == [[name]]
    assert check.choose(check.STAGES, []) == check.STAGES
    assert sum(stage.seconds for stage in check.STAGES) <= check._TOTAL_SECONDS < 580


def test_the_command_line_runs_from_a_checkout_that_is_not_installed():
    command = [sys.executable, "-S", "-m", "nanoserve"]  # -S leaves out all that is installed
    result = run_cli("worker", "--help", command=command, env={"PYTHONPATH": str(ROOT / "src")})
    assert (result.returncode, result.stderr) == (0, "")


def test_without_a_gpu_it_says_so(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.check"]
    options = {"command": command, "cwd": ROOT, "env": {"CUDA_VISIBLE_DEVICES": ""}}
    result = run_cli("--report", tmp_path / "report", **options)
    assert (result.returncode, "sees no GPU" in result.stdout) == (1, True)
    assert "there is no part kernel" in run_cli("kernel", **options).stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_timed_line_is_reported(tiny_model, capsys):
    triton = TritonKernels(DEVICE, HALF)
    model = Path(tiny_model)
    cases = kernels.KernelCases(triton, model_config(model), sequences=4, length=32)
    bandwidth = timing.copy_bandwidth(triton, size=1024)
    kernels.report(triton, cases, bandwidth, repeats=1)
    lines = capsys.readouterr().out.splitlines()
    words = "SDPA", "TFLOP/s", "goal 85%", "top-k and top-p", "LoRA", "FP8 cache"
    assert [sum(word in line for line in lines) for word in words] == [5, 3, 2, 2, 2, 1]

    linear.report_layer(triton, outputs=16, inputs=272, row_counts=[1], copies=1)
    baseline, *quantized = capsys.readouterr().out.splitlines()
    assert baseline.endswith(" 1.0x")
    assert [line.split()[0] for line in quantized] == ["int8", "FP8", "AWQ", "Q4_K"]

    runs = [models.GpuRun("run", [Job([1], 2), Job([2, 3], 3)], speed_goal=1e9)]
    settings = {name: SETTINGS[name] for name in SETTINGS.keys() - {"max_num_seqs"}}
    models.report(model, runs, bandwidth, **settings)
    assert capsys.readouterr().out.endswith("of the ceiling; goal 1000000000: MISSED\n")

    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    peer.report(peer.load(model, DEVICE, HALF), runs, batching)
    assert capsys.readouterr().out.endswith(" tokens/s\n"), "it must give every token"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_are_timed_in_each_form_and_a_wrong_result_fails(half, capsys, monkeypatch):
    monkeypatch.setattr(experts, "_ROUTINGS_IN_ROTATION", 1)
    monkeypatch.setattr(experts, "_MAX_MEMORY_BOUND_TOKENS", 1)
    layer = experts.ExpertLayer(experts=2, per_token=1, hidden_size=32, inner_size=16)
    experts.report_layer(half, layer, token_counts=[1, 2])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["16", "int8", "FP8", "AWQ", "Q4_K"]
    assert all("GB/s" in line and "TFLOP/s" in line for line in lines)

    monkeypatch.setattr(half, "experts", lambda x, *_: x * math.nan)
    with pytest.raises(ValueError, match="differ from linear layers in 16 bits, int8, FP8"):
        experts.report_layer(half, layer, token_counts=[1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_layers_of_hybrid_models_are_timed(half, capsys, monkeypatch):
    monkeypatch.setattr(experts, "_ROUTINGS_IN_ROTATION", 1)
    delta_net = hybrids.DeltaNetCases(half, key_heads=1, head_size=8, sequences=4, length=34)
    cases = [*delta_net, *hybrids.wide_head_cases(half, sequences=1, length=16)]
    kernels.report(half, cases, bandwidth=1e9, repeats=1)
    layer = experts.ExpertLayer(experts=2, per_token=1, hidden_size=32, inner_size=32)
    hybrids.report_experts(half, layer, token_counts=[1])
    lines = capsys.readouterr().out.splitlines()
    words = "delta net", "heads of 512", "MXFP4"
    assert [sum(word in line and " us" in line for line in lines) for word in words] == [5, 2, 1]


def test_the_ceiling_at_three_terabytes_a_second():
    config = model_config(CONFIGS / "qwen3-0.6b")
    jobs = SHAPES["gpu"].make_workload(0).jobs
    assert models.ceiling(config, jobs, 3e12) == pytest.approx(25_000, rel=0.1)
