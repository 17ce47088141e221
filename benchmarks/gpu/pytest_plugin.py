"""Keeps one test that fails on a GPU from hiding what the others would show."""

import os
import sys

import pytest

_has_failed = False


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Prints a failure at once. pytest would wait for the end, which a hang may prevent."""
    global _has_failed
    if report.failed:
        _has_failed = True
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)


def pytest_runtest_logfinish() -> None:
    """Ends the process if CUDA is broken, so that pytest-xdist starts a new one for other tests.

    After a fault such as an illegal memory access, every CUDA call in the process fails.
    """
    torch = sys.modules.get("torch")
    if _has_failed and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
