"""Compiles for real chips what real models launch, and for an H100 all that gpu-check launches."""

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
    *("embed", "add_rms_norm", "gated", "rotate_and_cache", "mask"),
    *("_list_work", "_attend", "_merge_splits", "_summarize", "_pick"),
    *("_shrink", "_expand", "_round_groups", "_multiply_int8"),
}
MATRIX_KERNELS = {"_attend", "_multiply_int8", "_shrink", "_expand"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("variants")


def python(folder, *arguments, env=None, **options):
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder / "cache")}
    own |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return run(sys.executable, *arguments, cwd=ROOT, env=os.environ | own | (env or {}), **options)


def production_variants(folder, chip):
    if not (path := folder / chip).exists():
        python(folder, "-m", "tests.gpu.production", chip, path)
    return set(path.read_text().splitlines())


def compiled(folder, chip, variants):
    """A report for each. The kernels must fit the chip."""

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
    reports = compiled(folder, chip, production_variants(folder, chip))
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["matrix"] or report["kernel"] not in MATRIX_KERNELS, report
        if chip == "sm_90":
            assert report["spills"] == 0, report
            is_prefill = report["kernel"] == "_attend" and not report["constants"]["IS_SHORT"]
            assert "wgmma" in report["matrix"] or not is_prefill, report


@pytest.fixture(scope="module")
def tested_variants(folder):
    """Those that gpu-check's tests launch, from a rehearsal of them."""
    paths = ROOT / "tests/gpu/in_workers", ROOT
    env = {"GPU_REHEARSAL": str(folder / "tested"), "PYTHONPATH": os.pathsep.join(map(str, paths))}

    def rehearse(arguments):
        python(folder, *arguments, "--timeout=900", env=env)  # a CPU needs longer

    with ThreadPoolExecutor() as threads:
        list(threads.map(rehearse, TESTS.values()))
    return set((folder / "tested").read_text().splitlines())


def test_gpu_check_tests_every_variant_that_real_models_launch(folder, tested_variants):
    assert production_variants(folder, "sm_90") - tested_variants == set()


def test_all_that_gpu_check_launches_compiles_for_an_h100(folder, tested_variants):
    python(folder, "-m", "tests.gpu.timed_variants", folder / "timed")
    timed_variants = set((folder / "timed").read_text().splitlines())
    reports = compiled(folder, "sm_90", tested_variants | timed_variants)
    attention = [report for report in reports if report["kernel"] == "_attend"]
    assert {report["dtype"] for report in attention} == {"*bf16", "*fp16", "*fp32"}
    assert {12, 80, 96} <= {report["constants"]["SIZE"] for report in attention}
