"""A rank's memory and utilisation."""

import logging
import resource
import sys
import threading
import time

import psutil
import torch

from nanoserve.common.errors import first_line
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.worker.device.host import available_memory

_SECONDS_BETWEEN = 2

log = logging.getLogger(__name__)


class UsageMeter:
    """Reads on a thread of its own, because NVML can take longer than a step."""

    def __init__(self, rank: int, device: torch.device, num_threads: int) -> None:
        self.latest = self._blank = RankUsage(rank=rank, device=device.type)
        self._device, self._num_threads = device, num_threads
        self._process = psutil.Process()
        self._has_warned = False

    def start(self) -> None:
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def read(self) -> None:
        try:
            usage = self._of_gpu() if self._device.type == "cuda" else self._of_cpu()
        except Exception as error:  # NVML's own, or AMD SMI's
            if not self._has_warned:
                advice = "a GPU's need nvidia-ml-py and the driver's NVML library"
                log.warning("this rank has no usage metrics (%s); %s", first_line(error), advice)
            usage, self._has_warned = RankUsage(), True
        usage.MergeFrom(self._blank)
        self.latest = usage

    def _keep_reading(self) -> None:
        while True:
            self.read()
            time.sleep(_SECONDS_BETWEEN)

    def _of_gpu(self) -> RankUsage:
        return RankUsage(
            memory_bytes=torch.cuda.device_memory_used(self._device),
            memory_limit_bytes=torch.cuda.get_device_properties(self._device).total_memory,
            utilization=torch.cuda.utilization(self._device) / 100,
        )

    def _of_cpu(self) -> RankUsage:
        resident = self._process.memory_info().rss
        return RankUsage(
            memory_bytes=resident,
            memory_limit_bytes=resident + available_memory(),
            utilization=min(self._process.cpu_percent() / 100 / self._num_threads, 1),
        )


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
