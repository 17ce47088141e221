"""Fixtures that several of the worker's test files use."""

from unittest.mock import patch

import pytest


@pytest.fixture(scope="module")
def quick_interpreter():
    """Also skips the warm-up, because the interpreter has nothing to compile."""
    from nanoserve.kernels.gpu.backend import TritonKernels
    from tests.gpu import fast_interpreter

    fast_interpreter.install()
    with patch.object(TritonKernels, "needs_warmup", False):
        yield
