"""The scheduler's link to its workers: the handshake, then numbered plans and their results."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import zmq
from google.protobuf.message import DecodeError
from zmq.auth.thread import ThreadAuthenticator

from nanoserve.common.cluster.addresses import cannot_listen, is_unix, resolve
from nanoserve.common.cluster.awake_time import awake_time
from nanoserve.common.cluster.link_security import listening_key
from nanoserve.common.cluster.plan_socket import curve_keys, plan_socket, zmq_endpoint
from nanoserve.common.cluster.protocol import num_ranks, step_time_limit
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.common.telemetry.logs import DelayedWarning
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import (
    AdapterPiece,
    AdapterQuery,
    AskUsage,
    Capabilities,
    Hello,
    Plan,
    SchedulerMessage,
    Start,
    StepResult,
    Stop,
    WorkerMessage,
)
from nanoserve.scheduler_svc.server.membership import group_capabilities, objection

_POLL_MILLISECONDS = 50
_USAGE_INTERVAL_SECONDS = 1

log = logging.getLogger(__name__)


class WorkersLostError(NanoserveError):
    """A worker has gone, is stuck, or has broken the protocol. This ends the epoch."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.UNAVAILABLE, f"lost the workers: {cause}")


class _Candidate(NamedTuple):
    """A worker that has said hello, and waits for an epoch to start."""

    peer: bytes  # ZeroMQ's id for its connection
    hello: Hello


class WorkerGroup:
    """The Executor that runs plans in worker processes.

    It uses a ROUTER socket, which unlike PUB never drops a plan, and notices a missing peer. To
    test a connection, it sends a message without a body.
    """

    # `form` sets these for each epoch.
    max_in_flight: int
    capabilities: Capabilities
    text_assets: bytes  # rank 0's, for the routers
    # Whoever submits plans sets this. It answers a rank's query, and may take the seconds given.
    read_adapter_piece: Callable[[AdapterQuery, float], AdapterPiece]

    def __init__(self, settings: Settings, while_waiting: Callable[[], None]) -> None:
        """`while_waiting` is called several times a second during a wait, and may raise."""
        self._settings = settings
        self._while_waiting = while_waiting
        self.during_step: Callable[[], None] | None = None  # called many times a second, if set
        with ExitStack() as cleanup:
            self._socket = _bind(settings, cleanup)
            self.close = cleanup.pop_all().close
        self._candidates: dict[int, _Candidate] = {}  # for the next epoch, by rank
        self._next_usage_request_at = 0.0

        # The rest belongs to the current epoch.
        self._epoch = 0  # 0 between epochs
        self._peers: list[bytes] = []  # by rank
        self._num_submitted = 0
        self._in_flight: deque[tuple[int, float]] = deque()  # each step's number and time limit
        self.is_leaving = False  # whether a worker wants to shut down
        self.usage: list[RankUsage | None] = []  # the latest report of each rank

    def form(self) -> None:
        """Waits until every rank has said hello, however long that takes, and starts an epoch."""
        self._wait_for_all_ranks()
        members = [self._candidates.pop(rank) for rank in sorted(self._candidates)]
        self._epoch = secrets.randbits(63) + 1
        self._peers = [member.peer for member in members]
        self._num_submitted = 0
        self._in_flight.clear()
        self.is_leaving = False
        self.usage = [None] * len(members)

        rank_0 = members[0].hello
        self.capabilities = group_capabilities([member.hello.capabilities for member in members])
        self.text_assets = rank_0.text_assets
        # With two steps in flight, a single stage always has its next plan. A pipeline has one
        # for each stage, because more would only make the batches smaller.
        self.max_in_flight = max(self.capabilities.pipeline_parallel_size, 2)

        start = Start(num_blocks=self.capabilities.num_blocks, rendezvous=rank_0.rendezvous)
        self._broadcast(SchedulerMessage(start=start))
        for _ in self._peers:
            self._wait_for("ready", self._settings.load_timeout)

    def disband(self) -> None:
        """Ends the epoch. The workers that are still alive will say hello again."""
        for peer in self._peers:
            self._send(peer, SchedulerMessage(epoch=self._epoch, stop=Stop()))
        self._peers = []
        self._epoch = 0

    def submit(self, plan: Plan) -> None:
        plan.step = self._num_submitted
        self._num_submitted += 1
        time_limit = step_time_limit(plan, self._settings.step_timeout)
        self._in_flight.append((plan.step, time_limit))
        self._broadcast(SchedulerMessage(plan=plan))
        self._ask_for_usage_if_due()

    def collect(self) -> StepResult:
        step, time_limit = self._in_flight[0]
        result = self._wait_for("result", time_limit).result
        if result.step != step:
            raise WorkersLostError(f"step {step} was due, and step {result.step} came")
        self._in_flight.popleft()
        return result

    def check_connections(self) -> None:
        """Raises if a worker's connection has closed. Call it only while no step is in flight."""
        # Since the last check, a worker can only have reported its usage and that it is leaving.
        for _ in range(2 * len(self._peers)):
            self._receive(0)
        self._broadcast(SchedulerMessage())
        self._ask_for_usage_if_due()

    def _ask_for_usage_if_due(self) -> None:
        now = time.monotonic()
        if now > self._next_usage_request_at:
            self._next_usage_request_at = now + _USAGE_INTERVAL_SECONDS
            self._broadcast(SchedulerMessage(ask_usage=AskUsage()))

    def _wait_for_all_ranks(self) -> None:
        warning = DelayedWarning(log, self._settings)
        while not self._has_all_ranks():
            # Workers on a Unix socket need no warning, because our own supervisor watches them.
            if not is_unix(self._settings.plan_address):
                warning.note(self._describe_missing_ranks())
            self._while_waiting()
            self._receive(_POLL_MILLISECONDS)

    def _has_all_ranks(self) -> bool:
        self._drop_disconnected_candidates()
        return len(self._candidates) > 0 and len(self._candidates) == self._expected_num_ranks()

    def _expected_num_ranks(self) -> int:
        """The group's size, on which all the candidates agree, or 0 if there are none yet."""
        sizes = [num_ranks(each.hello.capabilities) for each in self._candidates.values()]
        return max(sizes, default=0)

    def _describe_missing_ranks(self) -> str:
        all_ranks = range(self._expected_num_ranks())
        missing = [str(rank) for rank in all_ranks if rank not in self._candidates]
        whom = f"rank {', '.join(missing)}" if missing else "workers"
        where = quote(self._settings.plan_address)
        advice = "unless they are loading, check their plan_address, cluster_key and rank"
        return f"still waiting for {whom} at {where}; {advice}"

    def _drop_disconnected_candidates(self) -> None:
        for rank, candidate in list(self._candidates.items()):
            if not self._is_connected(candidate.peer):
                del self._candidates[rank]

    def _on_hello(self, peer: bytes, hello: Hello) -> None:
        """Makes the worker a candidate, or refuses it. It replaces an earlier one of its rank."""
        self._drop_disconnected_candidates()
        others = [other.hello for rank, other in self._candidates.items() if rank != hello.rank]
        refusal = objection(hello, others)
        if refusal:
            log.warning("refused a worker: %s", refusal)
            self._send(peer, SchedulerMessage(refusal=refusal))
            return
        replaced = self._candidates.get(hello.rank)
        if replaced is not None:
            refusal = f"another rank {hello.rank} has joined"
            self._send(replaced.peer, SchedulerMessage(refusal=refusal))
        self._candidates[hello.rank] = _Candidate(peer, hello)
        if self._peers and all(self._is_connected(member) for member in self._peers):
            log.warning("every rank is taken, so a new rank %d waits as a spare", hello.rank)

    def _wait_for(self, body: str, seconds: float) -> WorkerMessage:
        """Returns the next message with this kind of body, and tests the connections meanwhile."""
        deadline = awake_time() + seconds
        while True:
            message = self._receive(_POLL_MILLISECONDS)
            if message.WhichOneof("body") == body:
                return message
            self._while_waiting()
            if self._in_flight and self.during_step:
                self.during_step()
            self._broadcast(SchedulerMessage())
            if awake_time() > deadline:
                raise WorkersLostError(f"no {body} within {seconds:.0f} s")

    def _receive(self, milliseconds: int) -> WorkerMessage:
        """Handles one message. Returns it if it belongs to this epoch, and else an empty one."""
        if not self._socket.poll(milliseconds):
            return WorkerMessage()
        peer, *frames = self._socket.recv_multipart()
        try:
            message = WorkerMessage.FromString(frames[-1])
        except DecodeError:
            log.warning("dropped a message that is not a worker's")
            return WorkerMessage()
        body = message.WhichOneof("body")
        if body == "hello":
            self._on_hello(peer, message.hello)
        if message.epoch != self._epoch or peer not in self._peers:
            return WorkerMessage()
        if body == "leaving":
            self.is_leaving = True
        elif body == "usage":
            self.usage[self._peers.index(peer)] = message.usage
        elif body == "adapter_query":
            # The rank waits for two thirds of the step's limit, and this must end within the rest.
            piece = self.read_adapter_piece(message.adapter_query, self._settings.step_timeout / 4)
            self._send(peer, SchedulerMessage(epoch=self._epoch, adapter_piece=piece))
        return message

    def _broadcast(self, message: SchedulerMessage) -> None:
        message.epoch = self._epoch
        for rank, peer in enumerate(self._peers):
            if not self._send(peer, message):
                raise WorkersLostError(f"rank {rank} is gone")

    def _is_connected(self, peer: bytes) -> bool:
        return self._send(peer, SchedulerMessage())

    def _send(self, peer: bytes, message: SchedulerMessage) -> bool:
        """Returns False if the worker must be given up for lost."""
        try:
            self._socket.send_multipart([peer, message.SerializeToString()], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            # Connection tests may fill the queue of a busy worker, and dropping one does no harm.
            is_queue_full = error.errno == zmq.EAGAIN
            is_connection_test = message.WhichOneof("body") is None
            return is_queue_full and is_connection_test
        return True


class _WorkerKeyCheck:
    """Lets only clients connect that have the workers' key, which comes from the cluster key.

    Without such a check, CURVE encrypts for any client that has a key of its own.
    """

    def __init__(self, cluster_key: str) -> None:
        self._public_key, _ = curve_keys(cluster_key, "worker")

    def callback(self, domain: str, key: bytes) -> bool:
        return secrets.compare_digest(key, self._public_key)


def _bind(settings: Settings, cleanup: ExitStack) -> zmq.Socket[bytes]:
    """Opens the socket to which workers connect. `cleanup` closes it and all that it needs."""
    key = listening_key(settings, settings.plan_address)
    context: zmq.Context[zmq.Socket[bytes]] = cleanup.enter_context(zmq.Context())
    if key:
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        cleanup.callback(authenticator.stop)
        authenticator.configure_curve_callback("*", _WorkerKeyCheck(key))
    socket = cleanup.enter_context(plan_socket(context, zmq.ROUTER, settings, key))
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    address = resolve(settings.plan_address)  # ZeroMQ does not look up the names that it binds
    socket.setsockopt(zmq.IPV6, address.startswith("["))
    try:
        socket.bind(zmq_endpoint(address))
    except zmq.ZMQError as error:
        raise cannot_listen(settings.plan_address, error, "plan_address") from error
    return socket
