"""The worker process. It loads the model once, and then serves one epoch after another."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from nanoserve.common.cluster.addresses import is_local, join_address
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.cluster.protocol import step_time_limit
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.common.telemetry.logs import DelayedWarning
from nanoserve.kernels.interface import RankLostError
from nanoserve.protos.worker_pb2 import (
    AdapterPiece,
    AdapterQuery,
    Hello,
    Leaving,
    Plan,
    Ready,
    Start,
    WorkerMessage,
)
from nanoserve.worker.device.devices import is_on_cpu
from nanoserve.worker.device.placement import choose_placement, confine_process
from nanoserve.worker.device.transfers import PendingResult
from nanoserve.worker.device.usage import UsageMeter
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.model_runner import ModelRunner
from nanoserve.worker.server.scheduler_connection import (
    EpochOverError,
    SchedulerConnection,
    local_host_toward,
)

_IDLE_POLL_MILLISECONDS = 500
_RENDEZVOUS_POLL_MILLISECONDS = 10
_PIECE_POLL_MILLISECONDS = 50
_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)


class Worker:
    """Connects one rank's ModelRunner to the scheduler and to the other ranks.

    When an epoch ends, the worker keeps its weights and joins the next epoch.
    """

    def __init__(self, settings: Settings, heartbeat: Heartbeat) -> None:
        if settings.rank >= settings.num_ranks:
            message = (
                f"rank is {settings.rank}, and must be below {settings.num_ranks}: "
                "tensor_parallel_size times pipeline_parallel_size"
            )
            raise NanoserveError(Reason.INVALID_SETTING, message)
        placement = choose_placement(settings, is_on_cpu(settings))
        # This comes before the weights load, so that they land in the node's memory.
        if placement.node:
            confine_process(placement.node)
        torch.set_num_threads(placement.num_threads)
        self._settings = settings
        self._heartbeat = heartbeat
        self._group = RankGroup(
            settings.rank, settings.tensor_parallel_size, settings.pipeline_parallel_size
        )
        self._runner = ModelRunner(settings, self._group, placement)
        self._meter = UsageMeter(settings.rank, self._runner.device, placement.num_threads)
        self._meter.start()
        self._unreachable_warning = DelayedWarning(log, settings)

    def run(self) -> None:
        """Serves epochs until the process is asked to shut down."""
        self._heartbeat.started()
        last_cause = ""
        while not self._heartbeat.is_draining:
            self._heartbeat.tick()
            try:
                self._serve_epoch()
            except (EpochOverError, RankLostError) as error:
                cause = str(error)
                if cause != last_cause and not self._heartbeat.is_draining:
                    log.warning("rank %d will join again: %s", self._group.rank, cause)
                last_cause = cause
            self._leave_epoch()
            time.sleep(_RETRY_SECONDS)

    def _serve_epoch(self) -> None:
        """Joins an epoch, and runs its plans until an exception ends it.

        It returns if there is no route to the scheduler, or if it must shut down before the start.
        """
        settings = self._settings
        host = local_host_toward(settings.plan_address)
        if not host:
            self._warn_unreachable("its name has no address, or there is no route")
            return
        host_for_ranks = self._host_for_ranks(host)

        with ExitStack() as cleanup:
            connection = SchedulerConnection(settings, host, lambda: self._meter.latest)
            cleanup.enter_context(closing(connection))
            self._send_hello(connection, host_for_ranks)
            start = self._wait_for_start(connection)
            if start is None:
                return
            # In a step, gloo and shared memory notice a dead rank by themselves, but NCCL does not.
            if settings.num_ranks > 1 and self._runner.collectives.own_gpu:
                cleanup.enter_context(self._exiting_if_left_behind(connection, "a collective"))
            self._start_epoch(connection, host_for_ranks, start)
            cleanup.callback(self._unreachable_warning.reset)
            self._run_plans(connection)

    def _host_for_ranks(self, host: str) -> str:
        """Returns the address at which other ranks reach this one. The scheduler uses `host`."""
        settings = self._settings
        is_started_as_a_node = settings.node_rank is not None
        if is_started_as_a_node and settings.num_local_ranks >= settings.num_ranks:
            return "127.0.0.1"  # One command runs all the ranks, so they are on this host.
        if settings.num_ranks == 1 or settings.trust_network or is_local(join_address(host, 0)):
            return host
        message = f"ranks would exchange tensors through {host}, unprotected: set trust_network"
        raise NanoserveError(Reason.INVALID_SETTING, message)

    def _send_hello(self, connection: SchedulerConnection, host_for_ranks: str) -> None:
        hello = Hello(
            rank=self._group.rank,
            capabilities=self._runner.capabilities,
            rendezvous=self._group.open_rendezvous(host_for_ranks),
            text_assets=self._runner.text_assets,
        )
        connection.send(WorkerMessage(hello=hello))

    def _wait_for_start(self, connection: SchedulerConnection) -> Start | None:
        """Waits until the scheduler has all its ranks. Returns None if asked to shut down first."""
        while True:
            message = connection.poll("start", _IDLE_POLL_MILLISECONDS)
            if message is not None:
                connection.epoch = message.epoch
                return message.start
            self._heartbeat.tick()
            if self._heartbeat.is_draining:
                return None
            if not connection.has_connected:
                self._warn_unreachable("nothing answers")

    def _start_epoch(self, connection: SchedulerConnection, host: str, start: Start) -> None:
        """Connects to the other ranks, allocates the cache, warms up, and reports Ready."""
        collectives = self._runner.collectives
        seconds = self._settings.step_timeout + collectives.rendezvous_seconds
        self._heartbeat.allow(seconds, "the ranks' rendezvous")
        pause = partial(connection.check_epoch, _RENDEZVOUS_POLL_MILLISECONDS)
        with self._exiting_if_left_behind(connection, "the rendezvous"):
            self._group.connect(host, start.rendezvous, connection.epoch, collectives, pause)
        read_adapter_piece = partial(self._read_adapter_piece, connection)
        with self._heartbeat.loading("warming up"):
            self._runner.start(start.num_blocks, connection.check_epoch, read_adapter_piece)
        connection.send(WorkerMessage(ready=Ready()))
        self._heartbeat.report_ready(ZeroMQ=self._settings.plan_address)

    def _run_plans(self, connection: SchedulerConnection) -> None:
        """Launches each plan as it comes, so a GPU has its next step before it ends the last."""
        in_flight: deque[tuple[int, PendingResult]] = deque()  # with their step numbers
        next_step = 0
        has_sent_leaving = False
        while True:
            # While steps are in flight, their time limit applies instead.
            if not in_flight:
                self._heartbeat.tick()
            if self._heartbeat.is_draining and not has_sent_leaving:
                connection.send(WorkerMessage(leaving=Leaving()))
                has_sent_leaving = True

            if in_flight:
                step, pending = in_flight[0]
                if pending.is_ready():
                    in_flight.popleft()
                    self._send_result(connection, step, pending)
                    continue

            message = connection.poll("plan", 0 if in_flight else _IDLE_POLL_MILLISECONDS)
            if message is None:
                continue
            plan = message.plan
            if plan.step != next_step:
                raise EpochOverError(f"step {next_step} was due, and step {plan.step} came")
            self._set_time_limit(plan, is_behind_other_steps=bool(in_flight))
            in_flight.append((next_step, self._runner.launch(plan)))
            next_step += 1

    def _read_adapter_piece(
        self, connection: SchedulerConnection, query: AdapterQuery
    ) -> AdapterPiece:
        """Gives up before the step counts as stuck, so that only the adapter's requests fail."""
        connection.send(WorkerMessage(adapter_query=query))
        while self._heartbeat.time_left > self._settings.step_timeout / 3:
            piece = connection.poll_adapter_piece(_PIECE_POLL_MILLISECONDS)
            if piece is not None and piece.query == query:
                return piece
        return AdapterPiece()

    def _set_time_limit(self, plan: Plan, is_behind_other_steps: bool) -> None:
        """Tells the heartbeat how long the step may take before the worker counts as stuck."""
        seconds = step_time_limit(plan, self._settings.step_timeout)
        if is_behind_other_steps:
            seconds += self._heartbeat.time_left
        self._heartbeat.allow(seconds, "a step")

    def _send_result(
        self, connection: SchedulerConnection, step: int, pending: PendingResult
    ) -> None:
        """Only the rank that samples answers the scheduler."""
        if self._group.is_sampler:
            result = pending.wait()
            result.step = step
            connection.send(WorkerMessage(result=result))

    def _leave_epoch(self) -> None:
        self._heartbeat.report_not_ready()
        self._heartbeat.allow(self._settings.step_timeout, "leaving its process group")
        self._runner.stop()
        self._group.disconnect()

    @contextmanager
    def _exiting_if_left_behind(self, connection: SchedulerConnection, wait: str) -> Iterator[None]:
        """Ends the process if the block still runs `heartbeat_timeout` after the epoch is over.

        Two kinds of wait for a dead rank never end. One is torch's, while it makes a process group.
        The other is in NCCL's kernels. Usually the host is not waiting for those, so it hears that
        the epoch is over and aborts the group. But it does wait in a step with a grammar or a draft
        model, when an adapter loads, and during the warm-up. Another thread cannot safely abort the
        group then, because the abort waits for the CUDA graphs that the main thread is using. So
        the heartbeat ends the process, which restarts at about the same time as the dead rank.
        """
        seconds = self._settings.heartbeat_timeout
        has_left_block = threading.Event()

        def watch() -> None:
            while not has_left_block.wait(seconds / 5):
                if connection.is_epoch_over() and self._heartbeat.time_left > seconds:
                    self._heartbeat.allow(seconds, f"{wait} of an epoch that is over")

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_left_block.set()
            watcher.join()

    def _warn_unreachable(self, cause: str) -> None:
        scheduler = f"the scheduler at {quote(self._settings.plan_address)}"
        message = f"cannot reach {scheduler}: {cause}; start it, or change plan_address"
        self._unreachable_warning.note(message)


def run_worker(settings: Settings, heartbeat: Heartbeat) -> None:
    Worker(settings, heartbeat).run()
