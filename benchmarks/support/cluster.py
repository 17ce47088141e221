"""Runs a real `nanoserve serve`, for the benchmarks to send load to and to inject faults into."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import grpc
import psutil

from nanoserve.protos.admin_pb2 import GetStatusRequest, GetStatusResponse
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub

MIB = 2**20

_ADMIN_KEY = "benchmark-admin-key"
_LOG_LINES_ON_FAILURE = 40


class Cluster:
    """A router, a scheduler and workers on this machine. They are ready once this is built."""

    def __init__(
        self,
        model: str | Path | list[str],
        *flags: object,
        python: str = sys.executable,
        module: str = "nanoserve",
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`flags` go to `nanoserve serve`, and `env` is added to its environment.

        `python` decides which installation of it runs, and `module` may name a wrapper around it.
        """
        models = model if isinstance(model, list) else [str(model)]
        command = [python, "-m", module, "serve", *models]
        command += ["--grpc-port", "0", "--http-port", "0", "--admin-key", _ADMIN_KEY]
        command += [str(flag) for flag in flags]
        environment = os.environ | dict(env or {})
        start = time.perf_counter()
        self.process = psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        ready = wait_for_log_line(self.process, r"ready: .* gRPC (\S+) and HTTP (\S+)")
        self.address = ready[1]
        self.url = f"http://{ready[2]}"
        self.seconds_to_ready = time.perf_counter() - start
        self.log: list[str] = []  # the lines that it has logged since it became ready
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def services(self) -> dict[str, psutil.Process]:
        """Returns the processes by name, such as "router" or "worker 1".

        A service that is being restarted may be missing.
        """
        services = {}
        for child in self.process.children():
            with suppress(psutil.Error, IndexError, KeyError):
                name = child.cmdline()[4]
                if name == "worker":
                    name = f"worker {child.environ()['NANOSERVE_RANK']}"
                services[name] = child
        return services

    def status(self) -> GetStatusResponse:
        metadata = (("authorization", f"Bearer {_ADMIN_KEY}"),)
        with grpc.insecure_channel(self.address) as channel:
            return AdminServiceStub(channel).GetStatus(GetStatusRequest(), metadata=metadata)

    def leaked_blocks(self) -> int:
        """Counts the KV blocks that are still in use. Call it after every request has ended."""
        time.sleep(2)  # The last cancellations may still be on their way.
        load = self.status().schedulers[0].load
        assert load.total_blocks, "the workers are not there"
        return load.total_blocks - load.free_blocks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            sys.stderr.writelines(self.log[-_LOG_LINES_ON_FAILURE:])
        self.process.send_signal(signal.SIGINT)
        self.process.wait()


def wait_for_log_line(process: psutil.Popen, pattern: str) -> re.Match[str]:
    """Reads a starting service's log until a line matches, and prints the lines before it."""
    for line in process.stderr:
        if match := re.search(pattern, line):
            return match
        sys.stderr.write(line)
    raise SystemExit("the server did not start")


def peak_memory(process: psutil.Process) -> int:
    """Returns the largest resident set that the process has had, in bytes. It needs Linux."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    kibibytes = status.partition("VmHWM:")[2].split()[0]
    return 1024 * int(kibibytes)
