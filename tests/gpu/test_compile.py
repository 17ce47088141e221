"""Compiles the Triton kernels for real GPUs, without needing one.

The kernel variants that real models launch are compiled for every GPU in variants.py. Those that
`make gpu-check` launches are compiled for an H100. There are hundreds, most of which differ only in
a model's sizes, so `representatives` picks some that have every type, option and tile among them.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from benchmarks.gpu.check import TESTS
from tests.gpu.variants import CHIPS, MATRIX_KERNELS, representatives
from tests.support.local import ROOT, run

SECONDS_FOR_A_TEST = 1200
pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS_FOR_A_TEST)]

KERNELS = {
    *("embed", "add_rms_norm", "act_and_mul", "_rope_and_cache"),
    *("soft_cap", "apply_token_bitmask", "take_columns", "apply_gate", "clamped_swiglu"),
    *("convolve_sequences", "scan_tokens", "apply_gated_norm"),
    *("list_chunks", "convolve_chunks", "prepare_chunks", "scan_chunks"),
    *("_build_work_list", "attend_tiles", "merge_splits"),
    *("_summarize_chunks", "_sample_rows", "_shrink", "_expand"),
    *("quantized_matmul", "sum_splits", "quantize_activations"),
    *("gather_inputs", "_dequantize_rows"),
    *("_route", "_sort_pairs", "gather_expert_inputs", "grouped_matmul", "_sum_experts"),
    *("activate", "_add_embeddings", "_add_layer_norm", "_encoder_attention"),
    *("_pool", "_l2_normalize"),
}
PRODUCTS = "quantized_matmul", "grouped_matmul"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("variants")


def python(folder, *arguments, env=None, **options):
    """Runs Python in a process that sees no GPU, and in which Triton does not interpret."""
    overrides = {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(folder / "cache"),
        "TRITON_DISABLE_LINE_INFO": "1",  # Debug information only slows the compiler.
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    return run(sys.executable, *arguments, cwd=ROOT, env=os.environ | overrides, **options)


def in_parallel(function, items):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(function, items))


@pytest.fixture(scope="module")
def production_variants(folder):
    """Gives the variants that the models in production.py launch on a chip."""

    @cache
    def record(chip):
        python(folder, "-m", "tests.gpu.production", chip, folder / chip)
        return set((folder / chip).read_text().splitlines())

    return record


def compile_variants(folder, chip, variants):
    """Returns compile_for.py's report for each variant, and checks that each fits the GPU."""

    def compile_some(lines):
        output = python(folder, "-m", "tests.gpu.compile_for", chip, input="\n".join(lines))
        return [json.loads(line) for line in output.splitlines()]

    ordered = sorted(variants)
    halves = in_parallel(compile_some, [ordered[::2], ordered[1::2]])
    reports = halves[0] + halves[1]
    assert len(reports) == len(variants)
    for report in reports:
        assert report["shared"] <= CHIPS[chip].shared_bytes, report
        assert report["threads"] <= 1024, report
    return reports


def needs_wgmma(report):
    constants = report["constants"]
    if report["kernel"] == "attend_tiles":
        # Wider heads have tiles of fewer rows than wgmma takes.
        return not constants["IS_SHORT"] and constants["HEAD_SIZE"] <= 256
    return report["kernel"] in (*PRODUCTS, "prepare_chunks", "scan_chunks")


def variants_to_compile(production_variants, chip):
    variants = production_variants(chip)
    if chip == "sm_90":  # Any constant can make a kernel spill, which is checked only there.
        return variants
    if chip == "sm_80":  # sm_89 has the same instructions for attention, and less shared memory.
        attention = [each for each in production_variants("sm_89") if '"attend_tiles"' in each]
        return representatives(variants, compiled=attention)
    return representatives(variants)


@pytest.mark.parametrize(
    "chip", [pytest.param(chip, marks=[pytest.mark.sweep] * (chip != "sm_90")) for chip in CHIPS]
)
def test_real_models_compile_within_the_chips_limits(folder, production_variants, chip):
    reports = compile_variants(folder, chip, variants_to_compile(production_variants, chip))
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["matrix"] or report["kernel"] not in MATRIX_KERNELS, report
        if chip == "sm_90":
            assert report["spills"] == 0, report
            assert "wgmma" in report["matrix"] or not needs_wgmma(report), report
    operand_types = {"*bf16", "*i8", *["*fp8e4nv"] * CHIPS[chip].has_fp8}
    for kernel in PRODUCTS:
        assert {
            report["dtype"] for report in reports if report["kernel"] == kernel
        } == operand_types


@pytest.fixture(scope="module")
def tested_variants(folder):
    """The variants that gpu-check's tests launch, found by a rehearsal of those tests.

    test-serve is left out. It has no case that only a GPU's speed allows, so the interpreter has
    run it already, and it launches nothing that test-models does not.
    """

    def rehearse(part):
        # These override gpu-check's own options, which suit a GPU host. One process saves importing
        # torch twice, and on a slow CPU no time limit may be shorter than that of the outer test.
        options = "--numprocesses=0", f"--timeout={SECONDS_FOR_A_TEST}"
        python(folder, *TESTS[part], *options, env={"GPU_REHEARSAL": str(folder / "tested")})

    in_parallel(rehearse, TESTS.keys() - {"test-serve"})
    return set((folder / "tested").read_text().splitlines())


@pytest.mark.sweep
def test_gpu_check_tests_every_variant_that_real_models_launch(
    production_variants, tested_variants
):
    assert production_variants("sm_90") - tested_variants == set()


@pytest.mark.sweep
def test_what_gpu_check_launches_compiles_for_an_h100(folder, production_variants, tested_variants):
    python(folder, "-m", "tests.gpu.timed_variants", folder / "timed")
    timed_variants = set((folder / "timed").read_text().splitlines())
    others = representatives(tested_variants | timed_variants, production_variants("sm_90"))
    reports = compile_variants(folder, "sm_90", others)
    attention = [report for report in reports if report["kernel"] == "attend_tiles"]
    assert {report["dtype"] for report in attention} == {"*bf16", "*fp16", "*fp32"}
    assert {12, 80} <= {report["constants"]["HEAD_SIZE"] for report in attention}
