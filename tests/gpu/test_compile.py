"""Compiles the Triton kernels for real GPUs, without needing one.

The kernel variants that real models launch are compiled for every GPU in variants.py. Those that
`make gpu-check` launches are compiled for an H100.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.gpu.check import TESTS
from tests.gpu.variants import CHIPS
from tests.support.local import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

KERNELS = {
    *("embed", "add_rms_norm", "act_and_mul", "rope_and_cache", "apply_token_bitmask"),
    *("_build_work_list", "_paged_attention", "_merge_splits"),
    *("_summarize_chunks", "_sample_rows"),
    *("_shrink", "_expand", "_quantize_activations", "_int8_matmul"),
}
# These kernels must compile to matrix instructions.
MATRIX_KERNELS = {"_paged_attention", "_int8_matmul", "_shrink", "_expand"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("variants")


def python(folder, *arguments, env=None, **options):
    """Runs Python in a process that sees no GPU, and in which Triton does not interpret."""
    overrides = {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(folder / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    return run(sys.executable, *arguments, cwd=ROOT, env=os.environ | overrides, **options)


def production_variants(folder, chip):
    """Returns the variants that the models in production.py launch on `chip`."""
    path = folder / chip
    if not path.exists():
        python(folder, "-m", "tests.gpu.production", chip, path)
    return set(path.read_text().splitlines())


def compile_variants(folder, chip, variants):
    """Returns compile_for.py's report for each variant, and checks that each fits the GPU."""

    def compile_some(lines):
        output = python(folder, "-m", "tests.gpu.compile_for", chip, input="\n".join(lines))
        return [json.loads(line) for line in output.splitlines()]

    ordered = sorted(variants)
    with ThreadPoolExecutor() as threads:
        halves = list(threads.map(compile_some, [ordered[::2], ordered[1::2]]))
    reports = halves[0] + halves[1]
    assert len(reports) == len(variants)
    for report in reports:
        assert report["shared"] <= CHIPS[chip].shared_bytes, report
        assert report["threads"] <= 1024, report
    return reports


@pytest.mark.parametrize("chip", CHIPS)
def test_real_models_compile_within_the_chips_limits(folder, chip):
    reports = compile_variants(folder, chip, production_variants(folder, chip))
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["matrix"] or report["kernel"] not in MATRIX_KERNELS, report
        if chip == "sm_90":
            assert report["spills"] == 0, report
            is_prefill = (
                report["kernel"] == "_paged_attention" and not report["constants"]["IS_SHORT"]
            )
            # Wider heads have tiles of fewer rows than wgmma takes.
            needs_wgmma = is_prefill and report["constants"]["HEAD_SIZE"] <= 256
            assert "wgmma" in report["matrix"] or not needs_wgmma, report


@pytest.fixture(scope="module")
def tested_variants(folder):
    """The variants that gpu-check's tests launch, found by a rehearsal of those tests."""
    paths = ROOT / "tests/gpu/in_workers", ROOT
    env = {"GPU_REHEARSAL": str(folder / "tested"), "PYTHONPATH": os.pathsep.join(map(str, paths))}

    def rehearse(arguments):
        python(folder, *arguments, "--timeout=900", env=env)  # A CPU is slower than a GPU.

    with ThreadPoolExecutor() as threads:
        list(threads.map(rehearse, TESTS.values()))
    return set((folder / "tested").read_text().splitlines())


def test_gpu_check_tests_every_variant_that_real_models_launch(folder, tested_variants):
    assert production_variants(folder, "sm_90") - tested_variants == set()


def test_all_that_gpu_check_launches_compiles_for_an_h100(folder, tested_variants):
    python(folder, "-m", "tests.gpu.timed_variants", folder / "timed")
    timed_variants = set((folder / "timed").read_text().splitlines())
    reports = compile_variants(folder, "sm_90", tested_variants | timed_variants)
    attention = [report for report in reports if report["kernel"] == "_paged_attention"]
    assert {report["dtype"] for report in attention} == {"*bf16", "*fp16", "*fp32"}
    assert {12, 80, 96, 512} <= {report["constants"]["HEAD_SIZE"] for report in attention}
