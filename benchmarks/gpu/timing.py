"""What the GPU benchmarks share: timing a call, reporting goals, and continuing after errors."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch

from nanoserve.kernels.gpu.backend import TritonKernels


class FailureCollector:
    """Lets later measurements run after some fail. At the end, it exits with their names."""

    def __init__(self) -> None:
        self._failed: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._failed and error_type is None:
            raise SystemExit(f"FAILED: {'; '.join(self._failed)}")

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            traceback.print_exc()
            self._failed.append(name)


def seconds_per_call(kernels: TritonKernels, call: Callable[[], object], repeats: int) -> float:
    """Returns the best of three runs. They replay a CUDA graph, so launch overhead is left out."""
    unused_output = torch.zeros(1, device=kernels.device)  # `capture` needs a tensor as the result.

    def repeat_call() -> torch.Tensor:
        for _ in range(repeats):
            call()
        return unused_output

    def time_replay() -> float:
        torch.get_device_module(kernels.device).synchronize()
        start = time.perf_counter()
        replay()
        torch.get_device_module(kernels.device).synchronize()
        return time.perf_counter() - start

    replay = kernels.capture(repeat_call)
    seconds = min(time_replay() for _ in range(3)) / repeats
    kernels.drop_captures()
    return seconds


def copy_bandwidth(kernels: TritonKernels, size: int = 1 << 30) -> float:
    """Returns the bytes that a copying kernel reads plus those that it writes, per second.

    In a graph, `copy_` becomes a memcpy node, which is a fifth slower and would flatter the goals.
    """
    source, target = torch.rand(2, size // 4, device=kernels.device)
    return 2 * size / seconds_per_call(kernels, lambda: torch.neg(source, out=target), 10)


def verdict(figure: float, goal: float | None, style: str) -> str:
    """Returns the end of a report line, which says whether the figure met its goal."""
    if goal is None:
        return ""
    return f"; goal {goal:{style}}: {'met' if figure >= goal else 'MISSED'}"
