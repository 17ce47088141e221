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
# These constants are a model's sizes. They change addresses and masks, but not what code is
# generated or how much shared memory it needs, unless they are zero.
_MODEL_SIZES = {
    "SIZE",
    "GROUP_SIZE",
    "KV_HEADS",
    "ROTARY_SIZE",
    "WINDOW",
    "BIAS_REACH",
    "BLOCK_SIZE",
}
_MODEL_SIZES |= {"SCALE_GROUP", "SUBSCALE_GROUP", "OFFSET_GROUP", "SUBOFFSET_GROUP"}
# These kernels must compile to matrix instructions. Their tiles take most of the shared memory.
MATRIX_KERNELS = {"attend_tiles", "quantized_matmul", "_shrink", "_expand"}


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


def features(variant):
    """Returns the facts about a recorded variant that could each make it fail to compile or fit."""
    _, kernel, description = json.loads(variant)
    described = json.loads(description)
    arguments = described["signature"]  # It maps each argument to its type.
    names = list(arguments)
    for (index,), value in zip(described["constant_keys"], described["constant_vals"], strict=True):
        arguments[names[index]] = bool(value) if names[index] in _MODEL_SIZES else value
    found = {(kernel, *argument) for argument in arguments.items()}
    if kernel in MATRIX_KERNELS:
        # The shared memory that a tile needs depends on all of these together.
        types = [arguments[name] for name in names[:2]]
        tile = [arguments[name] for name in names if name.startswith("BLOCK_")]
        options = described["options"]
        found.add((kernel, *types, *tile, options["num_warps"], options["num_stages"]))
    return found


def representatives(variants, compiled=()):
    """Picks few variants that have all the features of `variants` that `compiled` lacks."""
    missing = {variant: features(variant) for variant in sorted(variants)}
    covered = set().union(*map(features, compiled))
    picked = []
    while missing := {key: found - covered for key, found in missing.items() if found - covered}:
        picked.append(max(missing, key=lambda variant: len(missing[variant])))
        covered = missing[picked[-1]]
    return picked
