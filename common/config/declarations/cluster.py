"""The settings of the links between the services, their logs and their time limits."""

from dataclasses import dataclass

from nanoserve.common.config.declarations.declare import (
    ROUTER_NOT_LLM,
    SECONDS_RANGE,
    SERVICES,
    setting,
)


@dataclass(frozen=True)
class ClusterSettings:
    """How the services find and watch each other."""

    # Connections between the services.
    scheduler_address: str = setting(
        "127.0.0.1:50052",
        str,
        ("router", "scheduler"),
        "The address at which routers reach the scheduler: HOST:PORT or unix:PATH. A router "
        "accepts a comma-separated list, and connects to every address that a host name resolves "
        "to.",
    )
    plan_address: str = setting(
        "127.0.0.1:50053",
        str,
        ("scheduler", "worker"),
        "The address at which workers reach the scheduler: HOST:PORT or unix:PATH.",
    )
    cluster_key: str | None = setting(
        None,
        str,
        SERVICES,
        "A secret, shared by all the services, that authenticates and encrypts their connections "
        "to the scheduler.",
        is_secret=True,
        minimum=32,
    )
    cluster_key_file: str | None = setting(
        None,
        str,
        SERVICES,
        "A file that holds the cluster key, in place of cluster_key. If it is missing, the first "
        "service to start creates it.",
        is_protective=True,
    )
    trust_network: bool = setting(
        False,
        bool,
        SERVICES,
        "Allow connections between the services that no cluster key protects. Set this only on a "
        "private network.",
    )
    rank: int = setting(
        0,
        int,
        ("worker",),
        "This worker's index among the workers of its replica, from 0.",
        minimum=0,
    )
    ranks_per_host: int | None = setting(
        None,
        int,
        ("worker",),
        "The number of workers that share this host's cores, memory and GPUs. Default: all the "
        "workers of the replica.",
    )
    node_rank: int | None = setting(
        None,
        int,
        ("worker",),
        "This host's index among the hosts of its replica, from 0. Give it in place of rank to "
        "start all the host's workers with one command.",
        minimum=0,
    )

    # Logs, traces and profiles.
    log_format: str = setting(
        "text",
        str,
        ("serve", *SERVICES),
        "The format of log lines. json writes one object on each line.",
        choices=("text", "json"),
    )
    log_requests: bool = setting(
        False,
        bool,
        ROUTER_NOT_LLM,
        "Log one line for every call, with its id, outcome, token counts and timings.",
    )
    otlp_endpoint: str | None = setting(
        None,
        str,
        ("serve", "router", "scheduler"),
        "The gRPC URL of an OpenTelemetry collector, such as http://localhost:4317. Setting it "
        "turns on tracing.",
    )
    profile: bool = setting(
        False,
        bool,
        ("llm", "serve", "router", "scheduler"),
        "Record a profile, from the start, of the time spent in each stage.",
    )

    # Time limits.
    heartbeat_timeout: float = setting(
        5.0,
        float,
        ("llm", "serve", *SERVICES),
        "A process or a connection counts as dead after this many seconds without a heartbeat.",
        **SECONDS_RANGE,
    )
    step_timeout: float = setting(
        30.0,
        float,
        ("llm", "serve", *SERVICES),
        "A small step counts as stuck after this many seconds. A larger step gets more time, in "
        "proportion to its work.",
        **SECONDS_RANGE,
    )
    load_timeout: float = setting(
        1800.0,
        float,
        ("llm", "serve", *SERVICES),
        "The time limit, in seconds, for loading the model, and again for compiling and warming "
        "up.",
        **SECONDS_RANGE,
    )
    recovery_timeout: float = setting(
        120.0,
        float,
        ROUTER_NOT_LLM,
        "The time, in seconds, that a stream waits for a scheduler to come back before it fails.",
        **SECONDS_RANGE,
    )
    drain_timeout: float = setting(
        25.0,
        float,
        ("serve", *SERVICES),
        "The time, in seconds, that open streams get to finish after SIGTERM.",
        **SECONDS_RANGE,
    )
