"""Every setting, declared once. Each is a keyword argument, a --flag and a NANOSERVE_* variable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from nanoserve.common.config.setting_spec import Reader, Spec
from nanoserve.common.config.variables import PREFIX, is_from_kubernetes
from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

_TEXT: tuple[Reader, ...] = ("llm", "serve", "router")
_ENGINE: tuple[Reader, ...] = ("llm", "serve", "worker")

_FRONT: tuple[Reader, ...] = ("serve", "router")
_SERVICES: tuple[Reader, ...] = ("router", "scheduler", "worker")
_SECONDS = {"low": 0.1, "high": 86400}

ALIASES = {"max_model_len": "max_seq_len"}
CLIENT_KEY_VARIABLE = "NANOSERVE_API_KEY"


def _setting(
    default: object, kind: type, readers: tuple[Reader, ...], help: str, **limits: Any
) -> Any:
    spec = Spec(kind, readers, help, **limits)
    return field(default=default, repr=not spec.is_secret, metadata={"spec": spec})


@dataclass(frozen=True)
class Settings:
    model: str = _setting("", str, (*_TEXT, "worker"), "A Hugging Face model name, or a folder.")
    revision: str | None = _setting(
        None, str, (*_TEXT, "worker"), "The hub model's branch, tag or commit. Default: main."
    )
    served_model_name: str | None = _setting(
        None, str, _TEXT, "The name that clients use. Default: the model as it was given."
    )
    chat_template: str | None = _setting(
        None, str, _TEXT, "A Jinja file to use in place of the model's chat template."
    )
    tool_format: str = _setting(
        "auto",
        str,
        _TEXT,
        "How the model writes tool calls; auto tells from the chat template.",
        choices=("auto", "hermes", "llama3"),
    )
    override_generation_config: str | None = _setting(
        None, str, _TEXT, "A JSON object whose keys replace those of generation_config.json."
    )
    allow_control_tokens: bool = _setting(
        False, bool, _TEXT, "Let control tokens typed into chat messages act as control tokens."
    )

    load_format: str = _setting(
        "safetensors",
        str,
        (*_TEXT, "worker"),
        "dummy makes random weights from config.json alone, for measuring speed.",
        choices=("safetensors", "dummy"),
    )
    lora_dir: str | None = _setting(
        None, str, (*_TEXT, "worker"), "A folder of PEFT LoRA adapters, with a subfolder for each."
    )
    max_loras: int = _setting(
        8, int, _ENGINE, "The most adapters that are loaded at once.", high=256
    )
    max_lora_rank: int = _setting(64, int, _ENGINE, "The highest rank of an adapter.", high=1024)

    device: str = _setting(
        "auto",
        str,
        _ENGINE,
        "Where the model runs; auto is a GPU if there is one.",
        choices=("auto", "cpu", "cuda"),
    )
    attention_backend: str = _setting(
        "auto",
        str,
        _ENGINE,
        "Attention on a GPU; auto is triton.",
        choices=("auto", "triton", "flash-attn"),
    )
    dtype: str = _setting(
        "auto",
        str,
        _ENGINE,
        "The type of the weights that are not quantized; auto is the checkpoint's.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    quantization: str | None = _setting(
        None,
        str,
        _ENGINE,
        "Round the weights as they load. A quantized checkpoint always runs as it is stored.",
        choices=("int8",),
    )
    kv_cache_dtype: str = _setting(
        "auto",
        str,
        _ENGINE,
        "The type of the KV cache; auto is dtype.",
        choices=("auto", "int8"),
    )
    tensor_parallel_size: int = _setting(1, int, _ENGINE, "The workers that share each layer.")
    pipeline_parallel_size: int = _setting(
        1, int, _ENGINE, "The stages that the layers are split into, each with its own workers."
    )
    speculative_model: str | None = _setting(
        None, str, _ENGINE, "Where guesses of the next tokens come from: ngram, or a small model."
    )
    scheduling_policy: str = _setting(
        "priority",
        str,
        ("llm", "serve", "scheduler"),
        "Who starts first: priority, fcfs, deadline, shortest, or your own as MODULE:CLASS.",
    )
    max_num_seqs: int = _setting(
        256, int, _ENGINE, "The most requests that run at once.", high=65536
    )
    max_num_batched_tokens: int | None = _setting(
        None,
        int,
        _ENGINE,
        "The most tokens in one step; longer prompts go in chunks. Default: 512 on a CPU, 8,192 "
        "on a GPU.",
        high=2**20,
    )
    max_token_gap_ms: float | None = _setting(
        None,
        float,
        ("llm", "serve", "scheduler"),
        "Cut prompts into chunks so small that running streams wait no longer for a token.",
        high=3_600_000,
    )
    max_seq_len: int | None = _setting(
        None,
        int,
        _ENGINE,
        "The most tokens in a request and its answer. Default: the model's limit, or what the KV "
        "cache holds.",
        low=2,
    )
    kvcache_block_size: int | None = _setting(
        None,
        int,
        _ENGINE,
        "Tokens in a KV block. Default: 16, or 256 for flash-attn 2.",
        choices=(16, 32, 64, 128, 256),
    )
    num_kvcache_blocks: int | None = _setting(
        None,
        int,
        _ENGINE,
        "Blocks in the KV cache. Default: what max_num_seqs full contexts need, if that fits in a "
        "quarter of the free memory, or within gpu_memory_utilization.",
    )
    gpu_memory_utilization: float = _setting(
        0.9, float, _ENGINE, "The share of a GPU's memory to fill.", low=0.01, high=1
    )
    enforce_eager: bool = _setting(
        False,
        bool,
        _ENGINE,
        "Run every step from Python; never replay a CUDA graph or a recorded step.",
    )
    cpu_kernels: str = _setting(
        "auto",
        str,
        _ENGINE,
        "The CPU kernels; auto is the fastest that the processor runs.",
        choices=("auto", "avx512_bf16", "avx512", "avx2", "portable", "reference"),
    )
    num_threads: int | None = _setting(
        None, int, _ENGINE, "Threads in each worker. Default: its share of the cores.", high=1024
    )

    host: str = _setting(
        "127.0.0.1",
        str,
        ("serve", *_SERVICES),
        "The address to serve clients and probes on; with unix:PATH, a router serves only gRPC.",
    )
    grpc_port: int = _setting(
        50051, int, _FRONT, "The gRPC port; 0 picks a free one.", low=0, high=65535
    )
    http_port: int = _setting(
        8000, int, _FRONT, "The HTTP port; 0 picks a free one.", low=0, high=65535
    )
    probe_port: int | None = _setting(
        None,
        int,
        ("serve", *_SERVICES),
        "An HTTP port for health alone, and on a router for metrics; never with TLS.",
        low=0,
        high=65535,
    )
    max_connection_age: float | None = _setting(
        None,
        float,
        _FRONT,
        "Seconds after which a client is asked to connect anew; its open streams finish first.",
        **_SECONDS,
    )
    tls_cert: str | None = _setting(
        None, str, _FRONT, "A PEM certificate chain; turns on TLS.", protects=True
    )
    tls_key: str | None = _setting(
        None, str, _FRONT, "The PEM private key of tls_cert.", protects=True
    )
    tls_client_ca: str | None = _setting(
        None,
        str,
        _FRONT,
        "PEM authorities; clients must show a certificate from one of them.",
        protects=True,
    )
    api_keys: str | None = _setting(
        None, str, _FRONT, "Keys, with commas between; calls must carry one.", is_secret=True, low=8
    )
    api_key: str | None = _setting(
        None, str, _FRONT, "One key, in place of api_keys. Clients read it too.", is_secret=True
    )
    allow_anonymous: bool = _setting(
        False, bool, _FRONT, "Start without keys even where other hosts or keyed routers are."
    )
    allowed_hosts: str | None = _setting(
        None,
        str,
        _FRONT,
        "Names, with commas between, that a server without keys accepts in Host and Origin.",
    )
    admin_key: str | None = _setting(
        None,
        str,
        _FRONT,
        "The key for admin calls, which are otherwise off.",
        is_secret=True,
        low=8,
    )
    requests_per_minute: int | None = _setting(
        None, int, _FRONT, "A limit for each key, on each router.", protects=True
    )
    tokens_per_minute: int | None = _setting(
        None,
        int,
        _FRONT,
        "A limit on prompt and answer tokens for each key, on each router.",
        protects=True,
    )
    max_streams: int = _setting(4096, int, _FRONT, "The most calls that a router has open.")
    max_waiting: int = _setting(
        1024, int, ("serve", "scheduler"), "The most requests that wait for their turn to start."
    )

    scheduler_address: str = _setting(
        "127.0.0.1:50052",
        str,
        ("router", "scheduler"),
        "Where routers reach the scheduler: HOST:PORT or unix:PATH. A router takes several, with "
        "commas between, and follows every address that a name has.",
    )
    plan_address: str = _setting(
        "127.0.0.1:50053",
        str,
        ("scheduler", "worker"),
        "Where workers reach the scheduler: HOST:PORT or unix:PATH.",
    )
    cluster_key: str | None = _setting(
        None,
        str,
        _SERVICES,
        "A secret that authenticates and encrypts the inner links.",
        is_secret=True,
        low=32,
    )
    cluster_key_file: str | None = _setting(
        None,
        str,
        _SERVICES,
        "In place of cluster_key: a file that holds it. The first service to start makes the file.",
        protects=True,
    )
    trust_network: bool = _setting(
        False, bool, _SERVICES, "Allow inner links that no key protects."
    )
    rank: int = _setting(0, int, ("worker",), "This worker's place in its group.", low=0)
    ranks_per_host: int | None = _setting(
        None,
        int,
        ("worker",),
        "The workers that share this host's cores, memory and GPUs. Default: all.",
    )
    node_rank: int | None = _setting(
        None,
        int,
        ("worker",),
        "In place of rank: this host's place in its group. The command then runs all the host's "
        "workers.",
        low=0,
    )

    log_format: str = _setting(
        "text",
        str,
        ("serve", *_SERVICES),
        "How log lines are written; json is one object a line.",
        choices=("text", "json"),
    )
    log_requests: bool = _setting(
        False, bool, _FRONT, "Log a line for every call, with its id, outcome, tokens and times."
    )
    otlp_endpoint: str | None = _setting(
        None,
        str,
        ("serve", "router", "scheduler"),
        "An OpenTelemetry collector's gRPC URL, such as http://localhost:4317; turns on traces.",
    )
    profile: bool = _setting(
        False,
        bool,
        ("llm", "serve", "router", "scheduler"),
        "Record from the start where the time goes.",
    )

    heartbeat_timeout: float = _setting(
        5.0,
        float,
        ("llm", "serve", *_SERVICES),
        "Seconds of silence that make a process or link dead.",
        **_SECONDS,
    )
    step_timeout: float = _setting(
        30.0,
        float,
        ("llm", "serve", *_SERVICES),
        "Seconds that make the smallest step stuck; a larger step gets more, in proportion.",
        **_SECONDS,
    )
    load_timeout: float = _setting(
        1800.0,
        float,
        ("llm", "serve", *_SERVICES),
        "Seconds allowed for loading, and for compiling.",
        **_SECONDS,
    )
    recovery_timeout: float = _setting(
        120.0,
        float,
        _FRONT,
        "Seconds that a stream waits for a scheduler before it fails.",
        **_SECONDS,
    )
    drain_timeout: float = _setting(
        25.0,
        float,
        ("serve", *_SERVICES),
        "Seconds to finish open streams after SIGTERM.",
        **_SECONDS,
    )

    @classmethod
    def resolve(
        cls, reader: Reader, given: Mapping[str, object], environ: Mapping[str, str] = os.environ
    ) -> "Settings":
        """What was given, else the environment, else the default. None counts as not given."""
        specs = specs_for(reader)
        values = {}
        for keyword, value in given.items():
            name = ALIASES.get(keyword, keyword)
            if name not in specs:
                message = f"unknown setting {quote(keyword)}{suggestion(keyword, specs)}"
                raise NanoserveError(Reason.INVALID_SETTING, message)
            if name in values and value is not None:
                raise NanoserveError(Reason.INVALID_SETTING, f"{name} is given under two names")
            if value is not None:
                values[name] = specs[name].check(keyword, value)
        for variable, text in environ.items():
            setting = VARIABLES.get(variable)
            if setting not in specs or setting in values or is_from_kubernetes(variable, text):
                continue
            if text:
                values[setting] = specs[setting].check(variable, text)
            elif specs[setting].protects or specs[setting].is_secret:
                message = f"{variable} is empty; give it a value, or unset it to go without"
                raise NanoserveError(Reason.INVALID_SETTING, message)
        if "model" in specs and "model" not in values:
            message = "no model is given: name a Hugging Face model or a folder"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        return cls(**values)

    def environment(self, reader: Reader) -> dict[str, str]:
        """This process's variables, with ours replaced by the settings that `reader` reads."""
        others = {k: v for k, v in os.environ.items() if not k.startswith(PREFIX)}
        ours = {name: getattr(self, name) for name in specs_for(reader)}
        return others | {PREFIX + k.upper(): str(v) for k, v in ours.items() if v is not None}

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def local_ranks(self) -> int:
        return self.ranks_per_host or self.num_ranks

    @property
    def draft_model(self) -> str | None:
        return None if self.speculative_model == "ngram" else self.speculative_model


SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Settings)}
VARIABLES = {PREFIX + name.upper(): ALIASES.get(name, name) for name in (*SPECS, *ALIASES)}


def specs_for(reader: Reader) -> dict[str, Spec]:
    return {name: spec for name, spec in SPECS.items() if reader in spec.readers}
