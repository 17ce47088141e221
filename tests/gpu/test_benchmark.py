"""Rehearses the GPU benchmark at a tiny size, so that it works when a GPU comes."""

from pathlib import Path

import pytest

from benchmarks import gpu
from nanoserve.bench.workloads import SHAPES, Job
from nanoserve.common.checkpoint import Checkpoint
from nanoserve.common.model_registry import load_config
from nanoserve.kernels.gpu.backend import TritonKernels
from tests.gpu.target import DEVICE, HALF, SETTINGS, slow_without_gpu


@slow_without_gpu
def test_every_line_is_reported(tiny_model, capsys):
    kernels = TritonKernels(DEVICE, HALF)
    cases = gpu.kernel_cases(kernels, load_config(Checkpoint(tiny_model)), HALF, 1, 16)
    bandwidth = gpu.report_kernels(kernels, cases, copy_bytes=1024, repeats=1)
    gpu.report_model(
        Path(tiny_model),
        {"run": [Job([1], 2)]},
        bandwidth,
        enforce_eager=True,
        **SETTINGS | {"max_num_seqs": 1},
    )
    lines = capsys.readouterr().out.splitlines()
    assert ["GB/s" in line for line in lines] == [True] * 8 + [False]
    assert "of the ceiling" in lines[-1]


def test_the_ceiling_at_three_terabytes_a_second():
    config = load_config(Checkpoint(str(gpu.CONFIGS / "qwen3-0.6b")))
    assert gpu.ceiling(config, SHAPES["gpu"].draw(0).jobs, 3e12) == pytest.approx(25_000, rel=0.1)
