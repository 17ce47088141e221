"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu import flash_attn_double
from tests.gpu.target import ON_GPU


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
