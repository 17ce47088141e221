"""`nanoserve serve`, with tripwires in its services. It takes the same arguments.

Nearly all of a restart goes into imports: seconds of torch and transformers, against a fraction of
one for a tiny model. So this process imports everything once, and its supervisor forks the services
from it. With CHAOS_COLD set, it starts a new interpreter for each, as the real command does.
"""

import gc
import importlib
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from benchmarks import ROOT
from benchmarks.faults import tripwires
from benchmarks.faults.ledger import LEDGER_VARIABLE, Ledger
from nanoserve import supervisor
from nanoserve.cli.main import main

COLD_VARIABLE = "CHAOS_COLD"
_PRELOADED = (
    "nanoserve.router.service",
    "nanoserve.scheduler_svc.server.service",
    "nanoserve.worker.server.service",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    "transformers.models.qwen3_5.configuration_qwen3_5",
    "transformers.tokenization_utils_tokenizers",
)


class _ForkedService:
    """The part of Popen that the supervisor uses, for a child that is forked without an exec."""

    def __init__(
        self, command: list[str], env: dict[str, str], pass_fds: list[int], **_: object
    ) -> None:
        self._status: int | None = None
        self._pid = os.fork()
        if self._pid == 0:
            _run_forked(_arguments_of(command), env, heartbeat_fd=pass_fds[0])

    def kill(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status


def _run_forked(arguments: list[str], env: dict[str, str], heartbeat_fd: int) -> NoReturn:
    """Drops what an exec would drop, and runs the service. It never returns to the supervisor."""
    try:
        os.setpgid(0, 0)
        os.closerange(3, heartbeat_fd)
        os.closerange(heartbeat_fd + 1, 1024)
        os.environ.clear()
        os.environ.update(env)
        _run_service(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _start_cold(command: list[str], env: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    own_command = [sys.executable, "-m", "benchmarks.faults.server", *_arguments_of(command)]
    return subprocess.Popen(own_command, env=env, cwd=ROOT, **options)


def _arguments_of(command: list[str]) -> list[str]:
    return command[command.index("nanoserve") + 1 :]


def _run_service(arguments: list[str]) -> int:
    service = arguments[0]
    if service == "worker":
        service = f"worker {os.environ['NANOSERVE_RANK']}"
    tripwires.install(service, Ledger(Path(os.environ[LEDGER_VARIABLE])))
    return main(arguments)


def _serve(arguments: list[str]) -> int:
    is_cold = bool(os.environ.get(COLD_VARIABLE))
    if not is_cold:
        # gRPC reads this as it is imported, which here is before `main` would set it.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        for module in _PRELOADED:
            importlib.import_module(module)
        gc.freeze()  # or each fork would copy every page of them in its first full collection
    start = _start_cold if is_cold else _ForkedService
    vars(supervisor)["subprocess"] = SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL)
    return main(arguments)


if __name__ == "__main__":
    run = _serve if sys.argv[1] == "serve" else _run_service
    sys.exit(run(sys.argv[1:]))
