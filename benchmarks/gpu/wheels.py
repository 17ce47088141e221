"""Fetches the wheels that the GPU check needs, for a machine that has no network.

That machine must have torch, Triton and PEFT. This command needs only pip.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib

from benchmarks import ROOT

WHEELS = ROOT / ".gpu-wheels"

_TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist"]
# The GPU machine has these already, and any recent version serves.
_INSTALLED_WITH_PEFT = {"hf_xet", "numpy", "pygments", "pyyaml", "regex", "safetensors"}
# pip accepts only wheels for the platforms that are named, so each version of glibc 2 is listed.
_GLIBC_VERSIONS = range(17, 32)


def requirements() -> list[str]:
    """Returns the project's dependencies without torch, and the tools that run the tests."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [each for each in project["dependencies"] if not each.startswith("torch")] + _TEST_TOOLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python-version", default="3.12", help="The GPU machine's Python. Default: 3.12."
    )
    parser.add_argument(
        "--machine", default="x86_64", help="The GPU machine's processor. Default: x86_64."
    )
    arguments = parser.parse_args()
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_VERSIONS)]
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
        f"--constraint={ROOT / 'constraints.txt'}",
        f"--dest={WHEELS}",
        f"--python-version={arguments.python_version}",
        *(f"--platform={platform}_{arguments.machine}" for platform in platforms),
        *requirements(),
    ]
    # Old wheels are removed, because pip cannot install two versions of one package.
    shutil.rmtree(WHEELS, ignore_errors=True)
    if subprocess.run(command).returncode:
        raise SystemExit("pip could not fetch the wheels")
    for path in WHEELS.iterdir():
        if path.name.partition("-")[0].lower() in _INSTALLED_WITH_PEFT:
            path.unlink()
    size = sum(path.stat().st_size for path in WHEELS.iterdir())
    print(f"{WHEELS} holds {size / 2**20:.0f} MiB of wheels for Python {arguments.python_version}")


if __name__ == "__main__":
    main()
