"""Compiles the kernel variants on standard input for the named GPU, and prints a report for each.

It runs as a process of its own, because Triton cannot both interpret and compile in one process.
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
    """Returns the bytes that one thread spills, and the number of registers that it uses."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilled_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
    num_registers = int(re.search(r"REG:(\d+)", usage)[1])
    return spilled_bytes, num_registers


def report(chip_name, variant):
    """Compiles one line that `record_variants` wrote, and returns the resources that it needs."""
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
