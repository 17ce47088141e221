"""Parses and classifies addresses, which are HOST:PORT or unix:PATH."""

import errno
import os
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

_INTERNAL_DOMAINS = ".localhost", ".local", ".internal", ".svc"


def join_address(host: str, port: int) -> str:
    """An IPv6 host gets brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_host_valid = bool(host) and "/" not in host
    is_port_valid = port.isdecimal() and int(port) <= 65535
    if not (is_host_valid and is_port_valid):
        message = f"the address {quote(address)} must be HOST:PORT or unix:PATH"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return host.strip("[]"), int(port)


def is_unix(address: str) -> bool:
    return address.startswith("unix:")


def resolve(address: str) -> str:
    """Replaces the host name in an address with its first IP address."""
    if is_unix(address):
        return address
    _, port = split_address(address)
    return join_address(_look_up_ips(address)[0], port)


def is_local(address: str) -> bool:
    """Whether only this host can reach the address."""
    return is_unix(address) or all(ip_address(ip).is_loopback for ip in _look_up_ips(address))


def as_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    """Returns None if the host is a name."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_internal_name(host: str) -> bool:
    """Whether the name can only resolve on a private network."""
    return bool(host) and ("." not in host or host.endswith(_INTERNAL_DOMAINS))


def cannot_listen(address: str, error: Exception, setting: str | None = None) -> NanoserveError:
    """The error for an address that cannot be resolved or bound. `setting` gave its port."""
    error_number = getattr(error, "errno", None) or 0
    # The error numbers of a failed lookup are negative, and strerror does not know them.
    cause = os.strerror(error_number) if error_number > 0 else first_line(error)
    message = f"cannot listen on {quote(address)}: {cause}"
    if setting is None:
        return NanoserveError(Reason.CANNOT_LISTEN, message)
    is_port_at_fault = error_number in (errno.EADDRINUSE, errno.EACCES)
    if setting.endswith("_port") and not is_port_at_fault:
        setting = "host"
    advice = f"choose another with --{setting.replace('_', '-')}"
    return NanoserveError(Reason.CANNOT_LISTEN, f"{message}; {advice}", field=setting)


def _look_up_ips(address: str) -> list[str]:
    host, port = split_address(address)
    try:
        results = socket.getaddrinfo(host, port)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from error
    return [str(socket_address[0]) for *_, socket_address in results]
