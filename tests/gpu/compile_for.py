"""Compiles the variants on standard input for the named chip, and prints JSON for each.

A process of its own, because Triton cannot interpret and compile in one.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import triton

from tests.gpu.variants import CHIPS, AbsentDriver


def resources(binary):
    """The bytes of spilled registers, and the registers, of one thread."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1]), int(re.search(r"REG:(\d+)", usage)[1])


def report(chip_name, variant):
    module, name, description = json.loads(variant)
    kernel = getattr(import_module(module), name)
    compiled = kernel.preload(description)
    described = json.loads(description)
    is_nvidia = "ptx" in compiled.asm
    code = compiled.asm["ptx" if is_nvidia else "amdgcn"]
    spills, registers = resources(compiled.asm["cubin"]) if is_nvidia else (None, None)
    constants = zip(described["constant_keys"], described["constant_vals"], strict=True)
    return {
        "variant": variant,
        "kernel": name,
        "dtype": described["signature"][kernel.arg_names[0]],
        "constants": {kernel.arg_names[index]: value for (index,), value in constants},
        "shared": compiled.metadata.shared,
        "threads": compiled.metadata.num_warps * CHIPS[chip_name].warp_size,
        "matrix": sorted(set(re.findall(r"wgmma|mma\.sync|v_mfma", code))),
        "spills": spills,
        "registers": registers,
    }


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDriver(sys.argv[1]))
    for line in sys.stdin.read().splitlines():
        print(json.dumps(report(sys.argv[1], line)), flush=True)
