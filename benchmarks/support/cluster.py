"""A real `nanoserve serve`, for the benchmarks to drive and to disturb."""

import re
import signal
import subprocess
import sys
import threading
import time
from typing import Self

import grpc
import psutil

from nanoserve.protos.admin_pb2 import GetStatusRequest, GetStatusResponse
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub

_ADMIN_KEY = "benchmark-admin-key"


class Cluster:
    def __init__(self, model: str, *flags: object) -> None:
        start = time.perf_counter()
        fixed = "--grpc-port", 0, "--http-port", 0, "--admin-key", _ADMIN_KEY
        command = sys.executable, "-m", "nanoserve", "serve", model, *fixed, *flags
        self.process = psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
        for line in self.process.stderr:
            if ready := re.search(r"ready: .* gRPC (\S+)", line):
                self.address, self.seconds_to_ready = ready[1], time.perf_counter() - start
                break
            print(line, end="", file=sys.stderr)
        else:
            raise SystemExit("the server did not start")
        self.log: list[str] = []
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def services(self) -> dict[str, psutil.Process]:
        """By name, such as "router" or "worker 1". One that is being restarted may be missing."""
        found = {}
        for child in self.process.children():
            try:
                name = child.cmdline()[4]
                found[
                    f"worker {child.environ()['NANOSERVE_RANK']}" if name == "worker" else name
                ] = child
            except (psutil.Error, IndexError, KeyError):
                continue
        return found

    def status(self) -> GetStatusResponse:
        with grpc.insecure_channel(self.address) as channel:
            metadata = (("authorization", f"Bearer {_ADMIN_KEY}"),)
            return AdminServiceStub(channel).GetStatus(GetStatusRequest(), metadata=metadata)

    def leaked_blocks(self) -> int:
        """Once every call has ended."""
        time.sleep(2)  # for the last cancellations
        load = self.status().schedulers[0].load
        assert load.total_blocks, "the workers are not there"
        return load.total_blocks - load.free_blocks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            print(*self.log[-40:], sep="", end="", file=sys.stderr)
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
