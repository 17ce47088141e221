"""Records the kernel variants that a process would compile, for a GPU that is not there.

Triton compiles a separate variant of a kernel for each set of constants, dtypes and alignments.
Its description of a variant is enough to compile that variant later, in another process.
"""

import json
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from nanoserve.kernels.gpu.chip import Chip

CHIPS = {
    "sm_80": Chip(108, 163 << 10, capability=(8, 0)),
    "sm_89": Chip(128, 99 << 10, capability=(8, 9)),
    "sm_90": Chip(132, 227 << 10, capability=(9, 0)),
    "gfx942": Chip(304, 64 << 10, warp_size=64),
}


class AbsentDriver:
    """A Triton driver for a GPU that is not there. It supports compiling, but not launching."""

    def __init__(self, chip_name):
        if chip_name.startswith("sm_"):
            self._target = GPUTarget("cuda", int(chip_name.removeprefix("sm_")), 32)
        else:
            self._target = GPUTarget("hip", chip_name, 64)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def record_variants(chip_name, path):
    """Makes every later launch in this process record its variant, and run nothing.

    Each new variant is appended to the file at `path`, and to the list that this function returns.
    The process must not have TRITON_INTERPRET=1.
    """
    recorded = []

    def record(*, fn, compile, **_):
        kernel_name = fn.name.rpartition(".")[2]
        line = json.dumps([fn.module, kernel_name, compile["specialization_data"]])
        if line not in recorded:
            recorded.append(line)
            with Path(path).open("a") as file:
                file.write(line + "\n")
        return True  # This tells Triton neither to compile nor to launch.

    triton.runtime.driver.set_active(AbsentDriver(chip_name))
    triton.knobs.runtime.jit_cache_hook = record
    return recorded
