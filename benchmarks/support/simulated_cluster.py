"""Real routers and schedulers, around workers that have no model."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress

import psutil

from nanoserve.common.cluster.protocol import PROTOCOL_VERSION, text_assets_digest
from nanoserve.common.config.settings import Settings
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import Capabilities, Hello, Ready, StepResult, WorkerMessage
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.server.scheduler_connection import EpochOverError, SchedulerConnection

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer


class SimulatedCluster(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        checkpoint = open_checkpoint(MODEL)
        assets = checkpoint.read_text_assets(checkpoint.read_config()["vocab_size"])
        self._text_assets = assets.SerializeToString()
        self._schedulers: list[str] = []

    def add_replica(self, step_seconds: float, **limits: int) -> None:
        own = f"unix:{self._folder}/{len(self._schedulers)}"
        self._schedulers.append(own)
        self._start("scheduler", "--scheduler-address", own, "--plan-address", f"{own}.plans")
        engine = Capabilities(
            text_assets_digest=text_assets_digest(self._text_assets),
            pipeline_parallel_size=1,
            protocol_version=PROTOCOL_VERSION,
            tensor_parallel_size=1,
            **limits,
        )
        worker = (
            f"{own}.plans",
            Hello(capabilities=engine, text_assets=self._text_assets),
            step_seconds,
        )
        threading.Thread(target=_work, args=worker, daemon=True).start()

    def add_router(self) -> tuple[psutil.Process, str, str]:
        """Its process, and its gRPC and HTTP addresses, once it is ready."""
        flags = "--grpc-port", "0", "--http-port", "0"
        parent = self._start(
            "router", MODEL, *flags, "--scheduler-address", ",".join(self._schedulers)
        )
        for line in parent.stderr:
            if ready := re.search(r"gRPC (\S+) and HTTP (\S+)", line):
                return parent.children()[0], ready[1], ready[2]
            print(line, end="", file=sys.stderr)
        raise SystemExit("the router did not start")

    def _start(self, *words: str) -> psutil.Popen:
        command = sys.executable, "-m", "nanoserve", *words
        process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        self.callback(process.wait)
        self.callback(process.terminate)
        return process


def _work(address: str, hello: Hello, step_seconds: float) -> None:
    link = SchedulerConnection(Settings(plan_address=address), "127.0.0.1", RankUsage)
    with closing(link), suppress(EpochOverError):
        link.send(WorkerMessage(hello=hello))
        while not (start := link.poll("start", 100)):
            pass
        link.epoch, due = start.epoch, 0.0
        link.send(WorkerMessage(ready=Ready()))
        while True:
            if message := link.poll("plan", 100):
                due = max(due + step_seconds, time.perf_counter())
                time.sleep(max(due - time.perf_counter(), 0))
                step, count = message.plan.step, sum(message.plan.should_sample)
                token_ids = [1000 + (step * 256 + row) % 20_000 for row in range(count)]
                link.send(WorkerMessage(result=StepResult(step=step, token_ids=token_ids)))
