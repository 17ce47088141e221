"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.worker import warmup
from tests.gpu import fast_interpreter, flash_attn_double, graph_double
from tests.gpu.target import DEVICE, DTYPES, FULL_SIZE, HALF, ON_GPU

if not FULL_SIZE:
    fast_interpreter.install()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def kernels(dtype):
    return TritonKernels(DEVICE, dtype)


@pytest.fixture
def half():
    return TritonKernels(DEVICE, HALF)


@pytest.fixture
def poisoned_outputs():
    """Makes torch fill every new tensor with NaN, so that an element that is not written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.zeros(1, device=DEVICE).new_empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def short_warm_up(monkeypatch):
    """The interpreter has nothing to compile, and would take seconds over larger dummy steps."""
    if not FULL_SIZE:
        monkeypatch.setattr(warmup, "_token_counts_to_compile", lambda max_tokens: [2])


@pytest.fixture
def graphs(monkeypatch):
    """Makes a captured step a real replay. Under the interpreter it would otherwise run eagerly."""
    if not FULL_SIZE:
        monkeypatch.setattr(TritonKernels, "capture", graph_double.capture)


@pytest.fixture(params=[(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def either_chip(request):
    """Kernels for a GPU without FP8 and wgmma, and for one with them. A real GPU is left as is."""
    if FULL_SIZE:
        return TritonKernels(DEVICE, HALF)
    with patch.object(Chip, "of", return_value=Chip(4, 64 << 10, capability=request.param)):
        return TritonKernels(DEVICE, HALF)


@pytest.fixture(params=["2", "4", "installed"])
def flash_attn(request, monkeypatch):
    """Runs a test with the double of each flash-attn version, and with the real one on a GPU."""
    if request.param != "installed":
        flash_attn_double.install(request.param, monkeypatch)
    elif ON_GPU:
        pytest.importorskip("flash_attn")
    else:
        pytest.skip("the real flash-attn needs a GPU")
    return request.param
