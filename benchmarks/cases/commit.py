"""Compares a whole cluster of this checkout with one of another checkout.

This checkout's load generator drives both, so the other must speak the same public gRPC API.
"""

import subprocess
import sys
from argparse import ArgumentParser, Namespace

from benchmarks.support.comparison import compare
from benchmarks.support.targets import CPU_WORKLOADS, serve_nanoserve, workload_rounds

TAKES_SERVER_FLAGS = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--python", required=True, help="the other checkout's .venv/bin/python")
    parser.add_argument(
        "--workloads", nargs="+", choices=CPU_WORKLOADS, default=["single", "mixed"]
    )


def run(arguments: Namespace) -> None:
    # These lines show if PYTHONPATH or a shared environment makes both sides run the same code.
    print(f"this:  {_package_folder(sys.executable)}")
    print(f"other: {_package_folder(arguments.python)}", flush=True)
    with (
        serve_nanoserve(arguments.model, *arguments.server_flags, python=arguments.python) as other,
        serve_nanoserve(arguments.model, *arguments.server_flags) as this,
    ):
        sides = [other.as_side("other"), this.as_side("this", baseline="other")]
        for name in arguments.workloads:
            compare(name, sides, workload_rounds(name, arguments.rounds))


def _package_folder(python: str) -> str:
    script = "import nanoserve; print(nanoserve.__path__[0])"
    try:
        return subprocess.check_output([python, "-c", script], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(f"{python} is not a Python that has nanoserve installed") from None
