"""Addresses, and the gRPC servers and channels that every service sets up the same way."""

import os
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

if TYPE_CHECKING:
    import grpc

MAX_REQUEST_BYTES = 8 << 20
_INTERNAL_DOMAINS = ".localhost", ".local", ".internal", ".svc"

Options = list[tuple[str, int]]

# By default two gRPC servers share a port without a word.
SERVER_OPTIONS = [("grpc.so_reuseport", 0)]
# gRPC would dial through https_proxy, which is usually set for the hub's sake.
NO_PROXY = ("grpc.enable_http_proxy", 0)
# By default the wait between two attempts to connect grows to two minutes.
RECONNECT_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def front_options(max_streams: int, max_connection_age: float | None) -> Options:
    options = [
        *SERVER_OPTIONS,
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        # gRPC would cancel calls in a burst, before the gate can admit them or say why not.
        ("grpc.server.max_pending_requests", 2 * max_streams),
        ("grpc.server.max_pending_requests_hard_limit", 4 * max_streams),
    ]
    if max_connection_age:  # the grace for open streams is endless by default
        options.append(("grpc.max_connection_age_ms", int(max_connection_age * 1000)))
    return options


def link_options(heartbeat_timeout: float) -> Options:
    """For both ends of a router's link: each pings the other, and allows the other's pings."""
    milliseconds = int(heartbeat_timeout * 1000)
    return [
        ("grpc.max_receive_message_length", -1),  # one message may carry many requests
        ("grpc.keepalive_time_ms", milliseconds // 2),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def join_address(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        message = f"the address {quote(address)} must be HOST:PORT or unix:PATH"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return host.strip("[]"), int(port)


def is_unix(address: str) -> bool:
    return address.startswith("unix:")


def resolve(address: str) -> str:
    """The address with a number in place of a host name."""
    if is_unix(address):
        return address
    return join_address(_look_up(address)[0], split_address(address)[1])


def is_local(address: str) -> bool:
    """Whether no other host can reach it."""
    return is_unix(address) or all(ip_address(each).is_loopback for each in _look_up(address))


def _look_up(address: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(*split_address(address))]
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from error


def as_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback_name(host: str) -> bool:
    number = as_ip_address(host)
    return number.is_loopback if number else f".{host}".endswith(".localhost")


def is_internal_name(host: str) -> bool:
    """Whether the name can only resolve on a private network."""
    return bool(host) and ("." not in host or host.endswith(_INTERNAL_DOMAINS))


def proxy_options(target: str) -> Options:
    """For a channel to a gRPC target or a URL: only a public address is dialled through a proxy."""
    authority = target.rpartition("/")[2] if ":///" in target else target.split("://")[-1]
    try:
        host = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return []  # gRPC will say what is wrong with it
    number = as_ip_address(host)
    is_public = number.is_global if number else not is_internal_name(host)
    return [] if is_public else [NO_PROXY]


def zmq_endpoint(address: str) -> str:
    if is_unix(address):
        return f"ipc://{address.removeprefix('unix:')}"
    return f"tcp://{join_address(*split_address(address))}"


def open_listener(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # as gRPC's ports are
        listener = socket.create_server(where, family=family, dualstack_ipv6=is_dual)
        # Connections inherit it. Otherwise a reply's second packet waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from error


def listen(
    server: "grpc.Server | grpc.aio.Server", address: str, tls: "grpc.ServerCredentials | None"
) -> str:
    """Binds the server, and returns the address with the port that it got."""
    if not is_unix(address):
        open_listener(address).close()  # gRPC would not say why it failed
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise cannot_listen(address, error) from error
    return address if is_unix(address) else join_address(split_address(address)[0], port)


def cannot_listen(address: str, error: Exception) -> NanoserveError:
    code = getattr(error, "errno", None) or 0
    cause = os.strerror(code) if code > 0 else first_line(error)
    return NanoserveError(Reason.CANNOT_LISTEN, f"cannot listen on {quote(address)}: {cause}")
