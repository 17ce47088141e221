"""A worker's ZeroMQ connection to the scheduler."""

import socket
import threading
from collections import deque
from collections.abc import Callable

import zmq
from google.protobuf.message import DecodeError
from zmq.utils.monitor import recv_monitor_message

from nanoserve.common.cluster.addresses import is_unix, join_address, split_address
from nanoserve.common.cluster.link_security import link_key
from nanoserve.common.cluster.plan_socket import plan_socket, zmq_endpoint
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import AdapterPiece, SchedulerMessage, WorkerMessage


class EpochOverError(Exception):
    """The worker must drop what it holds for this epoch, and join the next."""


class SchedulerConnection:
    """Exchanges one epoch's messages with the scheduler, and raises when the epoch is over.

    It answers requests for usage by itself. One thread sends and polls, and a second thread may
    call `is_epoch_over` meanwhile.
    """

    def __init__(self, settings: Settings, host: str, read_usage: Callable[[], RankUsage]) -> None:
        """`host` is the address of this end, as `local_host_toward` gives it."""
        self.epoch = 0  # The owner sets this once Start has come.
        self.has_connected = False
        self._read_usage = read_usage
        self._lock = threading.RLock()  # Only one thread at a time may use a ZeroMQ socket.
        self._unread: deque[SchedulerMessage] = deque()
        # If `is_epoch_over` meets an error, the next `poll` raises it.
        self._deferred_error: EpochOverError | NanoserveError | None = None

        # The key depends on whether the scheduler is on loopback. If it is, so is this end.
        plan_address = settings.plan_address
        local_address = plan_address if is_unix(plan_address) else join_address(host, 0)
        key = link_key(settings, local_address)
        self._socket = plan_socket(zmq.Context.instance(), zmq.DEALER, settings, key)
        self._socket.setsockopt(zmq.IPV6, ":" in host)

        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor: zmq.Socket[bytes] = self._socket.get_monitor_socket(events)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._socket.connect(zmq_endpoint(plan_address))

    def send(self, message: WorkerMessage) -> None:
        message.epoch = self.epoch
        try:
            with self._lock:
                self._socket.send(message.SerializeToString(), zmq.DONTWAIT)
        except zmq.Again:
            raise EpochOverError("lost the scheduler") from None

    def poll(self, body: str, milliseconds: int) -> SchedulerMessage | None:
        """Waits for the next message. It is returned if it has the named body, and else dropped."""
        with self._lock:
            if self._deferred_error:
                raise self._deferred_error
            if not self._unread:
                self._receive(milliseconds)
            if not self._unread:
                return None
            message = self._unread.popleft()
        return message if message.WhichOneof("body") == body else None

    def poll_adapter_piece(self, milliseconds: int) -> AdapterPiece | None:
        """Waits for the answer to an AdapterQuery. Plans that come first are kept for `poll`."""
        with self._lock:
            if self._deferred_error:
                raise self._deferred_error
            if not any(message.HasField("adapter_piece") for message in self._unread):
                self._receive(milliseconds)
            for message in self._unread:
                if message.HasField("adapter_piece"):
                    self._unread.remove(message)
                    return message.adapter_piece
        return None

    def check_epoch(self, milliseconds: int = 0) -> None:
        """Raises if the epoch is over. It drops other messages, so use it only before Ready."""
        self.poll("stop", milliseconds)

    def is_epoch_over(self) -> bool:
        """Reads all the waiting messages to find out, and keeps them for `poll`."""
        with self._lock:
            if self._deferred_error:
                return True
            try:
                while self._receive(0):
                    pass
            except (EpochOverError, NanoserveError) as error:
                self._deferred_error = error
                return True
            return False

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()

    def _receive(self, milliseconds: int) -> bool:
        """Handles one message or one connection event. Returns false if none came in time."""
        readable = dict(self._poller.poll(milliseconds))
        if self._socket in readable:
            self._receive_message()
        elif readable:
            self._receive_event()
        return bool(readable)

    def _receive_message(self) -> None:
        try:
            message = SchedulerMessage.FromString(self._socket.recv())
        except DecodeError:
            raise EpochOverError("the scheduler sent a damaged message") from None
        if message.HasField("refusal"):
            raise NanoserveError(Reason.MISMATCH, f"refused by the scheduler: {message.refusal}")
        is_from_another_epoch = self.epoch != 0 and message.epoch != self.epoch
        if is_from_another_epoch:
            return
        if message.HasField("stop"):
            raise EpochOverError("the scheduler ended the epoch")
        if message.HasField("ask_usage"):
            self.send(WorkerMessage(usage=self._read_usage()))
        elif message.WhichOneof("body"):
            self._unread.append(message)

    def _receive_event(self) -> None:
        event = recv_monitor_message(self._monitor)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.has_connected = True
        elif self.has_connected:
            raise EpochOverError("lost the scheduler")
        else:
            raise EpochOverError("the handshake failed; check plan_address and cluster_key")


def local_host_toward(address: str) -> str | None:
    """Returns this host's IP address on the route to `address`, or None if there is no route."""
    if is_unix(address):
        return "127.0.0.1"
    try:
        family, *_, destination = socket.getaddrinfo(*split_address(address))[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(destination)  # With UDP, this looks up the route and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:
        return None  # A service's name resolves only once its container has started.
