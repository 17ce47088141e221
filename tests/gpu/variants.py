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
# These kernels must compile to matrix instructions. Their tiles take most of the shared memory.
MATRIX_KERNELS = {
    *("attend_tiles", "quantized_matmul", "grouped_matmul", "_shrink", "_expand"),
    *("prepare_chunks", "scan_chunks", "_encoder_attention"),
}
_TILE_SIZES = {"BLOCK_ROWS", "BLOCK_KEYS", "BLOCK_DIMS", "BLOCK_OUTPUTS", "FLOAT_COLUMNS"}
_TILE_SIZES |= {"BLOCK_KEY", "BLOCK_COLUMNS", "CHUNK_SIZE"}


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
    types = described["signature"]
    names = list(types)
    keys_and_values = zip(described["constant_keys"], described["constant_vals"], strict=True)
    constants = {names[index]: value for (index,), value in keys_and_values}
    found = {(kernel, name, types[name]) for name in names}
    # Any other constant than these three selects a branch only by being zero or None. Its size
    # changes no more than addresses and masks.
    found |= {(kernel, constants.get(name)) for name in ("BITS", "ACTIVATION", "MODE")}
    found |= {(kernel, name, bool(value)) for name, value in constants.items()}
    if kernel in MATRIX_KERNELS:
        # The shared memory that a tile needs depends on all of these together.
        operands = [types[name].replace("bf16", "fp16") for name in names[:2]]
        tile = [value for name, value in constants.items() if name in _TILE_SIZES]
        options = described["options"]
        found.add((kernel, *operands, *tile, options["num_warps"], options["num_stages"]))
        found.add((kernel, "HEAD_SIZE", constants.get("HEAD_SIZE")))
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
