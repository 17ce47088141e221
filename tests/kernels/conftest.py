"""The C++ builds that the kernel tests run on."""

from functools import partial

import pytest
import torch

from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import usable_instruction_sets


@pytest.fixture(params=usable_instruction_sets())
def with_threads(request):
    """A function that takes a number of threads, and returns the kernels of one build."""
    torch.manual_seed(0)
    return partial(CpuKernels, request.param)


@pytest.fixture
def kernels(with_threads):
    return with_threads(3)
