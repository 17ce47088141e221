"""The settings of ports, TLS, keys and rate limits."""

from dataclasses import dataclass

from nanoserve.common.config.declarations.declare import (
    ROUTER_NOT_LLM,
    SECONDS_RANGE,
    SERVICES,
    setting,
)


@dataclass(frozen=True)
class ServerSettings:
    """How clients reach the server, and who may call it."""

    host: str = setting(
        "127.0.0.1",
        str,
        ("serve", *SERVICES),
        "The address to listen on for clients and health probes. With unix:PATH, a router serves "
        "only gRPC.",
    )
    grpc_port: int = setting(
        50051,
        int,
        ROUTER_NOT_LLM,
        "The port for gRPC. 0 picks a free port.",
        minimum=0,
        maximum=65535,
    )
    http_port: int = setting(
        8000,
        int,
        ROUTER_NOT_LLM,
        "The port for HTTP, which OpenAI's clients use. 0 picks a free port.",
        minimum=0,
        maximum=65535,
    )
    probe_port: int | None = setting(
        None,
        int,
        ("serve", *SERVICES),
        "An extra HTTP port that serves only health checks and, on a router, metrics. It never "
        "uses TLS.",
        minimum=0,
        maximum=65535,
    )
    num_routers: int = setting(
        1,
        int,
        ("serve",),
        "The number of router processes, which share the ports. Each counts rate limits and "
        "max_streams separately. More than one needs Linux.",
        minimum=1,
        maximum=64,
    )
    wait_for_all_models: bool = setting(
        False,
        bool,
        ("router",),
        "Stay not ready until every model has been ready once, and exit if one cannot be served. "
        "Without it, a router is ready while any of its models is.",
    )
    max_connection_age: float | None = setting(
        None,
        float,
        ROUTER_NOT_LLM,
        "Ask a client to reconnect once its connection is this many seconds old, so that load "
        "spreads to new routers. Open streams finish first.",
        **SECONDS_RANGE,
    )
    tls_cert: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A PEM file with the server's certificate chain. Setting it turns on TLS.",
        is_protective=True,
    )
    tls_key: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A PEM file with the private key of tls_cert.",
        is_protective=True,
    )
    tls_client_ca: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A PEM file of certificate authorities. Clients must present a certificate that one of "
        "them signed (mutual TLS).",
        is_protective=True,
    )
    api_keys: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A comma-separated list of API keys. Every call must carry one of them.",
        is_secret=True,
        minimum=8,
    )
    api_key: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A single API key, in place of api_keys. The commands that call a server send it.",
        is_secret=True,
    )
    keys_file: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A YAML file of named API keys, each with its weight, rates and models. It is reloaded "
        "when it changes.",
        is_protective=True,
    )
    allow_anonymous: bool = setting(
        False,
        bool,
        ROUTER_NOT_LLM,
        "Let a router run without API keys, even if other hosts can reach it, or if it shares a "
        "scheduler with routers that have keys.",
    )
    allowed_hosts: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "A comma-separated list of further host names that a server without API keys accepts in "
        "the Host and Origin headers.",
    )
    allowed_origins: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "The origins whose web pages may call the HTTP port (CORS), such as https://app.example, "
        "with commas between them or as a JSON list. * allows all, and needs API keys or "
        "allow_anonymous. Default: none.",
    )
    enable_tokenizer_info_endpoint: bool = setting(
        False,
        bool,
        ROUTER_NOT_LLM,
        "Serve GET /tokenizer_info, which shows callers the special tokens and the chat template.",
    )
    admin_key: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "The key for the admin API. Without it, the admin API is off.",
        is_secret=True,
        minimum=8,
    )
    metrics_key: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "The key that /metrics asks for, on every port. Without it, the metrics need no key.",
        is_secret=True,
        minimum=8,
    )
    requests_per_minute: int | None = setting(
        None,
        int,
        ROUTER_NOT_LLM,
        "The rate limit on requests for each API key. Each router counts separately.",
        is_protective=True,
    )
    tokens_per_minute: int | None = setting(
        None,
        int,
        ROUTER_NOT_LLM,
        "The rate limit on prompt and output tokens for each API key. Each router counts "
        "separately.",
        is_protective=True,
    )
    max_streams: int = setting(
        4096,
        int,
        ROUTER_NOT_LLM,
        "The maximum number of calls that a router has open at the same time. It rejects further "
        "calls as overloaded.",
    )
    max_buffer_mib: int = setting(
        128,
        int,
        ROUTER_NOT_LLM,
        "The MiB that a router may hold for large requests that are arriving, and for large "
        "replies that clients have not read. One key may use three quarters of it.",
        minimum=16,
    )
    max_waiting: int = setting(
        1024,
        int,
        ("serve", "scheduler"),
        "The maximum number of requests in a scheduler's waiting queue.",
    )
