"""Builds the kernels for Arm and with clang, runs them under QEMU, and reads their inner loops."""

import os
import re
import shutil
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks.inner_loops import read_inner_loops
from nanoserve.kernels.layer_types import AttentionHeads
from tests.kernels import test_cpu_kernels as checks
from tests.kernels import test_delta_net as delta_net_checks
from tests.kernels import test_encoder as encoder_checks
from tests.kernels import test_experts as expert_checks
from tests.kernels import test_quantized as quantized_checks
from tests.kernels import test_sampling as sampling_checks
from tests.kernels.emulator import EmulatedLibrary, build_server
from tests.support.local import ROOT, run

X86_BUILDS = "avx512_bf16", "avx512", "avx_vnni", "avx2", "portable"


def build(compiler, processor, folder, **more_settings):
    settings = {
        "CXX_COMPILER": compiler,
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": processor,
        "BUILD_TYPE": "Release",
        "CXX_FLAGS": "-Werror",
        **more_settings,
    }
    run("cmake", "-S", ROOT, "-B", folder, *(f"-DCMAKE_{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", folder, "--parallel", os.cpu_count())
    build_server(compiler, folder)
    return folder


@pytest.fixture(scope="module")
def arm_builds(tmp_path_factory):
    return build("aarch64-linux-gnu-g++", "aarch64", tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="module")
def clang_builds(tmp_path_factory):
    # These builds are only checked for their results, and -O1 compiles much faster.
    return build("clang++", "x86_64", tmp_path_factory.mktemp("clang"), CXX_FLAGS_RELEASE="-O1")


@pytest.fixture(scope="module")
def installed_builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    for name in X86_BUILDS:
        shutil.copy(find_spec(f"nanoserve._kernels_{name}").origin, folder)
    build_server("c++", folder)
    return folder


def arm(processor):
    return "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor


def x86(processor):
    return "qemu-x86_64", "-cpu", f"{processor},check=off"


def check_kernels(emulator, folder, name):
    """Runs a case of each of the kernels' tests that depends on a trait of the instruction set."""
    with ExitStack() as stack:

        @cache
        def with_threads(num_threads):
            library = stack.enter_context(EmulatedLibrary(emulator, folder, name, num_threads))
            return library.as_kernels(name)

        torch.manual_seed(0)
        kernels = with_threads(3)
        checks.test_int8_linear_and_embed(kernels, (100, 257, 96))
        checks.test_int8_quantization_error_is_local_and_never_saturates(kernels)
        for form in "Q4_K", "Q5_1", "Q6_K", "IQ4_XS", "NVFP4", "8 bits by 16", "FP8 by 128":
            quantized_checks.check_values(kernels, form, 33, 300)
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            checks.test_linear(kernels, dtype, 33, 31)
            checks.test_embed_reads_the_packed_matrix_exactly(kernels, dtype)
            checks.test_add_lora(kernels, dtype)
        for dtype in torch.bfloat16, torch.float16:
            checks.test_the_cache_rounds_as_torch_does(kernels, dtype)
        for dtype in torch.bfloat16, torch.float16, torch.int8:
            checks.test_linear_is_the_same_on_any_number_of_threads(kernels, with_threads, dtype)
            checks.test_a_fused_gate_has_the_bits_of_act_and_mul(kernels, dtype, "silu", 21)
            checks.test_attention(kernels, dtype, AttentionHeads(2, 1, 16), 40, qk_norm=True)
            checks.test_a_bad_value_harms_neither_earlier_tokens_nor_a_reused_block(
                kernels, dtype, torch.inf
            )
        checks.test_attention_follows_its_description(kernels, with_threads, "everything, causal")
        for router in "softmax", "groups":
            expert_checks.test_route(kernels, with_threads, router)
            expert_checks.test_logits_that_are_not_finite_give_distinct_ids_in_range(
                kernels, router
            )
        expert_checks.test_experts_have_the_bits_of_linear_on_each_expert(kernels, "mixed")
        expert_checks.test_experts_equal_the_reference(kernels, "silu", "gated")
        delta_net_checks.test_results_and_states_equal_the_reference(kernels, (3, 3, 16, 155, 2))
        delta_net_checks.test_a_sequence_resumes_from_each_of_several_targets(
            kernels, (1, 2, 8, 36)
        )
        encoder_checks.test_an_activation_is_as_exact_as_float32(kernels, "gelu")
        encoder_checks.test_add_layer_norm(kernels, 21)
        encoder_checks.test_encoder_attention(kernels, with_threads, 13, 7)
        encoder_checks.test_pool(kernels, "max")
        checks.test_take_columns(kernels)
        checks.test_soft_cap(kernels, 5001)
        checks.test_apply_token_bitmask(kernels, 1001)
        sampling_checks.test_top_k_and_top_p_agree_with_a_sort_on_awkward_rows(kernels, 50, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builds", "emulator", "expected"),
    [
        pytest.param("arm_builds", arm("cortex-a72"), ["portable"], marks=pytest.mark.sweep),
        ("arm_builds", arm("neoverse-n1"), ["neon_dotprod", "portable"]),
        ("installed_builds", x86("Nehalem"), ["portable"]),
        ("installed_builds", x86("Haswell"), ["avx2", "portable"]),
    ],
    ids=["cortex-a72", "neoverse-n1", "Nehalem", "Haswell"],
)
def test_a_processor_gets_a_build_that_it_runs_correctly(request, builds, emulator, expected):
    folder = request.getfixturevalue(builds)
    with EmulatedLibrary(emulator, folder, "portable", 1) as library:
        assert library.supported_builds() == expected
    check_kernels(emulator, folder, expected[0])


@pytest.mark.sweep
def test_clang_s_builds_are_correct(clang_builds):
    assert len(list(clang_builds.glob("*.so"))) == len(X86_BUILDS)
    with EmulatedLibrary([], clang_builds, "portable", 1) as library:
        names = library.supported_builds()
    for name in names:
        check_kernels([], clang_builds, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builds", "name", "int8_instruction"),
    [
        ("installed_builds", "avx512_bf16", "vpdpbusd"),
        ("installed_builds", "avx512", "vpdpbusd"),
        ("installed_builds", "avx_vnni", "{vex} vpdpbusd"),
        ("installed_builds", "avx2", "vpmaddubsw"),
        ("arm_builds", "neon_dotprod", "sdot"),
        ("arm_builds", "portable", "smull"),
    ],
)
def test_inner_loops_use_their_instructions_and_do_not_spill(
    request, builds, name, int8_instruction
):
    is_arm = builds == "arm_builds"
    library = request.getfixturevalue(builds) / f"_kernels_{name}.so"
    loops = read_inner_loops(library, "aarch64-linux-gnu-objdump" if is_arm else "objdump")
    assert [str(loop) for loop in loops if loop.num_spills] == []
    expected = {
        "Int8Microkernel": int8_instruction,
        "GroupedMicrokernel": int8_instruction,
        "FloatFormat<Float16>": "fcvtl" if is_arm else "vcvtph2ps",
        # GCC has been known to delete prefetches without a word.
        "score_tile": "prfm" if is_arm else "prefetch",
    }
    for function, instruction in expected.items():
        pattern = re.compile(re.escape(instruction))
        functions = {loop.function for loop in loops if function in loop.function}
        assert functions
        assert functions <= {loop.function for loop in loops if loop.count(pattern)}


@pytest.mark.slow
def test_spills_are_noticed(installed_builds):
    """x86's portable build spills by design."""
    assert any(
        loop.num_spills for loop in read_inner_loops(installed_builds / "_kernels_portable.so")
    )


def test_only_the_isa_folder_tests_for_a_processor():
    sources = [
        path for path in Path(ROOT, "kernels/cpu").rglob("*") if path.suffix in (".h", ".cpp")
    ]
    processor_macro = re.compile(r"__(AVX|ARM|aarch64|x86_64)|_mm\d+_")
    folders = {path.parent.name for path in sources if processor_macro.search(path.read_text())}
    assert folders == {"isa"}
