"""Every setting, declared once. Each is a keyword argument, a --flag and a NANOSERVE_* variable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from nanoserve.common.config.setting_checks import (
    PREFIX,
    Component,
    SettingSpec,
    is_from_kubernetes,
)
from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

# The usual groups of components that read a setting. `LLM` does the work of all three services, so
# it takes their settings too, except those that concern serving clients over a network.
_ROUTER: tuple[Component, ...] = ("llm", "serve", "router")
_SCHEDULER: tuple[Component, ...] = ("llm", "serve", "scheduler")
_WORKER: tuple[Component, ...] = ("llm", "serve", "worker")
_ROUTER_AND_WORKER: tuple[Component, ...] = ("llm", "serve", "router", "worker")
_ROUTER_NOT_LLM: tuple[Component, ...] = ("serve", "router")
_SERVICES: tuple[Component, ...] = ("router", "scheduler", "worker")

_SECONDS_RANGE = {"minimum": 0.1, "maximum": 86400}

# Other names for settings, as vLLM has them.
ALIASES = {"max_model_len": "max_seq_len"}
CLIENT_KEY_VARIABLE = "NANOSERVE_API_KEY"


def _setting(
    default: object, value_type: type, read_by: tuple[Component, ...], help: str, **limits: Any
) -> Any:
    """Declares a field of Settings. `limits` are further fields of SettingSpec."""
    spec = SettingSpec(value_type, read_by, help, **limits)
    return field(default=default, repr=not spec.is_secret, metadata={"spec": spec})


@dataclass(frozen=True)
class Settings:
    """The values of all the settings. Use `resolve` to build them from what a user gave."""

    # The model, and how text goes in and out.
    model: str = _setting(
        "",
        str,
        _ROUTER_AND_WORKER,
        "The name of a model on the Hugging Face Hub, or the path of a local model folder or GGUF "
        "file. A tag, as in OWNER/REPO:Q4_K_M, chooses among several GGUF files.",
    )
    models: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "Several models to serve behind one address, in place of model, with spaces between them. "
        "Settings for one model follow its name, as in OWNER/REPO,dtype=float32,revision=v2.",
    )
    revision: str | None = _setting(
        None,
        str,
        _ROUTER_AND_WORKER,
        "The branch, tag or commit of a model on the Hub. Default: main.",
    )
    served_model_name: str | None = _setting(
        None,
        str,
        _ROUTER,
        "The model name that clients put in their requests. Default: the value of model.",
    )
    chat_template: str | None = _setting(
        None, str, _ROUTER, "A Jinja file to use in place of the model's own chat template."
    )
    tool_format: str = _setting(
        "auto",
        str,
        _ROUTER,
        "The format in which the model writes tool calls. auto detects it from the chat template.",
        choices=(
            *("auto", "hermes", "llama3", "qwen_xml", "gemma4", "harmony", "mistral"),
            *("mistral_args", "glm", "deepseek_v3", "deepseek_v3_1", "deepseek_v3_2"),
            *("deepseek_v4", "deepseek_v4_1", "granite3", "phi4_mini"),
        ),
    )
    override_generation_config: str | None = _setting(
        None,
        str,
        _ROUTER,
        "A JSON object whose keys replace those of the model's generation_config.json, which "
        "holds the default sampling parameters.",
    )
    allow_control_tokens: bool = _setting(
        False,
        bool,
        _ROUTER,
        "Tokenize special tokens that appear in chat messages as special tokens, and not as plain "
        "text. Set this only if you trust the clients.",
    )

    # Weights and LoRA adapters.
    load_format: str = _setting(
        "safetensors",
        str,
        _ROUTER_AND_WORKER,
        "How weights are loaded. The default reads the model's files, GGUF too. dummy uses random "
        "weights and needs only config.json, which is useful for measuring speed.",
        choices=("safetensors", "dummy"),
    )
    model_impl: str = _setting(
        "auto",
        str,
        _WORKER,
        "The code that runs the model. native is nanoserve's own or a plug-in's, and transformers "
        "is that library's modules on nanoserve's kernels. auto prefers native.",
        choices=("auto", "native", "transformers"),
    )
    lora_dir: str | None = _setting(
        None,
        str,
        _ROUTER_AND_WORKER,
        "A folder of LoRA adapters in PEFT's format, with a subfolder for each. A request selects "
        "one by giving the subfolder's name as its model.",
    )
    max_loras: int = _setting(
        8,
        int,
        _WORKER,
        "The maximum number of LoRA adapters that are loaded at the same time.",
        maximum=256,
    )
    max_lora_rank: int = _setting(
        64, int, _WORKER, "The highest LoRA rank that an adapter may have.", maximum=1024
    )

    # The engine: devices, parallelism, scheduling and the KV cache.
    device: str = _setting(
        "auto",
        str,
        _WORKER,
        "The device to run the model on. auto uses a GPU if there is one.",
        choices=("auto", "cpu", "cuda"),
    )
    attention_backend: str = _setting(
        "auto",
        str,
        _WORKER,
        "The attention kernels to use on a GPU. auto means triton.",
        choices=("auto", "triton", "flash-attn"),
    )
    dtype: str = _setting(
        "auto",
        str,
        _WORKER,
        "The data type of the weights that are not quantized. auto uses the checkpoint's, "
        "but bfloat16 for a model that would overflow float16.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    quantization: str | None = _setting(
        None,
        str,
        _WORKER,
        "Quantize the weights while loading them. A checkpoint that is already quantized "
        "does not need this.",
        choices=("int8", "int4"),
    )
    kv_cache_dtype: str = _setting(
        "auto",
        str,
        _WORKER,
        "The data type of the KV cache. auto uses dtype, and fp8 needs a GPU.",
        choices=("auto", "int8", "fp8"),
    )
    tensor_parallel_size: int = _setting(
        1, int, _WORKER, "The number of workers that each layer is sharded across."
    )
    pipeline_parallel_size: int = _setting(
        1,
        int,
        _WORKER,
        "The number of pipeline stages that the layers are split into. Each stage has its own "
        "workers.",
    )
    speculative_model: str | None = _setting(
        None,
        str,
        _WORKER,
        "Turn on speculative decoding, with draft tokens from ngram (lookup in the text so far) "
        "or from the small model that you name.",
    )
    scheduling_policy: str = _setting(
        "priority",
        str,
        _SCHEDULER,
        "The order in which waiting requests start: priority, fcfs, deadline, shortest, or your "
        "own class as MODULE:CLASS.",
    )
    max_num_seqs: int = _setting(
        256,
        int,
        _WORKER,
        "The maximum number of sequences that run at the same time.",
        maximum=65536,
    )
    max_num_batched_tokens: int | None = _setting(
        None,
        int,
        _WORKER,
        "The token budget of one step. A longer prompt is prefilled in chunks. Default: 512 on a "
        "CPU (2,048 for an encoder, which takes only whole inputs), 8,192 on a GPU.",
        maximum=2**20,
    )
    max_token_gap_ms: float | None = _setting(
        None,
        float,
        _SCHEDULER,
        "A target for the time between the tokens of a running stream, in milliseconds. Prefill "
        "chunks are made small enough to meet it.",
        maximum=3_600_000,
    )
    max_seq_len: int | None = _setting(
        None,
        int,
        _WORKER,
        "The maximum length of a prompt and its answer together, in tokens. Default: the model's "
        "limit, or what the KV cache holds if that is less.",
        minimum=2,
    )
    kvcache_block_size: int | None = _setting(
        None,
        int,
        _WORKER,
        "The number of tokens in a KV cache block. Default: 16, or 256 with flash-attn 2.",
        choices=(16, 32, 64, 128, 256),
    )
    num_kvcache_blocks: int | None = _setting(
        None,
        int,
        _WORKER,
        "The size of the KV cache, in blocks of tokens in all layers. Default: enough for "
        "max_num_seqs full contexts, limited to a quarter of the free memory on a CPU, and by "
        "gpu_memory_utilization on a GPU. A model that embeds or reranks takes less.",
    )
    gpu_memory_utilization: float = _setting(
        0.9,
        float,
        _WORKER,
        "The fraction of each GPU's memory to use, for the model and the KV cache together.",
        minimum=0.01,
        maximum=1,
    )
    kv_cache_share: float | None = _setting(
        None,
        float,
        _WORKER,
        "For a model that shares its CPU or GPU with others, the fraction of the usual memory that "
        "its KV cache may take. Default: all of it, but with N models, nanoserve serve gives 1/N "
        "to each after the first.",
        minimum=0.001,
        maximum=1,
    )
    enforce_eager: bool = _setting(
        False,
        bool,
        _WORKER,
        "Run every step from Python, and never replay a CUDA graph or a recorded CPU step.",
    )
    cpu_kernels: str = _setting(
        "auto",
        str,
        _WORKER,
        "The build of the CPU kernels to use. auto picks the fastest that the processor supports.",
        choices=(
            "auto",
            *("avx512_bf16", "avx512", "avx_vnni", "avx2", "neon_dotprod", "portable"),
            "reference",
        ),
    )
    num_threads: int | None = _setting(
        None,
        int,
        _WORKER,
        "The number of threads in each worker. Default: the physical cores, divided among the "
        "host's workers.",
        maximum=1024,
    )

    # Serving clients.
    host: str = _setting(
        "127.0.0.1",
        str,
        ("serve", *_SERVICES),
        "The address to listen on for clients and health probes. With unix:PATH, a router serves "
        "only gRPC.",
    )
    grpc_port: int = _setting(
        50051,
        int,
        _ROUTER_NOT_LLM,
        "The port for gRPC. 0 picks a free port.",
        minimum=0,
        maximum=65535,
    )
    http_port: int = _setting(
        8000,
        int,
        _ROUTER_NOT_LLM,
        "The port for HTTP. 0 picks a free port.",
        minimum=0,
        maximum=65535,
    )
    probe_port: int | None = _setting(
        None,
        int,
        ("serve", *_SERVICES),
        "An extra HTTP port that serves only health checks and, on a router, metrics. It never "
        "uses TLS.",
        minimum=0,
        maximum=65535,
    )
    wait_for_all_models: bool = _setting(
        False,
        bool,
        ("router",),
        "Stay not ready until every model has been ready once, and exit if one cannot be served. "
        "Without it, a router is ready while any of its models is.",
    )
    max_connection_age: float | None = _setting(
        None,
        float,
        _ROUTER_NOT_LLM,
        "Ask a client to reconnect once its connection is this many seconds old, so that load "
        "spreads to new routers. Open streams finish first.",
        **_SECONDS_RANGE,
    )
    tls_cert: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "A PEM file with the server's certificate chain. Setting it turns on TLS.",
        is_protective=True,
    )
    tls_key: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "A PEM file with the private key of tls_cert.",
        is_protective=True,
    )
    tls_client_ca: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "A PEM file of certificate authorities. Clients must present a certificate that one of "
        "them signed (mutual TLS).",
        is_protective=True,
    )
    api_keys: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "A comma-separated list of API keys. Every call must carry one of them.",
        is_secret=True,
        minimum=8,
    )
    api_key: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "A single API key, in place of api_keys. The commands that call a server send it.",
        is_secret=True,
    )
    allow_anonymous: bool = _setting(
        False,
        bool,
        _ROUTER_NOT_LLM,
        "Let a router run without API keys, even if other hosts can reach it, or if it shares a "
        "scheduler with routers that have keys.",
    )
    allowed_hosts: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "A comma-separated list of further host names that a server without API keys accepts in "
        "the Host and Origin headers.",
    )
    allowed_origins: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "The origins whose web pages may call the HTTP port (CORS), such as https://app.example, "
        "with commas between them or as a JSON list. * allows all, and needs API keys or "
        "allow_anonymous. Default: none.",
    )
    enable_tokenizer_info_endpoint: bool = _setting(
        False,
        bool,
        _ROUTER_NOT_LLM,
        "Serve GET /tokenizer_info, which shows callers the special tokens and the chat template.",
    )
    admin_key: str | None = _setting(
        None,
        str,
        _ROUTER_NOT_LLM,
        "The key for the admin API. Without it, the admin API is off.",
        is_secret=True,
        minimum=8,
    )
    requests_per_minute: int | None = _setting(
        None,
        int,
        _ROUTER_NOT_LLM,
        "The rate limit on requests for each API key. Each router counts separately.",
        is_protective=True,
    )
    tokens_per_minute: int | None = _setting(
        None,
        int,
        _ROUTER_NOT_LLM,
        "The rate limit on prompt and output tokens for each API key. Each router counts "
        "separately.",
        is_protective=True,
    )
    max_streams: int = _setting(
        4096,
        int,
        _ROUTER_NOT_LLM,
        "The maximum number of calls that a router has open at the same time. It rejects further "
        "calls as overloaded.",
    )
    max_waiting: int = _setting(
        1024,
        int,
        ("serve", "scheduler"),
        "The maximum number of requests in a scheduler's waiting queue.",
    )

    # Connections between the services.
    scheduler_address: str = _setting(
        "127.0.0.1:50052",
        str,
        ("router", "scheduler"),
        "The address at which routers reach the scheduler: HOST:PORT or unix:PATH. A router "
        "accepts a comma-separated list, and connects to every address that a host name resolves "
        "to.",
    )
    plan_address: str = _setting(
        "127.0.0.1:50053",
        str,
        ("scheduler", "worker"),
        "The address at which workers reach the scheduler: HOST:PORT or unix:PATH.",
    )
    cluster_key: str | None = _setting(
        None,
        str,
        _SERVICES,
        "A secret, shared by all the services, that authenticates and encrypts their connections "
        "to the scheduler.",
        is_secret=True,
        minimum=32,
    )
    cluster_key_file: str | None = _setting(
        None,
        str,
        _SERVICES,
        "A file that holds the cluster key, in place of cluster_key. If it is missing, the first "
        "service to start creates it.",
        is_protective=True,
    )
    trust_network: bool = _setting(
        False,
        bool,
        _SERVICES,
        "Allow connections between the services that no cluster key protects. Set this only on a "
        "private network.",
    )
    rank: int = _setting(
        0,
        int,
        ("worker",),
        "This worker's index among the workers of its replica, from 0.",
        minimum=0,
    )
    ranks_per_host: int | None = _setting(
        None,
        int,
        ("worker",),
        "The number of workers that share this host's cores, memory and GPUs. Default: all the "
        "workers of the replica.",
    )
    node_rank: int | None = _setting(
        None,
        int,
        ("worker",),
        "This host's index among the hosts of its replica, from 0. Give it in place of rank to "
        "start all the host's workers with one command.",
        minimum=0,
    )

    # Logs, traces and profiles.
    log_format: str = _setting(
        "text",
        str,
        ("serve", *_SERVICES),
        "The format of log lines. json writes one object on each line.",
        choices=("text", "json"),
    )
    log_requests: bool = _setting(
        False,
        bool,
        _ROUTER_NOT_LLM,
        "Log one line for every call, with its id, outcome, token counts and timings.",
    )
    otlp_endpoint: str | None = _setting(
        None,
        str,
        ("serve", "router", "scheduler"),
        "The gRPC URL of an OpenTelemetry collector, such as http://localhost:4317. Setting it "
        "turns on tracing.",
    )
    profile: bool = _setting(
        False,
        bool,
        ("llm", "serve", "router", "scheduler"),
        "Record a profile, from the start, of the time spent in each stage.",
    )

    # Time limits.
    heartbeat_timeout: float = _setting(
        5.0,
        float,
        ("llm", "serve", *_SERVICES),
        "A process or a connection counts as dead after this many seconds without a heartbeat.",
        **_SECONDS_RANGE,
    )
    step_timeout: float = _setting(
        30.0,
        float,
        ("llm", "serve", *_SERVICES),
        "A small step counts as stuck after this many seconds. A larger step gets more time, in "
        "proportion to its work.",
        **_SECONDS_RANGE,
    )
    load_timeout: float = _setting(
        1800.0,
        float,
        ("llm", "serve", *_SERVICES),
        "The time limit, in seconds, for loading the model, and again for compiling and warming "
        "up.",
        **_SECONDS_RANGE,
    )
    recovery_timeout: float = _setting(
        120.0,
        float,
        _ROUTER_NOT_LLM,
        "The time, in seconds, that a stream waits for a scheduler to come back before it fails.",
        **_SECONDS_RANGE,
    )
    drain_timeout: float = _setting(
        25.0,
        float,
        ("serve", *_SERVICES),
        "The time, in seconds, that open streams get to finish after SIGTERM.",
        **_SECONDS_RANGE,
    )

    @classmethod
    def resolve(
        cls,
        component: Component,
        given: Mapping[str, object],
        environ: Mapping[str, str] = os.environ,
    ) -> "Settings":
        """Takes each setting from `given`, or else from `environ`, or else uses its default.

        Only the settings that `component` reads are accepted. None counts as not given.
        """
        specs = specs_for(component)
        values = check_keywords(given, specs)
        remaining = {name: spec for name, spec in specs.items() if name not in values}
        values |= _check_variables(environ, remaining)
        if "model" in specs and "model" not in values and "models" not in values:
            message = "no model is given: name a Hugging Face model or a folder"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        return cls(**values)

    def environment(self, component: Component) -> dict[str, str]:
        """The environment for a child process. Of our variables, it has only those that it reads.

        This keeps secrets from the services that do not need them.
        """
        environ = {name: text for name, text in os.environ.items() if not name.startswith(PREFIX)}
        for name in specs_for(component):
            value = getattr(self, name)
            if value is not None:
                environ[PREFIX + name.upper()] = str(value)
        return environ

    @property
    def model_name(self) -> str:
        """The name that clients use."""
        return self.served_model_name or self.model

    @property
    def num_ranks(self) -> int:
        """The number of workers in a replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def num_local_ranks(self) -> int:
        """The number of workers on this host."""
        return self.ranks_per_host or self.num_ranks

    @property
    def draft_model(self) -> str | None:
        """The speculative model, if it is a real model that workers must load."""
        return None if self.speculative_model == "ngram" else self.speculative_model


SPECS: dict[str, SettingSpec] = {each.name: each.metadata["spec"] for each in fields(Settings)}
# Maps each environment variable to the name of its setting.
VARIABLES = {PREFIX + name.upper(): ALIASES.get(name, name) for name in (*SPECS, *ALIASES)}


def specs_for(component: Component) -> dict[str, SettingSpec]:
    return {name: spec for name, spec in SPECS.items() if component in spec.read_by}


def check_keywords(given: Mapping[str, object], specs: Mapping[str, SettingSpec]) -> dict[str, Any]:
    """Returns the given values by their settings' names, and with their settings' types."""
    values = {}
    for keyword, value in given.items():
        name = ALIASES.get(keyword, keyword)
        if name not in specs:
            message = f"unknown setting {quote(keyword)}{suggestion(keyword, specs)}"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        if value is None:
            continue
        if name in values:
            raise NanoserveError(Reason.INVALID_SETTING, f"{name} is given under two names")
        values[name] = specs[name].check(keyword, value)
    return values


def _check_variables(
    environ: Mapping[str, str], specs: Mapping[str, SettingSpec]
) -> dict[str, Any]:
    values = {}
    for variable, text in environ.items():
        name = VARIABLES.get(variable, "")
        if name not in specs or name in values or is_from_kubernetes(variable, text):
            continue
        spec = specs[name]
        if text:
            values[name] = spec.check(variable, text)
        elif spec.is_protective or spec.is_secret:
            message = f"{variable} is empty; give it a value, or unset it to go without"
            raise NanoserveError(Reason.INVALID_SETTING, message)
    return values
