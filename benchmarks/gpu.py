"""A GPU's copy bandwidth, each kernel's share of it, and whole models with dummy weights.

The engine runs in this process, because a borrowed GPU machine may have neither gRPC nor ZeroMQ.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from nanoserve import LLM, SamplingParams
from nanoserve.bench.workloads import SHAPES, Job
from nanoserve.common.checkpoint import Checkpoint
from nanoserve.common.model_config import ModelConfig
from nanoserve.common.model_registry import load_config
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.interface import Batch, Draws, Heads, Norm

CONFIGS = Path(__file__).with_name("configs")
_BLOCK_SIZE = 16
_REPEATS = 10

# A name, the bytes that it must read and write, and the call.
Case = tuple[str, int, Callable[[], object]]


def seconds_per_call(kernels: TritonKernels, call: Callable[[], object], repeats: int) -> float:
    """Calls in a CUDA graph, so that launching costs nothing; the best of three."""

    def calls() -> None:
        for _ in range(repeats):
            call()

    def timed() -> float:
        torch.get_device_module(kernels.device).synchronize()
        start = time.perf_counter()
        replay()
        torch.get_device_module(kernels.device).synchronize()
        return time.perf_counter() - start

    replay = kernels.capture(calls)
    return min(timed() for _ in range(3)) / repeats


def decoding_batch(device: torch.device, sequences: int, length: int) -> Batch:
    """Each sequence's last token, with its blocks scattered over the cache."""
    blocks = sequences * length // _BLOCK_SIZE
    tables = torch.randperm(blocks, device=device).int().view(sequences, -1)
    rows = torch.arange(sequences + 1, device=device).int()
    return Batch(
        token_ids=rows[:-1],
        positions=torch.full_like(rows[:-1], length - 1),
        rotation_rows=torch.full_like(rows[:-1], length - 1),
        adapter_slots=torch.full_like(rows[:-1], -1),
        cache_slots=tables[:, -1] * _BLOCK_SIZE + _BLOCK_SIZE - 1,
        query_starts=rows,
        lengths=torch.full_like(rows[:-1], length),
        table_rows=rows[:-1],
        block_tables=tables,
        block_size=_BLOCK_SIZE,
        longest_query=1,
    )


def kernel_cases(
    kernels: TritonKernels, config: ModelConfig, dtype: torch.dtype, sequences: int, length: int
) -> Iterator[Case]:
    """All of sequences * length tokens, which should be far more than the GPU's cache holds."""
    device, tokens = kernels.device, sequences * length
    heads = Heads(config.num_heads, config.num_kv_heads, config.head_size)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    [cache] = kernels.new_cache(1, tokens, heads, dtype)
    cache.normal_()
    qkv = randn(tokens, (heads.query + 2 * heads.kv) * heads.size)
    for count in sequences, max(sequences // 32, 1):
        batch = decoding_batch(device, count, tokens // count)
        name = f"decode attention, {count} x {tokens // count}"
        yield (
            name,
            cache.nbytes,
            lambda b=batch, n=count: kernels.attention(qkv[:n], heads, cache, b),
        )

    places = torch.arange(tokens, device=device).int()
    prefill = Batch(**vars(batch) | {"rotation_rows": places % length, "cache_slots": places})
    rotations, norm = randn(length, heads.size).float(), Norm(randn(heads.size).float(), 1e-6)
    arguments = qkv, heads, (norm, norm), rotations, cache, prefill
    yield (
        "QK-norm + RoPE + cache write",
        2 * qkv.nbytes,
        lambda: kernels.rotate_and_cache(*arguments),
    )

    update = randn(tokens, config.hidden_size)
    residual, wide = update.float(), Norm(update[0].float(), 1e-6)
    moved = 2 * (update.nbytes + residual.nbytes)
    yield "residual + RMSNorm", moved, lambda: kernels.add_rms_norm(update, residual, wide)

    gate_up = randn(tokens, 2 * config.intermediate_size)
    yield "gated activation", gate_up.nbytes * 3 // 2, lambda: kernels.gated(gate_up, "silu")

    logits, ones = randn(sequences, config.vocab_size), torch.ones(sequences, device=device)
    sizes, out = (ones * config.vocab_size).int(), ones.int()
    for top_p in 1, 0.9:
        draws = Draws(ones * 0.6, ones * top_p, ones * 0, sizes * 0, sizes, ones.long())
        name = f"sampling, top_p {top_p}"
        yield name, logits.nbytes, lambda d=draws: kernels.sample(logits, d, out)


def report_kernels(
    kernels: TritonKernels, cases: Iterator[Case], copy_bytes: int, repeats: int = _REPEATS
) -> float:
    """Returns the copy bandwidth, in bytes read and written per second."""
    source, target = torch.ones(2, copy_bytes, dtype=torch.uint8, device=kernels.device)
    bandwidth = 2 * copy_bytes / seconds_per_call(kernels, lambda: target.copy_(source), repeats)
    print(f"{'copy':36} {bandwidth / 1e9:9.1f} GB/s")
    for name, size, call in cases:
        seconds = seconds_per_call(kernels, call, repeats)
        share = size / seconds / bandwidth
        print(f"{name:36} {size / seconds / 1e9:9.1f} GB/s {share:5.0%} {seconds * 1e6:9.0f} us")
    return bandwidth


def ceiling(config: ModelConfig, jobs: list[Job], bandwidth: float) -> float:
    """Tokens/s if steps did nothing but read the 16-bit weights once, and every sequence's KV."""
    token_bytes = 4 * config.num_layers * config.num_kv_heads * config.head_size
    tokens_read = sum(len(j.prompt) * j.output_tokens + math.comb(j.output_tokens, 2) for j in jobs)
    only_looked_up = 0 if config.tied_embeddings else config.vocab_size * config.hidden_size
    weight_bytes = 2 * (config.num_parameters - only_looked_up)
    size = tokens_read * token_bytes + max(job.output_tokens for job in jobs) * weight_bytes
    return sum(job.output_tokens for job in jobs) * bandwidth / size


def report_model(
    model: Path, runs: dict[str, list[Job]], bandwidth: float, **settings: object
) -> None:
    with LLM(model, load_format="dummy", **settings) as llm:
        for name, jobs in runs.items():
            options = {"temperature": 0.6, "ignore_eos": True}
            params = [SamplingParams(max_tokens=job.output_tokens, **options) for job in jobs]
            start = time.perf_counter()
            answers = llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
            seconds = time.perf_counter() - start
            assert all(answer.finish_reason == "length" for answer in answers)
            speed = sum(len(answer.token_ids) for answer in answers) / seconds
            limit = ceiling(load_config(Checkpoint(str(model))), jobs, bandwidth)
            print(
                f"{name:36} {speed:9.1f} tokens/s, {speed / limit:.0%} of the ceiling, {limit:.0f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention-backend", default="triton", help="for the whole models")
    settings = {"device": "cuda", "max_seq_len": 4096, **vars(parser.parse_args())}
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch sees none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    small, large = CONFIGS / "qwen3-0.6b", CONFIGS / "qwen2.5-7b"
    kernels = TritonKernels(torch.device("cuda"), torch.bfloat16)
    cases = kernel_cases(kernels, load_config(Checkpoint(str(small))), torch.bfloat16, 256, 1024)
    bandwidth = report_kernels(kernels, cases, copy_bytes=1 << 30)
    del kernels, cases

    report_model(small, {"gpu workload": SHAPES["gpu"].draw(0).jobs}, bandwidth, **settings)
    batches = {
        f"7B shape, batch {size}": [
            SHAPES["single"].draw(100 * size + i).jobs[0] for i in range(size)
        ]
        for size in (1, 8, 16)
    }
    report_model(large, batches, bandwidth, max_num_seqs=16, **settings)


if __name__ == "__main__":
    main()
