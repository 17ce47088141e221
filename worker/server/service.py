"""The worker as a process: load once, then serve one epoch after another."""

import logging
import time
from collections import deque
from contextlib import closing, nullcontext
from functools import partial

import torch

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.network import is_local, join_address
from nanoserve.common.cluster.protocol import step_time_limit
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.common.telemetry.logs import SlowWarning
from nanoserve.kernels.interface import RankLostError
from nanoserve.protos.worker_pb2 import Hello, Leaving, Ready, Start, WorkerMessage
from nanoserve.worker.device.backends import num_threads
from nanoserve.worker.device.transfers import PendingResult
from nanoserve.worker.device.usage import UsageMeter
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.model_runner import ModelRunner
from nanoserve.worker.server.scheduler_connection import (
    EpochOverError,
    SchedulerConnection,
    host_toward,
)
from nanoserve.worker.server.stuck_collective import exiting_if_stuck

_IDLE_MILLISECONDS = 500
_MEETING_MILLISECONDS = 10
_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)


class Worker:
    """One rank. It keeps its weights from epoch to epoch."""

    def __init__(self, settings: Settings, heartbeat: Heartbeat) -> None:
        if settings.rank >= (size := settings.num_ranks):
            message = f"rank is {settings.rank}, and must be below {size}: "
            message += "tensor_parallel_size times pipeline_parallel_size"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        torch.set_num_threads(num_threads(settings))
        self._settings, self._heartbeat = settings, heartbeat
        self._group = RankGroup(
            settings.rank, settings.tensor_parallel_size, settings.pipeline_parallel_size
        )
        self._runner = ModelRunner(settings, self._group)
        self._meter = UsageMeter(settings.rank, self._runner.device, num_threads(settings))
        self._meter.start()
        self._unreachable = SlowWarning(log, settings)

    def run(self) -> None:
        self._heartbeat.started()
        last_cause = ""
        while not self._heartbeat.is_draining:
            self._heartbeat.tick()
            try:
                if host := host_toward(self._settings.plan_address):
                    self._serve_epoch(host)
                else:
                    self._note_unreachable("its name has no address, or there is no route")
            except (EpochOverError, RankLostError) as error:
                if str(error) != last_cause and not self._heartbeat.is_draining:
                    log.warning("rank %d will join again: %s", self._group.rank, error)
                last_cause = str(error)
            self._heartbeat.report_not_ready()
            self._heartbeat.allow(self._settings.step_timeout, "leaving its process group")
            self._runner.stop()
            self._group.disconnect()
            time.sleep(_RETRY_SECONDS)

    def _note_unreachable(self, cause: str) -> None:
        where = f"the scheduler at {quote(self._settings.plan_address)}"
        self._unreachable.note(f"cannot reach {where}: {cause}; start it, or change plan_address")

    def _serve_epoch(self, host: str) -> None:
        settings, group, runner = self._settings, self._group, self._runner
        ranks_host = self._host_for_ranks(host)
        with closing(SchedulerConnection(settings, host, lambda: self._meter.latest)) as link:
            rendezvous = group.open_rendezvous(ranks_host)
            hello = Hello(
                rank=group.rank,
                capabilities=runner.capabilities,
                rendezvous=rendezvous,
                text_assets=runner.text_assets,
            )
            link.send(WorkerMessage(hello=hello))
            while (answer := link.poll("start", _IDLE_MILLISECONDS)) is None:
                self._heartbeat.tick()
                if self._heartbeat.is_draining:
                    return
                if not link.has_shaken_hands:
                    self._note_unreachable("nothing answers")
            link.epoch = answer.epoch
            # gloo and shared memory notice a dead rank by themselves.
            uses_nccl = settings.num_ranks > 1 and runner.collectives.own_gpu
            guard = exiting_if_stuck(link, self._heartbeat, settings.heartbeat_timeout)
            with guard if uses_nccl else nullcontext():
                self._start(link, ranks_host, answer.start)
                try:
                    self._run_plans(link)
                finally:
                    self._unreachable.reset()

    def _host_for_ranks(self, host: str) -> str:
        """Where the other ranks reach this one. `host` is where the scheduler does."""
        settings = self._settings
        if settings.node_rank is not None and settings.local_ranks >= settings.num_ranks:
            return "127.0.0.1"  # one command runs them all
        if settings.num_ranks == 1 or settings.trust_network or is_local(join_address(host, 0)):
            return host
        message = f"ranks would exchange tensors through {host}, unprotected: set trust_network"
        raise NanoserveError(Reason.INVALID_SETTING, message)

    def _start(self, link: SchedulerConnection, host: str, start: Start) -> None:
        collectives = self._runner.collectives
        self._heartbeat.allow(
            self._settings.step_timeout + collectives.rendezvous_seconds, "meeting"
        )
        pause = partial(link.poll, "stop", _MEETING_MILLISECONDS)
        self._group.connect(host, start.rendezvous, link.epoch, collectives, pause)
        with self._heartbeat.loading("warming up"):
            self._runner.start(start.num_blocks, partial(link.poll, "stop", 0))
        link.send(WorkerMessage(ready=Ready()))
        self._heartbeat.report_ready(ZeroMQ=self._settings.plan_address)

    def _run_plans(self, link: SchedulerConnection) -> None:
        """On a GPU, launches the next step while the last one is still running."""
        running: deque[tuple[int, PendingResult]] = deque()
        due, has_given_notice = 0, False
        while True:
            if not running:
                self._heartbeat.tick()
            if self._heartbeat.is_draining and not has_given_notice:
                link.send(WorkerMessage(leaving=Leaving()))
                has_given_notice = True
            if running and running[0][1].is_ready():
                step, drawn = running.popleft()
                if self._group.is_sampler:
                    (result := drawn.wait()).step = step
                    link.send(WorkerMessage(result=result))
            elif message := link.poll("plan", 0 if running else _IDLE_MILLISECONDS):
                if message.plan.step != due:
                    raise EpochOverError(f"step {due} was due, and step {message.plan.step} came")
                allowance = step_time_limit(message.plan, self._settings.step_timeout)
                earlier = self._heartbeat.time_left if running else 0
                self._heartbeat.allow(earlier + allowance, "a step")
                running.append((due, self._runner.launch(message.plan)))
                due += 1


def run_worker(settings: Settings, heartbeat: Heartbeat) -> None:
    Worker(settings, heartbeat).run()
