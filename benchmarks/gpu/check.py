"""Tests and times nanoserve on a GPU, from a checkout, without a network, in under ten minutes.

The check is made of parts. Each runs in its own process with a time limit, so a part that fails or
hangs does not affect the others.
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

from benchmarks import ROOT
from benchmarks.gpu.wheels import WHEELS

_TOTAL_SECONDS = 575
# A test needs this long because the first tests compile kernels, and `serve` starts twice.
_SECONDS_FOR_A_TEST = 200
# A part that has timed out gets SIGINT and then this long, in which pytest prints its failures.
_SECONDS_TO_STOP = 5
_MAX_TEST_PROCESSES = 8
_SUMMARY_LINES = 25
_DESCRIBE_GPU = """
import torch, triton
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} sees no GPU")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}", end=", ")
print(f"torch {torch.__version__}, Triton {triton.__version__}")
"""


@dataclass(frozen=True)
class CheckStage:
    """Parts that run at the same time."""

    parts: Mapping[str, Sequence[str]]  # the arguments for Python, by the part's name
    seconds: float  # the time that earlier stages must leave for this one


@dataclass(frozen=True)
class PartResult:
    """How a part ended, and what it printed."""

    name: str
    status: str  # "passed", "FAILED" or "TIMED OUT"
    seconds: float
    lines: list[str]


def pytest_arguments(share_of_cores: float, *files: str) -> list[str]:
    num_processes = int((os.cpu_count() or 1) * share_of_cores)
    num_processes = min(max(num_processes, 1), _MAX_TEST_PROCESSES)
    arguments = ["-m", "pytest", "-v", "-rfEs", "--tb=short", "-m", "slow or not slow"]
    arguments += ["-p", "no:cacheprovider", "-p", "benchmarks.gpu.pytest_plugin"]
    # A signal cannot interrupt a wait for the GPU, so a thread ends a test that hangs.
    arguments += ["--timeout-method=thread", f"--timeout={_SECONDS_FOR_A_TEST}"]
    arguments += [f"--numprocesses={num_processes}", "--max-worker-restart=50"]
    return arguments + [f"tests/gpu/{file}" for file in files]


# The tests share the GPU, because they mostly wait for the compiler. Each benchmark runs alone.
TESTS = {
    "test-kernels": pytest_arguments(
        1 / 2,
        "test_kernels.py",
        "test_quantized.py",
        "test_experts.py",
        "test_delta_net.py",
        "test_encoder.py",
    ),
    "test-models": pytest_arguments(
        3 / 8, "test_generation.py", "test_hybrids.py", "test_pooling_models.py"
    ),
    "test-serve": pytest_arguments(1 / 8, "test_serve.py"),
}
STAGES = [
    CheckStage(TESTS, seconds=230),
    CheckStage({"time-kernels": ["-m", "benchmarks.gpu.kernels"]}, seconds=45),
    CheckStage({"time-linear": ["-m", "benchmarks.gpu.linear"]}, seconds=30),
    CheckStage({"time-experts": ["-m", "benchmarks.gpu.experts"]}, seconds=30),
    CheckStage({"time-hybrids": ["-m", "benchmarks.gpu.hybrids"]}, seconds=15),
    CheckStage({"time-models": ["-m", "benchmarks.gpu.models"]}, seconds=125),
    CheckStage({"time-transformers": ["-m", "benchmarks.gpu.peer"]}, seconds=100),
]


class CheckRunner:
    """Runs parts, and writes each line of their output to the report as it comes."""

    def __init__(self, report: TextIO, env: Mapping[str, str]) -> None:
        self._report = report
        self._env = env
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, stages: Sequence[CheckStage], seconds: float) -> list[PartResult]:
        """Runs the stages in order, within `seconds` in all."""
        deadline = time.monotonic() + seconds
        results = []
        for index, stage in enumerate(stages):
            seconds_left = deadline - time.monotonic()
            reserved = sum(later.seconds for later in stages[index + 1 :])
            # A stage may use all the time that is not reserved for later stages. If there is too
            # little for all of them, they share it in proportion to their reservations.
            fair_share = seconds_left * stage.seconds / (stage.seconds + reserved)
            results += self._run_stage(stage, max(seconds_left - reserved, fair_share))
        return results

    def _run_stage(self, stage: CheckStage, seconds: float) -> list[PartResult]:
        with ThreadPoolExecutor(len(stage.parts)) as threads:
            futures = [
                threads.submit(self.run_part, name, arguments, seconds)
                for name, arguments in stage.parts.items()
            ]
            try:
                return [future.result() for future in futures]
            finally:
                # Ctrl-C does not reach the parts, because each has a session of its own.
                for process in list(self._running):
                    _signal_group(process, signal.SIGKILL)

    def run_part(self, name: str, arguments: Sequence[str], seconds: float) -> PartResult:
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
        _signal_group(process, signal.SIGKILL)  # A leftover child would keep the GPU's memory.
        self._running.discard(process)
        reader.join(_SECONDS_TO_STOP)
        result = PartResult(name, status, time.monotonic() - start, lines)
        self.announce(f"{name}: {status} after {result.seconds:.0f} s")
        return result

    def announce(self, line: str) -> None:
        """Writes a line to the terminal as well as to the report."""
        print(line, flush=True)
        self._write(line)

    def _read(self, name: str, process: subprocess.Popen[str], lines: list[str]) -> None:
        assert process.stdout
        with process:
            for line in process.stdout:
                lines.append(line.rstrip())
                self._write(f"[{name}] {lines[-1]}")

    def _write(self, line: str) -> None:
        with self._lock:
            print(line, file=self._report, flush=True)


def _signal_group(process: subprocess.Popen[str], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def choose(stages: Sequence[CheckStage], names: Sequence[str]) -> list[CheckStage]:
    """Keeps only the named parts, or all the parts if none is named."""
    if not names:
        return list(stages)
    chosen = []
    for stage in stages:
        parts = {name: arguments for name, arguments in stage.parts.items() if name in names}
        if parts:
            chosen.append(CheckStage(parts, stage.seconds))
    return chosen


def environment(wheel_folder: Path) -> dict[str, str]:
    """Returns the parts' environment. The checkout and the wheels come before what is installed."""
    paths = ROOT / "src", ROOT, wheel_folder, os.environ.get("PYTHONPATH")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "2",  # About a dozen tests run at once.
    }


def install_wheels(runner: CheckRunner, wheel_folder: Path) -> None:
    """Installs what `make gpu-wheels` fetched. If that fails, the parts use what is installed."""
    wheels = sorted(str(path) for path in WHEELS.glob("*.whl"))
    if wheels:
        options = "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={wheel_folder}"
        runner.run_part("wheels", ["-m", "pip", "install", *options, *wheels], 60)


def print_summary(results: Sequence[PartResult]) -> None:
    for result in results:
        print(f"\n{result.name}: {result.status}")
        lines = result.lines
        if result.name in TESTS:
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
    parser.add_argument("--seconds", type=float, default=_TOTAL_SECONDS, help="The total limit.")
    arguments = parser.parse_args()
    unknown = [name for name in arguments.parts if name not in names]
    if unknown:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(names)}")
    try:
        report = arguments.report.open("w")
    except OSError as error:
        parser.error(f"cannot write {arguments.report}: {error.strerror}")

    with report, tempfile.TemporaryDirectory() as wheel_folder:
        runner = CheckRunner(report, environment(Path(wheel_folder)))
        gpu = runner.run_part("gpu", ["-c", _DESCRIBE_GPU], 60)
        runner.announce("".join(gpu.lines[-1:]))
        if gpu.status != "passed":
            raise SystemExit(1)
        install_wheels(runner, Path(wheel_folder))
        seconds = arguments.seconds - (time.monotonic() - start)
        results = runner.run(choose(STAGES, arguments.parts), seconds)
    print_summary(results)
    print(f"\n{arguments.report} has the whole output.")
    if any(result.status != "passed" for result in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
