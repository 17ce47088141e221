"""What the timed parts share: a timer, the copy bandwidth, the goals, and going on after errors."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import torch

from nanoserve.kernels.gpu.backend import TritonKernels

CONFIGS = Path(__file__).parents[1] / "configs"


class Attempts:
    """Measurements that go on after one fails. Leaving the block then exits with their names."""

    def __init__(self) -> None:
        self._failed: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._failed and kind is None:
            raise SystemExit(f"FAILED: {'; '.join(self._failed)}")

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            traceback.print_exc()
            self._failed.append(name)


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
