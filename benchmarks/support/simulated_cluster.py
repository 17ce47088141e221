"""Runs real routers and schedulers around simulated workers, which have no model."""

import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

import psutil

from benchmarks.support.cluster import wait_for_log_line
from benchmarks.support.models import SMALL_MODEL
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.common.cluster.protocol import PROTOCOL_VERSION, text_assets_digest
from nanoserve.common.config.settings import Settings
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import Capabilities, Hello, Ready, StepResult, WorkerMessage
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.server.scheduler_connection import EpochOverError, SchedulerConnection

_POLL_MS = 100


class RunningRouter(NamedTuple):
    """A router of a simulated cluster that is ready for requests."""

    process: psutil.Process
    grpc_address: str
    http_address: str


class SimulatedCluster(ExitStack):
    """Add the replicas first and the routers after them. Leaving the block stops them all.

    A simulated worker is a thread of this process. It gives the routers SMALL_MODEL's tokenizer.
    """

    def __init__(self) -> None:
        super().__init__()
        self._socket_folder = self.enter_context(tempfile.TemporaryDirectory())
        checkpoint = open_checkpoint(SMALL_MODEL)
        vocab_size = checkpoint.read_config()["vocab_size"]
        self._text_assets = checkpoint.read_text_assets(vocab_size).SerializeToString()
        self._scheduler_addresses: list[str] = []
        self._scheduler_parents: list[psutil.Popen] = []
        self.workers: list[psutil.Process] = []  # those that are processes

    @property
    def schedulers(self) -> list[psutil.Process]:
        return [parent.children()[0] for parent in self._scheduler_parents]

    def add_replica(self, step_seconds: float, limits: Capabilities) -> None:
        """Starts a scheduler and its worker. `limits` has the sizes of the cache and the batch."""
        plan_address = self._add_scheduler()
        capabilities = Capabilities(
            protocol_version=PROTOCOL_VERSION,
            text_assets_digest=text_assets_digest(self._text_assets),
            task="generate",
            pipeline_parallel_size=1,
            tensor_parallel_size=1,
            cache_groups=[FULL_ATTENTION],
        )
        capabilities.MergeFrom(limits)
        hello = Hello(capabilities=capabilities, text_assets=self._text_assets)
        threading.Thread(
            target=_run_worker, args=(plan_address, hello, step_seconds), daemon=True
        ).start()

    def add_null_replica(self, settings: Settings) -> None:
        """Starts a scheduler, and a real worker process whose kernels do nothing."""
        settings = replace(settings, plan_address=self._add_scheduler())
        own_end, workers_end = map(self.enter_context, socket.socketpair())
        command = [sys.executable, "-m", "benchmarks.support.null_worker"]
        worker = psutil.Popen(
            command, stdin=workers_end.fileno(), env=settings.environment("worker")
        )
        self.callback(worker.wait)
        self.callback(own_end.close)
        self.workers.append(worker)

    def add_router(self) -> RunningRouter:
        ports = "--grpc-port", "0", "--http-port", "0"
        schedulers = ",".join(self._scheduler_addresses)
        supervisor = self._start("router", SMALL_MODEL, *ports, "--scheduler-address", schedulers)
        addresses = wait_for_log_line(supervisor, r"gRPC (\S+) and HTTP (\S+)")
        return RunningRouter(supervisor.children()[0], addresses[1], addresses[2])

    def _add_scheduler(self) -> str:
        """Returns the address for its workers."""
        address = f"unix:{self._socket_folder}/{len(self._scheduler_addresses)}"
        plan_address = f"{address}.plans"
        self._scheduler_addresses.append(address)
        flags = "--scheduler-address", address, "--plan-address", plan_address
        self._scheduler_parents.append(self._start("scheduler", *flags))
        return plan_address

    def _start(self, *arguments: str) -> psutil.Popen:
        command = [sys.executable, "-m", "nanoserve", *arguments]
        process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        self.callback(process.wait)
        self.callback(process.terminate)
        return process


def _run_worker(plan_address: str, hello: Hello, step_seconds: float) -> None:
    """Joins a scheduler, and answers one plan in every `step_seconds` with arbitrary tokens."""
    connection = SchedulerConnection(Settings(plan_address=plan_address), "127.0.0.1", RankUsage)
    with closing(connection), suppress(EpochOverError):
        connection.send(WorkerMessage(hello=hello))
        start = None
        while not start:
            start = connection.poll("start", _POLL_MS)
        connection.epoch = start.epoch
        connection.send(WorkerMessage(ready=Ready()))

        due = 0.0
        while True:
            message = connection.poll("plan", _POLL_MS)
            if not message:
                continue
            due = max(due + step_seconds, time.perf_counter())
            time.sleep(max(due - time.perf_counter(), 0))
            step = message.plan.step
            num_samples = sum(message.plan.should_sample)
            token_ids = [1000 + (step * 256 + row) % 20_000 for row in range(num_samples)]
            connection.send(WorkerMessage(result=StepResult(step=step, token_ids=token_ids)))
