"""Opens the ports that services listen on, with a clear error if that fails."""

import errno
import socket
from typing import TYPE_CHECKING

from nanoserve.common.cluster.addresses import cannot_listen, is_unix, join_address, split_address

if TYPE_CHECKING:
    import grpc


def open_listener(
    address: str, setting: str | None = None, is_shared: bool = False
) -> socket.socket:
    """Returns a listening TCP socket. An error names `setting`, which gave the port.

    If `is_shared`, other processes may listen there too, and the system deals out the connections.
    """
    host, port = split_address(address)
    try:
        family, *_, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # An IPv6 port accepts IPv4 too, as gRPC's ports do.
        is_dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            socket_address, family=family, dualstack_ipv6=is_dual_stack, reuse_port=is_shared
        )
        # Connections inherit this option. Without it, a reply's second packet waits 40 ms for an
        # acknowledgement of the first.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error, setting) from error


def listen(
    server: "grpc.Server | grpc.aio.Server",
    address: str,
    tls: "grpc.ServerCredentials | None",
    setting: str,
    is_shared: bool = False,
) -> str:
    """Binds a gRPC server, and returns the address with the port that it got."""
    # Try the port ourselves first, because gRPC does not say why it cannot bind. On a shared port,
    # that trial could take a connection from the others.
    if not (is_unix(address) or is_shared):
        open_listener(address, setting).close()
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        # Another server took the port in between, or a socket's path is at fault.
        cause = error if is_unix(address) else OSError(errno.EADDRINUSE, "")
        raise cannot_listen(address, cause, setting) from error
    if is_unix(address):
        return address
    host, _ = split_address(address)
    return join_address(host, port)
