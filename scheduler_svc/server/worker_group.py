"""The scheduler's link to its workers: the handshake, then numbered plans and their results."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import zmq
from google.protobuf.message import DecodeError
from zmq.auth.thread import ThreadAuthenticator

from nanoserve.common.cluster.link_security import curve_keys, listening_key, plan_socket
from nanoserve.common.cluster.network import cannot_listen, is_unix, resolve, zmq_endpoint
from nanoserve.common.cluster.protocol import num_ranks, step_time_limit
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.common.telemetry.logs import SlowWarning
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import (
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
from nanoserve.scheduler_svc.server.membership import combine, objection

_POLL_MILLISECONDS = 100
_USAGE_SECONDS = 1

log = logging.getLogger(__name__)


class WorkersLostError(NanoserveError):
    def __init__(self, cause: str) -> None:
        super().__init__(Reason.UNAVAILABLE, f"lost the workers: {cause}")


class WorkerGroup:
    """An Executor. A ROUTER socket, unlike PUB, never drops a plan, and notices a missing peer."""

    max_in_flight: int
    capabilities: Capabilities
    text_assets: bytes  # from rank 0, for the routers

    def __init__(self, settings: Settings, while_waiting: Callable[[], None]) -> None:
        """`while_waiting` is called several times a second during a wait, and may raise."""
        self.is_leaving = False  # a worker wants to shut down
        self._settings = settings
        self._while_waiting = while_waiting
        with ExitStack() as cleanup:
            self._socket = _bind(settings, cleanup)
            self.close = cleanup.pop_all().close
        self._candidates: dict[int, tuple[bytes, Hello]] = {}  # for the next epoch, by rank
        self._peers: list[bytes] = []  # of this epoch, by rank
        self._epoch = 0
        self.usage: list[RankUsage | None] = []  # the latest, by rank
        self._usage_due = 0.0

    def form(self) -> None:
        """Starts an epoch, once every rank has said hello, however long that takes."""
        missing = SlowWarning(log, self._settings)
        while not self._is_complete():
            if not is_unix(self._settings.plan_address):  # else our own parent watches them
                missing.note(self._whom_we_wait_for())
            self._while_waiting()
            self._receive(_POLL_MILLISECONDS)
        ranks = [self._candidates.pop(rank) for rank in sorted(self._candidates)]
        self._peers = [peer for peer, _ in ranks]
        self._epoch, self.is_leaving = secrets.randbits(63) + 1, False
        self._num_submitted, self.usage = 0, [None] * len(ranks)
        self._in_flight: deque[tuple[int, float]] = deque()  # step numbers, and their allowances
        self.capabilities = combine([hello.capabilities for _, hello in ranks])
        self.text_assets = ranks[0][1].text_assets
        # A lone stage always has its next plan. One more in a pipeline would only shrink batches.
        self.max_in_flight = max(self.capabilities.pipeline_parallel_size, 2)
        start = Start(num_blocks=self.capabilities.num_blocks, rendezvous=ranks[0][1].rendezvous)
        self._broadcast(SchedulerMessage(start=start))
        for _ in self._peers:
            self._await("ready", self._settings.load_timeout)

    def disband(self) -> None:
        for peer in self._peers:
            self._send(peer, SchedulerMessage(epoch=self._epoch, stop=Stop()))
        self._peers, self._epoch = [], 0

    def submit(self, plan: Plan) -> None:
        plan.step = self._num_submitted
        self._num_submitted += 1
        self._in_flight.append((plan.step, step_time_limit(plan, self._settings.step_timeout)))
        self._broadcast(SchedulerMessage(plan=plan))
        self._ask_usage()

    def collect(self) -> StepResult:
        step, allowance = self._in_flight[0]
        result = self._await("result", allowance).result
        if result.step != step:
            raise WorkersLostError(f"step {step} was due, and step {result.step} came")
        self._in_flight.popleft()
        return result

    def check(self) -> None:
        """For when no step is in flight. Raises if a worker's connection has closed."""
        for _ in range(2 * len(self._peers)):  # more than they can have said since the last check
            self._receive(0)
        self._broadcast(SchedulerMessage())
        self._ask_usage()

    def _ask_usage(self) -> None:
        if (now := time.monotonic()) > self._usage_due:
            self._usage_due = now + _USAGE_SECONDS
            self._broadcast(SchedulerMessage(ask_usage=AskUsage()))

    def _whom_we_wait_for(self) -> str:
        sizes = [num_ranks(hello.capabilities) for _, hello in self._candidates.values()]
        absent = [
            str(rank) for rank in range(max(sizes, default=0)) if rank not in self._candidates
        ]
        whom = f"rank {', '.join(absent)}" if absent else "workers"
        where = quote(self._settings.plan_address)
        advice = "unless they are loading, check their plan_address, cluster_key and rank"
        return f"still waiting for {whom} at {where}; {advice}"

    def _is_complete(self) -> bool:
        self._forget_the_departed()
        sizes = {num_ranks(hello.capabilities) for _, hello in self._candidates.values()}
        return sizes == {len(self._candidates)}

    def _forget_the_departed(self) -> None:
        for rank, (peer, _) in list(self._candidates.items()):
            if not self._send(peer, SchedulerMessage()):
                del self._candidates[rank]

    def _await(self, body: str, seconds: float) -> WorkerMessage:
        deadline = time.monotonic() + seconds
        while (message := self._receive(_POLL_MILLISECONDS)).WhichOneof("body") != body:
            self._while_waiting()
            self._broadcast(SchedulerMessage())
            if time.monotonic() > deadline:
                raise WorkersLostError(f"no {body} within {seconds:.0f} s")
        return message

    def _receive(self, milliseconds: int) -> WorkerMessage:
        """The next message of this epoch, or an empty one."""
        if not self._socket.poll(milliseconds):
            return WorkerMessage()
        peer, *frames = self._socket.recv_multipart()
        try:
            message = WorkerMessage.FromString(frames[-1])
        except DecodeError:
            log.warning("dropped a message that is not a worker's")
            return WorkerMessage()
        if message.HasField("hello"):
            self._greet(peer, message.hello)
        if message.epoch != self._epoch or peer not in self._peers:
            return WorkerMessage()
        self.is_leaving |= message.HasField("leaving")
        if message.HasField("usage"):
            self.usage[self._peers.index(peer)] = message.usage
        return message

    def _greet(self, peer: bytes, hello: Hello) -> None:
        self._forget_the_departed()
        others = [other for rank, (_, other) in self._candidates.items() if rank != hello.rank]
        if refusal := objection(hello, others):
            log.warning("refused a worker: %s", refusal)
            self._send(peer, SchedulerMessage(refusal=refusal))
            return
        if earlier := self._candidates.get(hello.rank):
            self._send(
                earlier[0], SchedulerMessage(refusal=f"another rank {hello.rank} has joined")
            )
        self._candidates[hello.rank] = peer, hello
        if self._peers and all(self._send(each, SchedulerMessage()) for each in self._peers):
            log.warning("every rank is taken, so a new rank %d waits as a spare", hello.rank)

    def _broadcast(self, message: SchedulerMessage) -> None:
        message.epoch = self._epoch
        for rank, peer in enumerate(self._peers):
            if not self._send(peer, message):
                raise WorkersLostError(f"rank {rank} is gone")

    def _send(self, peer: bytes, message: SchedulerMessage) -> bool:
        try:
            self._socket.send_multipart([peer, message.SerializeToString()], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            # A busy worker's queue may fill up with mere tests of the connection.
            return error.errno == zmq.EAGAIN and message.WhichOneof("body") is None
        return True


class _OnlyOurWorkers:
    """Without an authenticator, CURVE encrypts for any client that has a key of its own."""

    def __init__(self, cluster_key: str) -> None:
        self._public_key = curve_keys(cluster_key, "worker")[0]

    def callback(self, domain: str, key: bytes) -> bool:
        return secrets.compare_digest(key, self._public_key)


def _bind(settings: Settings, cleanup: ExitStack) -> zmq.Socket[bytes]:
    key = listening_key(settings, settings.plan_address)
    context: zmq.Context[zmq.Socket[bytes]] = cleanup.enter_context(zmq.Context())
    if key:
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        cleanup.callback(authenticator.stop)
        authenticator.configure_curve_callback("*", _OnlyOurWorkers(key))
    socket = cleanup.enter_context(plan_socket(context, zmq.ROUTER, settings, key))
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    address = resolve(settings.plan_address)  # ZeroMQ does not look up the names that it binds
    socket.setsockopt(zmq.IPV6, address.startswith("["))
    try:
        socket.bind(zmq_endpoint(address))
    except zmq.ZMQError as error:
        raise cannot_listen(settings.plan_address, error) from error
    return socket
