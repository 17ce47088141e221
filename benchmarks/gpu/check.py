"""Tests and times nanoserve on a GPU, from a checkout, without a network, in under ten minutes.

Each part is a process of its own with a time limit, so one that fails or hangs costs no other.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from benchmarks.gpu.wheels import ROOT, WHEELS

_SECONDS = 560
_SECONDS_FOR_A_TEST = 200  # the first ones compile, and `serve` starts twice
_SECONDS_TO_STOP = 5  # after Ctrl-C's signal, in which pytest prints its failures
_SUMMARY_LINES = 25
_DESCRIBE_GPU = """
import torch, triton
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} sees no GPU")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}", end=", ")
print(f"torch {torch.__version__}, Triton {triton.__version__}")
"""


@dataclass(frozen=True)
class Stage:
    """Parts that run at the same time: Python's arguments for each, by name."""

    parts: Mapping[str, Sequence[str]]
    seconds: float  # that earlier stages must leave for it


@dataclass(frozen=True)
class Outcome:
    """How a part ended."""

    name: str
    status: str
    seconds: float
    lines: list[str]


def pytest_arguments(file: str, share_of_cores: float) -> list[str]:
    processes = max(int((os.cpu_count() or 1) * share_of_cores), 1)
    return [
        *("-m", "pytest", "-v", "-rfEs", "--tb=short", "-m", "slow or not slow"),
        *("-p", "no:cacheprovider", "-p", "benchmarks.gpu.pytest_plugin"),
        # A signal cannot interrupt a wait for the GPU, so a thread ends a test that hangs.
        *("--timeout-method=thread", f"--timeout={_SECONDS_FOR_A_TEST}"),
        *(f"--numprocesses={min(processes, 8)}", "--max-worker-restart=50"),
        f"tests/gpu/{file}",
    ]


# The tests share the GPU, because they mostly wait for the compiler. A timing has it to itself.
TESTS = {
    "test-kernels": pytest_arguments("test_kernels.py", 1 / 2),
    "test-models": pytest_arguments("test_generation.py", 3 / 8),
    "test-serve": pytest_arguments("test_serve.py", 1 / 8),
}
STAGES = [
    Stage(TESTS, seconds=240),
    Stage({"time-kernels": ["-m", "benchmarks.gpu.kernels"]}, seconds=60),
    Stage({"time-models": ["-m", "benchmarks.gpu.models"]}, seconds=140),
    Stage({"time-transformers": ["-m", "benchmarks.gpu.peer"]}, seconds=100),
]


class Check:
    """Runs parts, and writes each line of their output to the report as it comes."""

    def __init__(self, report: TextIO, env: Mapping[str, str]) -> None:
        self._report = report
        self._env = env
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, stages: Sequence[Stage], seconds: float) -> list[Outcome]:
        """A stage may use what earlier ones left of `seconds`, but not the later ones' part."""
        deadline = time.monotonic() + seconds
        outcomes: list[Outcome] = []
        for index, stage in enumerate(stages):
            later = sum(each.seconds for each in stages[index:])
            left = deadline - time.monotonic()
            limit = max(left - (later - stage.seconds), left * stage.seconds / later)
            with ThreadPoolExecutor(len(stage.parts)) as threads:
                runs = [threads.submit(self.run_part, *part, limit) for part in stage.parts.items()]
                try:
                    outcomes += [each.result() for each in runs]
                finally:  # Ctrl-C does not reach the parts, which have sessions of their own
                    for process in list(self._running):
                        _signal_group(process, signal.SIGKILL)
        return outcomes

    def run_part(self, name: str, arguments: Sequence[str], seconds: float) -> Outcome:
        start = time.monotonic()
        lines: list[str] = []
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._running.add(process)
        reader = threading.Thread(target=self._read, args=(name, process, lines), daemon=True)
        reader.start()
        try:
            status = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
            _signal_group(process, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        _signal_group(process, signal.SIGKILL)  # whatever it left would hold the GPU
        self._running.discard(process)
        reader.join(_SECONDS_TO_STOP)
        outcome = Outcome(name, status, time.monotonic() - start, lines)
        self.say(f"{name}: {status} after {outcome.seconds:.0f} s")
        return outcome

    def say(self, line: str) -> None:
        print(line, flush=True)
        self._write(line)

    def _read(self, name: str, process: subprocess.Popen[str], lines: list[str]) -> None:
        with process:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                self._write(f"[{name}] {lines[-1]}")

    def _write(self, line: str) -> None:
        with self._lock:
            print(line, file=self._report, flush=True)


def _signal_group(process: subprocess.Popen[str], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def choose(stages: Sequence[Stage], names: Sequence[str]) -> list[Stage]:
    """Without names, all the parts."""
    kept = [
        Stage(
            {n: part for n, part in stage.parts.items() if n in names or not names}, stage.seconds
        )
        for stage in stages
    ]
    return [stage for stage in kept if stage.parts]


def environment(site: Path) -> dict[str, str]:
    """The checkout and `site` come before what is installed."""
    paths = ROOT / "src", ROOT, site, os.environ.get("PYTHONPATH")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "2",  # a dozen tests run at once
    }


def install_wheels(check: Check, site: Path) -> None:
    """If that fails, the parts try with what the machine has."""
    if wheels := sorted(map(str, WHEELS.glob("*.whl"))):
        options = "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={site}"
        check.run_part("wheels", ["-m", "pip", "install", *options, *wheels], 60)


def print_summary(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        print(f"\n{outcome.name}: {outcome.status}")
        lines = outcome.lines
        if outcome.name in TESTS:
            verdicts = [line for line in lines if line.startswith(("FAILED", "ERROR", "SKIPPED"))]
            lines = verdicts + lines[-1:]
        for line in lines[-_SUMMARY_LINES:]:
            print(f"  {line[:160]}")


def main() -> None:
    start = time.monotonic()
    names = [name for stage in STAGES for name in stage.parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Default: {' '.join(names)}.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="For all the parts.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(names)}")
    try:
        report = arguments.report.open("w")
    except OSError as error:
        parser.error(f"cannot write {arguments.report}: {error.strerror}")

    with report, tempfile.TemporaryDirectory() as site:
        check = Check(report, environment(Path(site)))
        gpu = check.run_part("gpu", ["-c", _DESCRIBE_GPU], 60)
        check.say("".join(gpu.lines[-1:]))
        if gpu.status != "passed":
            raise SystemExit(1)
        install_wheels(check, Path(site))
        seconds = arguments.seconds - (time.monotonic() - start)
        outcomes = check.run(choose(STAGES, arguments.parts), seconds)
    print_summary(outcomes)
    print(f"\n{arguments.report} has the whole output.")
    raise SystemExit(any(outcome.status != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
