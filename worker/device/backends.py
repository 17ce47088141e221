"""Picks a rank's kernels, and keeps torch's threads out of their way."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import first_line, invalid_setting
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.worker.device.placement import RankPlacement

log = logging.getLogger(__name__)


def select_kernels(
    settings: Settings, device: torch.device, dtype: torch.dtype, placement: RankPlacement
) -> Kernels:
    """Picks the back end. A CPU runs the GPU kernels only under Triton's interpreter."""
    is_cpu = device.type == "cpu"
    if is_cpu and settings.attention_backend == "auto":
        if settings.kv_cache_dtype == "fp8":
            raise invalid_setting(
                "kv_cache_dtype fp8 needs a GPU; on a CPU use int8, which is as small"
            )
        return _cpu_kernels(settings, placement)
    if settings.cpu_kernels != "auto":
        raise invalid_setting("cpu_kernels applies only with device=cpu and attention_backend=auto")
    if is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise invalid_setting(f"attention_backend {settings.attention_backend} needs a GPU")
    if is_cpu and dtype == torch.bfloat16:
        raise invalid_setting(
            "Triton's interpreter gets bfloat16 wrong; set dtype to float32 or float16"
        )
    return _gpu_kernels(settings, device, dtype)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keeps torch on the calling thread.

    torch's own threads spin for a while after an operation, on the cores that the C++ kernels need.
    """
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _cpu_kernels(settings: Settings, placement: RankPlacement) -> Kernels:
    usable = [*usable_instruction_sets(), ReferenceKernels.name]  # The fastest comes first.
    name = usable[0] if settings.cpu_kernels == "auto" else settings.cpu_kernels
    if name not in usable:
        raise invalid_setting(f"cpu_kernels {name} cannot run here; these can: {', '.join(usable)}")
    if name != ReferenceKernels.name:
        return CpuKernels(name, placement.num_threads, placement.helper_cpus)
    if settings.cpu_kernels == "auto":
        log.warning(
            "on the slow path: the C++ kernels were not built, so plain PyTorch runs the model. "
            "Install a C++ compiler, then install nanoserve again."
        )
    return ReferenceKernels()


def _gpu_kernels(settings: Settings, device: torch.device, dtype: torch.dtype) -> Kernels:
    try:
        # These import Triton, which torch's CPU builds do not bring.
        from nanoserve.kernels.gpu.backend import TritonKernels
        from nanoserve.kernels.gpu.flash import FlashAttnKernels, UnsupportedChipError
    except ImportError as error:
        raise invalid_setting(f"the GPU kernels need Triton: {first_line(error)}") from error
    if settings.attention_backend != FlashAttnKernels.name:
        return TritonKernels(device, dtype)

    if settings.kv_cache_dtype != "auto":
        problem = f"flash-attn cannot read kv_cache_dtype {settings.kv_cache_dtype}"
        raise invalid_setting(f"{problem}; use attention_backend triton")
    if device.type == "cuda" and dtype == torch.float32:
        raise invalid_setting("flash-attn needs dtype bfloat16 or float16")
    try:
        return FlashAttnKernels(device, dtype)
    except ImportError as error:
        problem = f"attention_backend flash-attn cannot be imported ({first_line(error)})"
        raise invalid_setting(f"{problem}; install the flash-attn extra, or use triton") from error
    except UnsupportedChipError as error:
        raise invalid_setting(f"{error}; use attention_backend triton") from error
