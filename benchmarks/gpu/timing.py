"""What the timed parts share: a timer, the copy bandwidth, and the goals."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from nanoserve.kernels.gpu.backend import TritonKernels

CONFIGS = Path(__file__).parents[1] / "configs"


def seconds_per_call(kernels: TritonKernels, call: Callable[[], object], repeats: int) -> float:
    """The calls are replayed from a CUDA graph, so launching costs nothing. The best of three."""
    nothing = torch.zeros(1, device=kernels.device)

    def calls() -> torch.Tensor:
        for _ in range(repeats):
            call()
        return nothing

    def timed() -> float:
        torch.get_device_module(kernels.device).synchronize()
        start = time.perf_counter()
        replay()
        torch.get_device_module(kernels.device).synchronize()
        return time.perf_counter() - start

    replay = kernels.capture(calls)
    seconds = min(timed() for _ in range(3)) / repeats
    kernels.drop_captures()
    return seconds


def copy_bandwidth(kernels: TritonKernels, size: int = 1 << 30) -> float:
    """Bytes read and written per second."""
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=kernels.device)
    return 2 * size / seconds_per_call(kernels, lambda: target.copy_(source), 10)


def verdict(figure: float, goal: float | None, style: str) -> str:
    if goal is None:
        return ""
    return f"; goal {goal:{style}}: {'met' if figure >= goal else 'MISSED'}"
