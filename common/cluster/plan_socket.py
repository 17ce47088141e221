"""The ZeroMQ sockets that carry plans and results between a scheduler and its workers."""

from typing import NamedTuple

import zmq
from zmq.utils import z85

from nanoserve.common.cluster.addresses import is_unix, join_address, split_address
from nanoserve.common.cluster.link_security import derive_secret
from nanoserve.common.config.settings import Settings


class CurveKeys(NamedTuple):
    """A key pair for CURVE, which is ZeroMQ's encryption."""

    public: bytes
    secret: bytes


def plan_socket(
    context: zmq.Context[zmq.Socket[bytes]], kind: int, settings: Settings, key: str | None
) -> zmq.Socket[bytes]:
    """Creates the scheduler's ROUTER socket or a worker's DEALER. `key` is the cluster key."""
    is_scheduler = kind == zmq.ROUTER
    socket = context.socket(kind)
    socket.setsockopt(zmq.LINGER, 0)
    if not is_scheduler:
        # The queue has no limit, because a busy worker with a full queue would not answer pings.
        socket.setsockopt(zmq.RCVHWM, 0)
    # ZeroMQ's own thread pings the peer, and disconnects it if it stays silent.
    timeout_ms = int(settings.heartbeat_timeout * 1000)
    socket.setsockopt(zmq.HEARTBEAT_IVL, timeout_ms // 5)
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, timeout_ms)
    if key:
        own_keys = curve_keys(key, "scheduler" if is_scheduler else "worker")
        socket.setsockopt(zmq.CURVE_PUBLICKEY, own_keys.public)
        socket.setsockopt(zmq.CURVE_SECRETKEY, own_keys.secret)
        if is_scheduler:
            socket.setsockopt(zmq.CURVE_SERVER, 1)
        else:
            socket.setsockopt(zmq.CURVE_SERVERKEY, curve_keys(key, "scheduler").public)
    return socket


def curve_keys(cluster_key: str, role: str) -> CurveKeys:
    """Derives the key pair of a role, which is "scheduler" or "worker"."""
    secret = z85.encode(derive_secret(cluster_key, role))
    return CurveKeys(zmq.curve_public(secret), secret)


def zmq_endpoint(address: str) -> str:
    """Writes an address in ZeroMQ's notation."""
    if is_unix(address):
        return f"ipc://{address.removeprefix('unix:')}"
    host, port = split_address(address)
    return f"tcp://{join_address(host, port)}"
