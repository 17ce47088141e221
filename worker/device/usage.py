"""Measures a rank's use of its device, for metrics and for profiles."""

import logging
import resource
import sys
import threading
import time

import psutil
import torch

from nanoserve.common.errors import first_line
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import StepProfile
from nanoserve.worker.device.host import available_memory

_SECONDS_BETWEEN_READINGS = 2

log = logging.getLogger(__name__)


class UsageMeter:
    """Keeps a recent reading of a rank's memory and utilization in `latest`.

    It reads on a thread of its own, because NVML can take longer than a step.
    """

    def __init__(self, rank: int, device: torch.device, num_threads: int) -> None:
        self._labels = RankUsage(rank=rank, device=device.type)
        self._device = device
        self._num_threads = num_threads
        self._process = psutil.Process()
        self._has_warned = False
        self.latest = self._labels

    def start(self) -> None:
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def read(self) -> None:
        try:
            usage = self._read_gpu() if self._device.type == "cuda" else self._read_cpu()
        except Exception as error:  # NVML and AMD SMI each raise their own types.
            if not self._has_warned:
                advice = "on a GPU they need nvidia-ml-py and the driver's NVML library"
                log.warning("this rank has no usage metrics (%s); %s", first_line(error), advice)
            self._has_warned = True
            usage = RankUsage()
        usage.MergeFrom(self._labels)
        self.latest = usage

    def _keep_reading(self) -> None:
        while True:
            self.read()
            time.sleep(_SECONDS_BETWEEN_READINGS)

    def _read_gpu(self) -> RankUsage:
        return RankUsage(
            memory_bytes=torch.cuda.device_memory_used(self._device),
            memory_limit_bytes=torch.cuda.get_device_properties(self._device).total_memory,
            utilization=torch.cuda.utilization(self._device) / 100,
        )

    def _read_cpu(self) -> RankUsage:
        resident_bytes = self._process.memory_info().rss
        busy_cores = self._process.cpu_percent() / 100
        return RankUsage(
            memory_bytes=resident_bytes,
            memory_limit_bytes=resident_bytes + available_memory(),
            utilization=min(busy_cores / self._num_threads, 1),
        )


class Stopwatch:
    """Times the model and the sampling of a profiled step, from when it is created.

    A GPU times itself with events, so profiling does not make the host wait for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host_times: list[float] = []
        self._gpu_events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        """The runner calls this twice: after the logits, and after sampling."""
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._gpu_events.append(event)
        else:
            self._host_times.append(time.perf_counter())

    def read(self) -> StepProfile:
        """Returns the profile. The device must have finished the step."""
        return StepProfile(
            model_seconds=self._seconds_between_marks(0, 1),
            sample_seconds=self._seconds_between_marks(1, 2),
            peak_bytes=_peak_memory(self._device),
        )

    def _seconds_between_marks(self, first: int, second: int) -> float:
        if self._device.type == "cuda":
            milliseconds: float = self._gpu_events[first].elapsed_time(self._gpu_events[second])
            return milliseconds / 1000
        return self._host_times[second] - self._host_times[first]


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # macOS counts ru_maxrss in bytes, and Linux in KiB.
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
