"""Times a profiled step. A GPU times itself with events, so the host still does not wait."""

import time
from itertools import pairwise

import torch

from nanoserve.protos.worker_pb2 import StepProfile
from nanoserve.worker.device.usage import peak_memory


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        """To be called after the logits, and after the draws."""
        if self._device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def read(self) -> StepProfile:
        """Once the step is over."""
        on_gpu = [a.elapsed_time(b) / 1000 for a, b in pairwise(self._events)]
        model, sample = on_gpu or [b - a for a, b in pairwise(self._times)]
        peak = peak_memory(self._device)
        return StepProfile(model_seconds=model, sample_seconds=sample, peak_bytes=peak)
