"""Checks that a wrong argument block is caught, by Python, by the library or by the compiler."""

import os
import re
import subprocess

import pytest
import torch

from nanoserve.kernels.cpu.library import KernelLibrary, usable_instruction_sets
from tests.support.local import ROOT

pytestmark = pytest.mark.skipif(not usable_instruction_sets(), reason="the kernels are not built")


@pytest.fixture
def library():
    return KernelLibrary("portable", num_threads=1, helper_cpus=())


def act_and_mul_arguments():
    out = torch.zeros(2, 3)
    return {"gate_up": torch.ones(2, 6), "activation": 1, "rows": 2, "size": 3, "out": out}


def test_the_order_of_the_keywords_does_not_matter(library):
    arguments = dict(reversed(act_and_mul_arguments().items()))
    library.call("act_and_mul", **arguments)
    torch.testing.assert_close(arguments["out"], torch.ones(2, 3).sigmoid())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"columns": 3}, "missing or unknown arguments: ['columns']"),
        ({"rows": 2.0}, "rows is int, and cannot be 2.0"),
        ({"rows": None}, "rows is int, and cannot be None"),
        ({"gate_up": 7}, "gate_up is float32, and cannot be 7"),
        ({"gate_up": torch.ones(2, 6).double()}, "a contiguous tensor of torch.float64"),
        ({"gate_up": torch.ones(6, 2).T}, "a strided tensor"),
        ({"gate_up": torch.ones(2, 6, device="meta")}, "on meta"),
    ],
)
def test_python_refuses_a_wrong_argument(library, wrong, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        library.call("act_and_mul", **act_and_mul_arguments() | wrong)


def test_python_refuses_a_missing_argument(library):
    arguments = act_and_mul_arguments()
    del arguments["size"]
    with pytest.raises(TypeError, match=re.escape("missing or unknown arguments: ['size']")):
        library.call("act_and_mul", **arguments)


def test_the_library_refuses_a_block_of_another_size(library):
    arguments = act_and_mul_arguments()
    address, _ = library._find_kernel("act_and_mul")
    _, other_block = library._find_kernel("all_reduce")
    library._kernels["act_and_mul"] = address, other_block
    other = {"mailboxes": None, "fd": 0, "rank": 0, "world_size": 0, "count": 0}
    with pytest.raises(TypeError, match="size of its struct"):
        library.call("act_and_mul", **other, x=arguments["out"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("members", "error"),
    [
        ("int64_t a; double b; FIELDS(a)", "FIELDS must list every member"),
        ("int32_t a; int32_t b; FIELDS(a, b)", "a field must be 8 bytes wide"),
    ],
)
def test_the_compiler_refuses_a_wrong_struct(members, error):
    source = f"""
        #include "arguments.h"
        struct Arguments {{ {members} }};
        void run(ThreadPool&, const Arguments&) {{}}
        EXPORT_KERNEL(run)
    """
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    command = [*compiler, "-I", ROOT / "kernels/cpu"]
    assert error in subprocess.run(command, input=source, text=True, capture_output=True).stderr
