"""The settings of devices, parallelism, scheduling and the KV cache."""

from dataclasses import dataclass

from nanoserve.common.config.declarations.declare import ROUTER, SCHEDULER, WORKER, setting


@dataclass(frozen=True)
class EngineSettings:
    """How a model is run."""

    device: str = setting(
        "auto",
        str,
        WORKER,
        "The device to run the model on. auto uses a GPU if there is one.",
        choices=("auto", "cpu", "cuda"),
    )
    attention_backend: str = setting(
        "auto",
        str,
        WORKER,
        "The attention kernels to use on a GPU. auto means triton.",
        choices=("auto", "triton", "flash-attn"),
    )
    dtype: str = setting(
        "auto",
        str,
        WORKER,
        "The data type of the weights that are not quantized. auto uses the checkpoint's, "
        "but bfloat16 for a model that would overflow float16.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    quantization: str | None = setting(
        None,
        str,
        WORKER,
        "Quantize the weights while loading them. A checkpoint that is already quantized "
        "does not need this. stored only checks that the checkpoint is quantized.",
        choices=("int8", "int4", "stored"),
    )
    kv_cache_dtype: str = setting(
        "auto",
        str,
        WORKER,
        "The data type of the KV cache. auto uses dtype, and fp8 needs a GPU.",
        choices=("auto", "int8", "fp8"),
    )
    tensor_parallel_size: int = setting(
        1, int, WORKER, "The number of workers that each layer is sharded across."
    )
    pipeline_parallel_size: int = setting(
        1,
        int,
        WORKER,
        "The number of pipeline stages that the layers are split into. Each stage has its own "
        "workers.",
    )
    speculative_model: str = setting(
        "auto",
        str,
        WORKER,
        "Where draft tokens come from: ngram (the text so far, and a request's grammar), a small "
        "model that you name, or none. auto is ngram wherever that cannot change a token.",
    )
    scheduling_policy: str = setting(
        "priority",
        str,
        SCHEDULER,
        "The order in which waiting requests start: priority, fcfs, deadline, shortest, or your "
        "own class as MODULE:CLASS.",
    )
    max_num_seqs: int = setting(
        256,
        int,
        WORKER,
        "The maximum number of sequences that run at the same time.",
        maximum=65536,
    )
    max_num_batched_tokens: int | None = setting(
        None,
        int,
        WORKER,
        "The token budget of one step. A longer prompt is prefilled in chunks. Default: 512 on a "
        "CPU (2,048 for an encoder, which takes only whole inputs), 8,192 on a GPU.",
        maximum=2**20,
    )
    max_token_gap_ms: float | None = setting(
        None,
        float,
        SCHEDULER,
        "A target for the time between the tokens of a running stream, in milliseconds. Prefill "
        "chunks are made small enough to meet it. Default: 10 times the time of a decode step, and "
        "none in `LLM`.",
        maximum=3_600_000,
    )
    max_seq_len: int | None = setting(
        None,
        int,
        WORKER,
        "The maximum length of a prompt and its answer together, in tokens. Default: the model's "
        "limit, or what the KV cache holds if that is less.",
        minimum=2,
    )
    kvcache_block_size: int | None = setting(
        None,
        int,
        WORKER,
        "The number of tokens in a KV cache block. Default: 16, or 256 with flash-attn 2.",
        choices=(16, 32, 64, 128, 256),
    )
    num_kvcache_blocks: int | None = setting(
        None,
        int,
        WORKER,
        "The size of the KV cache, in blocks of tokens in all layers. Default: enough for "
        "max_num_seqs full contexts, limited to a quarter of the free memory on a CPU, and by "
        "gpu_memory_utilization on a GPU. A model that embeds or reranks takes less.",
    )
    gpu_memory_utilization: float = setting(
        0.9,
        float,
        WORKER,
        "The fraction of each GPU's memory to use, for the model and the KV cache together.",
        minimum=0.01,
        maximum=1,
    )
    kv_cache_share: float | None = setting(
        None,
        float,
        WORKER,
        "For a model that shares its CPU or GPU with others, the fraction of the usual memory that "
        "its KV cache may take. Default: all of it, but with N models, nanoserve serve gives 1/N "
        "to each after the first.",
        minimum=0.001,
        maximum=1,
    )
    enable_prefix_caching: bool = setting(
        True,
        bool,
        ROUTER,
        "Let a request reuse the cached blocks of other requests whose prompts start alike.",
    )
    enforce_eager: bool = setting(
        False,
        bool,
        WORKER,
        "Run every step from Python, and never replay a CUDA graph or a recorded CPU step.",
    )
    cpu_kernels: str = setting(
        "auto",
        str,
        WORKER,
        "The build of the CPU kernels to use. auto picks the fastest that the processor supports.",
        choices=(
            "auto",
            *("avx512_bf16", "avx512", "avx_vnni", "avx2", "neon_dotprod", "portable"),
            "reference",
        ),
    )
    num_threads: int | None = setting(
        None,
        int,
        WORKER,
        "The number of threads in each worker. Default: the physical cores, divided among the "
        "host's workers.",
        maximum=1024,
    )
