"""Fetches the wheels that the GPU check needs, for a machine that has no network.

That machine must have torch, Triton, transformers and PEFT. This command needs only pip.
"""

import argparse
import shutil
import subprocess
import sys

from benchmarks import ROOT

WHEELS = ROOT / ".gpu-wheels"

PACKAGES = [
    "connectrpc",
    "cryptography",
    "googleapis-common-protos",
    "grpcio",
    "grpcio-health-checking",
    "grpcio-reflection",
    "grpcio-status",
    "llguidance",
    "nvidia-ml-py",
    "packaging",
    "prometheus-client",
    "protobuf",
    "protobuf-py",
    "psutil",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "pyzmq",
    "sortedcontainers",
    "starlette",
    "uvicorn",
]
# pip accepts only wheels for the platforms that are named, so each version of glibc 2 is listed.
_GLIBC_VERSIONS = range(17, 32)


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
        *PACKAGES,
    ]
    # Old wheels are removed, because pip cannot install two versions of one package.
    shutil.rmtree(WHEELS, ignore_errors=True)
    if subprocess.run(command).returncode:
        raise SystemExit("pip could not fetch the wheels")
    size = sum(path.stat().st_size for path in WHEELS.iterdir())
    print(f"{WHEELS} holds {size / 2**20:.0f} MiB of wheels for Python {arguments.python_version}")


if __name__ == "__main__":
    main()
