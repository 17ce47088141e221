"""Tells a host without a GPU from one whose GPU torch cannot use."""

import os
from pathlib import Path

import pynvml
import torch

from nanoserve.common.errors import first_line

_VISIBILITY_VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_LOWEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def host_has_gpu(root: Path = Path("/")) -> bool:
    """Without asking torch. GPUs that the user has hidden do not count."""
    if any(os.environ.get(name, "0").strip() in ("", "-1") for name in _VISIBILITY_VARIABLES):
        return False
    # Many processors have AMD graphics built in, so that counts only if torch was built for it.
    if torch.version.hip:
        return (root / "dev/kfd").exists()
    # Under WSL there is a driver, but no device file.
    return any(root.glob("dev/nvidia[0-9]*")) or _driver_version() is not None


def why_torch_has_no_gpu() -> str:
    """For when torch.cuda.is_available() is false."""
    name = f"torch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return f"{name} is built without CUDA"
    driver = _driver_version()
    if driver and torch.version.cuda:
        lowest = _LOWEST_DRIVERS.get(_major(torch.version.cuda), 0)
        if _major(driver) < lowest:
            return f"{name} needs NVIDIA driver {lowest} or later, and the driver is {driver}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{name} cannot start CUDA: {first_line(error)}"
    return f"{name} sees no GPU"


def _driver_version() -> str | None:
    """Of NVIDIA's driver; None unless it answers, and has a GPU for this process."""
    try:
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion()) if pynvml.nvmlDeviceGetCount() else None
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def _major(version: str) -> int:
    return int(version.partition(".")[0])
