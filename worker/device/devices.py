"""Chooses the device of a rank, and explains why when a GPU is present but unusable."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pynvml
import torch

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.worker.device.host import available_memory

_VISIBILITY_VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# The oldest NVIDIA driver that each major version of CUDA runs on.
_OLDEST_DRIVERS = {12: 525, 13: 580}

log = logging.getLogger(__name__)


def select_device(settings: Settings) -> torch.device:
    """Picks this rank's device. AMD GPUs are also of type "cuda", as ROCm's torch names them."""
    if settings.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return _select_gpu(settings)
    if settings.device == "cuda":
        raise _unusable_gpu("device is cuda", _why_torch_has_no_gpu())
    # A silent fallback to the CPU would be a hundred times slower than the user expects.
    if host_has_gpu():
        raise _unusable_gpu("this host has a GPU", _why_torch_has_no_gpu())
    return torch.device("cpu")


def is_on_cpu(settings: Settings) -> bool:
    """Whether `select_device` will pick the CPU, if it succeeds."""
    return settings.device == "cpu" or not torch.cuda.is_available()


def ranks_per_gpu(settings: Settings) -> int:
    return math.ceil(settings.num_local_ranks / torch.cuda.device_count())


def own_gpu(settings: Settings, device: torch.device) -> torch.device | None:
    """Returns the device if it is a GPU that no other rank shares, which NCCL requires."""
    if device.type == "cuda" and ranks_per_gpu(settings) == 1:
        return device
    return None


def free_memory(settings: Settings, device: torch.device) -> int:
    """Returns this rank's share of the device's free bytes."""
    if device.type != "cuda":
        return available_memory() // settings.num_local_ranks
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes // ranks_per_gpu(settings)


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    """Turns a failed allocation into a NanoserveError with a one-line message."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        message = f"too little memory: {first_line(error)}"
        raise NanoserveError(Reason.OUT_OF_MEMORY, message) from error


def host_has_gpu(root: Path = Path("/")) -> bool:
    """Looks for a GPU without asking torch. GPUs that the user has hidden do not count."""
    for name in _VISIBILITY_VARIABLES:
        if os.environ.get(name, "0").strip() in ("", "-1"):
            return False
    # Many processors have AMD graphics built in, so an AMD GPU counts only with ROCm's torch.
    if torch.version.hip:
        return (root / "dev/kfd").exists()
    # Under WSL there is a driver, but no device file.
    return any(root.glob("dev/nvidia[0-9]*")) or _nvidia_driver_version() is not None


def _select_gpu(settings: Settings) -> torch.device:
    num_gpus = torch.cuda.device_count()
    if ranks_per_gpu(settings) > 1:
        log.warning(
            "%d ranks share %d GPUs, so they exchange through gloo, which is slow. "
            "If other ranks have GPUs that this one cannot see, set ranks_per_host.",
            settings.num_local_ranks,
            num_gpus,
        )
    local_rank = settings.rank % settings.num_local_ranks
    device = torch.device("cuda", local_rank % num_gpus)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device)  # This fails if torch was not built for the chip.
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot use it: {first_line(error)}"
        raise _unusable_gpu("this host has a GPU", cause) from error
    return device


def _unusable_gpu(situation: str, cause: str) -> NanoserveError:
    message = f"{situation}, but {cause}; to run on the CPU, set device to cpu (--device cpu)"
    return NanoserveError(Reason.INVALID_SETTING, message)


def _why_torch_has_no_gpu() -> str:
    """Explains why `torch.cuda.is_available()` is false."""
    name = f"torch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return f"{name} is built without CUDA"
    driver = _nvidia_driver_version()
    if driver and torch.version.cuda:
        oldest = _OLDEST_DRIVERS.get(_major_version(torch.version.cuda), 0)
        if _major_version(driver) < oldest:
            return f"{name} needs NVIDIA driver {oldest} or later, and the driver is {driver}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{name} cannot start CUDA: {first_line(error)}"
    return f"{name} sees no GPU"


def _nvidia_driver_version() -> str | None:
    """Returns None if the driver does not answer, or has no GPU for this process."""
    try:
        pynvml.nvmlInit()
        try:
            if pynvml.nvmlDeviceGetCount() == 0:
                return None
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def _major_version(version: str) -> int:
    return int(version.partition(".")[0])
