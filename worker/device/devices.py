"""Which device a rank uses, and how much of its memory the KV cache may have."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.worker.device.gpu_diagnosis import host_has_gpu, why_torch_has_no_gpu
from nanoserve.worker.device.host import available_memory

_NCCL_BYTES = 1 << 30  # allowed for the buffers that it makes when the ranks connect
_GRAPH_BYTES = 4 << 20  # allowed for the driver's own copy of each CUDA graph

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Room:
    free: int  # bytes
    for_cache: int  # bytes, unless the user sizes the cache
    rule: str


def select_device(settings: Settings) -> torch.device:
    """ROCm's torch also answers to "cuda"."""
    if settings.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if settings.device == "cuda":
            raise _unusable_gpu("device is cuda", why_torch_has_no_gpu())
        if host_has_gpu():  # on its CPU, the model would be a hundred times slower than expected
            raise _unusable_gpu("this host has a GPU", why_torch_has_no_gpu())
        return torch.device("cpu")
    if _ranks_per_gpu(settings) > 1:
        log.warning(
            "%d ranks share %d GPUs, so they exchange through gloo, which is slow. "
            "If other ranks have GPUs that this one cannot see, set ranks_per_host.",
            settings.local_ranks,
            torch.cuda.device_count(),
        )
    device = torch.device("cuda", settings.rank % settings.local_ranks % torch.cuda.device_count())
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device)  # fails if torch was not built for this chip
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot use it: {first_line(error)}"
        raise _unusable_gpu("this host has a GPU", cause) from error
    return device


def _unusable_gpu(situation: str, cause: str) -> NanoserveError:
    message = f"{situation}, but {cause}; to run on the CPU, set device to cpu (--device cpu)"
    return NanoserveError(Reason.INVALID_SETTING, message)


def own_gpu(settings: Settings, device: torch.device) -> torch.device | None:
    return device if device.type == "cuda" and _ranks_per_gpu(settings) == 1 else None


def free_memory(settings: Settings, device: torch.device) -> int:
    """This rank's share."""
    if device.type != "cuda":
        return available_memory() // settings.local_ranks
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] // _ranks_per_gpu(settings)


def measure_room(settings: Settings, device: torch.device, largest_step: Callable[[], int]) -> Room:
    """`largest_step` runs that step, and returns the number of graphs to leave room for."""
    if device.type != "cuda":
        free = free_memory(settings, device)
        return Room(free, free // 4, "a quarter of the free memory")
    torch.cuda.reset_peak_memory_stats(device)
    num_graphs = largest_step()
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    # Graphs have a pool of their own, which is no larger than an eager step's.
    needed = peak * (2 if num_graphs else 1) + num_graphs * _GRAPH_BYTES
    needed += _NCCL_BYTES if settings.num_ranks > 1 else 0
    free = max(free_memory(settings, device) - needed, 0)
    total = torch.cuda.mem_get_info(device)[1] // _ranks_per_gpu(settings)
    left_alone = int(total * (1 - settings.gpu_memory_utilization))
    return Room(
        free, free - left_alone, f"gpu_memory_utilization={settings.gpu_memory_utilization}"
    )


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        message = f"too little memory: {first_line(error)}"
        raise NanoserveError(Reason.OUT_OF_MEMORY, message) from error


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """torch's threads would go on spinning afterwards, on the cores that the kernels need."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _ranks_per_gpu(settings: Settings) -> int:
    return -(-settings.local_ranks // torch.cuda.device_count())
