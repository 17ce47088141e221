"""The options with which gRPC servers and channels are created, where gRPC's defaults do harm."""

from urllib.parse import urlsplit

from nanoserve.common.cluster.addresses import as_ip_address, is_internal_name

GrpcOptions = list[tuple[str, int]]

# By default gRPC connects through https_proxy, which is usually set only to reach the model hub.
NO_PROXY = ("grpc.enable_http_proxy", 0)
# By default the wait between two attempts to connect grows to two minutes.
RECONNECT_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def server_options(shares_port: bool = False) -> GrpcOptions:
    """By default a second gRPC server silently shares a port that is in use."""
    return [("grpc.so_reuseport", shares_port)]


def link_options(heartbeat_timeout: float) -> GrpcOptions:
    """The options for both ends of the link between a router and a scheduler.

    Each end pings the other, and accepts any number of pings.
    """
    milliseconds = int(heartbeat_timeout * 1000)
    return [
        ("grpc.max_receive_message_length", -1),  # one message may carry many requests
        ("grpc.keepalive_time_ms", milliseconds // 2),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def proxy_options(target: str) -> GrpcOptions:
    """Turns the proxy off for a channel, unless its gRPC target or URL is a public address."""
    # A target is like "dns:///HOST:PORT", "https://HOST:PORT" or "HOST:PORT".
    authority = target.rpartition("/")[2] if ":///" in target else target.split("://")[-1]
    try:
        host = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return []  # gRPC will report what is wrong with the target
    ip = as_ip_address(host)
    is_public = ip.is_global if ip else not is_internal_name(host)
    return [] if is_public else [NO_PROXY]
