"""A worker's connection to the scheduler, for one epoch."""

import socket
import threading
from collections import deque
from collections.abc import Callable

import zmq
from google.protobuf.message import DecodeError
from zmq.utils.monitor import recv_monitor_message

from nanoserve.common.cluster.link_security import link_key, plan_socket
from nanoserve.common.cluster.network import is_unix, join_address, split_address, zmq_endpoint
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.admin_pb2 import RankUsage
from nanoserve.protos.worker_pb2 import SchedulerMessage, WorkerMessage


class EpochOverError(Exception):
    """The worker must drop what it holds for this epoch, and join the next."""


class SchedulerConnection:
    """One thread uses it; a second one may ask `is_epoch_over` meanwhile."""

    def __init__(self, settings: Settings, host: str, usage: Callable[[], RankUsage]) -> None:
        self.epoch = 0
        self.has_shaken_hands = False
        self._usage = usage
        self._lock = threading.RLock()  # a ZeroMQ socket is for one thread at a time
        self._unread: deque[SchedulerMessage] = deque()
        self._end: EpochOverError | NanoserveError | None = None  # that `is_epoch_over` met
        # `host` is this end of the link, and is on loopback if the scheduler's end is.
        own_end = settings.plan_address if is_unix(settings.plan_address) else join_address(host, 0)
        key = link_key(settings, own_end)
        self._socket = plan_socket(zmq.Context.instance(), zmq.DEALER, settings, key)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._events: zmq.Socket[bytes] = self._socket.get_monitor_socket(events)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._events, zmq.POLLIN)
        self._socket.connect(zmq_endpoint(settings.plan_address))

    def send(self, message: WorkerMessage) -> None:
        message.epoch = self.epoch
        try:
            with self._lock:
                self._socket.send(message.SerializeToString(), zmq.DONTWAIT)
        except zmq.Again:
            raise EpochOverError("lost the scheduler") from None

    def poll(self, body: str, milliseconds: int) -> SchedulerMessage | None:
        """The next message, if it has that body. Raises once the epoch is over."""
        with self._lock:
            if self._end:
                raise self._end
            if not self._unread:
                self._receive(milliseconds)
            message = self._unread.popleft() if self._unread else None
        return message if message and message.WhichOneof("body") == body else None

    def is_epoch_over(self) -> bool:
        """Reads ahead to find out, and keeps the messages for `poll`."""
        with self._lock:
            try:
                while not self._end and self._receive(0):
                    pass
            except (EpochOverError, NanoserveError) as error:
                self._end = error
            return self._end is not None

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close()
        self._socket.close()

    def _receive(self, milliseconds: int) -> bool:
        """Takes in one message or one event of the connection. False if none came."""
        readable = dict(self._poller.poll(milliseconds))
        if self._socket in readable:
            self._read()
        elif readable:
            if recv_monitor_message(self._events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.has_shaken_hands = True
            elif self.has_shaken_hands:
                raise EpochOverError("lost the scheduler")
            else:
                raise EpochOverError("it was never let in; check plan_address and cluster_key")
        return bool(readable)

    def _read(self) -> None:
        try:
            message = SchedulerMessage.FromString(self._socket.recv())
        except DecodeError:
            raise EpochOverError("the scheduler sent a damaged message") from None
        if message.HasField("refusal"):
            raise NanoserveError(Reason.MISMATCH, f"refused by the scheduler: {message.refusal}")
        if self.epoch not in (0, message.epoch):
            return
        if message.HasField("stop"):
            raise EpochOverError("the scheduler ended the epoch")
        if message.HasField("ask_usage"):
            self.send(WorkerMessage(usage=self._usage()))
        elif message.WhichOneof("body"):
            self._unread.append(message)


def host_toward(address: str) -> str | None:
    """This host's address on the way to the scheduler, where other ranks can reach it."""
    if is_unix(address):
        return "127.0.0.1"
    try:
        family, *_, where = socket.getaddrinfo(*split_address(address))[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(where)  # looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError:
        return None  # a service's name resolves only once its container has started
