"""Measures what a long prompt costs: a worker's memory, and the gaps in another stream's tokens."""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.support.cluster import MIB, Cluster, peak_memory
from benchmarks.support.models import (
    SMALL_MODEL,
    kv_bytes_per_token,
    model_config,
    raw_model_config,
)
from nanoserve import Client, SamplingParams

# The memory runs use only a few layers to save time. Layers share their working memory.
_MEMORY_RUN_CONFIG = {"num_hidden_layers": 4, "max_position_embeddings": 32_768}
_ONE_TOKEN = SamplingParams(max_tokens=1)


def measure_memory(model: str, prompt_tokens: int) -> None:
    """Reports how far a worker of the model's shape grows beyond the prompt's KV."""
    with tempfile.TemporaryDirectory() as folder:
        config = raw_model_config(model) | _MEMORY_RUN_CONFIG
        Path(folder, "config.json").write_text(json.dumps(config))
        kv_bytes = prompt_tokens * kv_bytes_per_token(model_config(folder))
        with (
            Cluster(folder, "--load-format", "dummy") as cluster,
            Client(cluster.address) as client,
        ):
            worker = cluster.services()["worker 0"]
            # This resets the worker's peak memory, which would otherwise be that of loading.
            Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
            bytes_before = worker.memory_info().rss
            client.generate(_random_prompt(prompt_tokens), _ONE_TOKEN)
            growth = peak_memory(worker) - bytes_before
    print(
        f"{prompt_tokens:,} tokens: {kv_bytes / MIB:.0f} MiB of KV,"
        f" and at most {(growth - kv_bytes) / MIB:.0f} MiB more",
        flush=True,
    )


def measure_gaps(model: str, prompt_tokens: int, max_gap_ms: int | None) -> None:
    """Reports the gaps between one stream's tokens while a long prompt is being prefilled."""
    flags = [] if max_gap_ms is None else ["--max-token-gap-ms", str(max_gap_ms)]
    with (
        Cluster(model, *flags) as cluster,
        Client(cluster.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        stream = client.stream("a", SamplingParams(ignore_eos=True))
        next(stream)
        token_times = [time.perf_counter()]
        long_request = threads.submit(client.generate, _random_prompt(prompt_tokens), _ONE_TOKEN)
        while not long_request.done():
            next(stream)
            token_times.append(time.perf_counter())
        stream.close()
        long_request.result()
    gaps_ms = sorted(1000 * (later - earlier) for earlier, later in pairwise(token_times))
    p99 = gaps_ms[int(0.99 * len(gaps_ms))]
    prompt_seconds = token_times[-1] - token_times[0]
    print(
        f"{' '.join(flags) or 'no limit'}: the prompt took {prompt_seconds:.1f} s;"
        f" gap median {statistics.median(gaps_ms):.0f} ms, p99 {p99:.0f} ms,"
        f" longest {gaps_ms[-1]:.0f} ms",
        flush=True,
    )


def _random_prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(100, 10_000), k=length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument(
        "--memory-tokens",
        type=int,
        nargs="*",
        default=[2000, 32_000],
        help="the prompt's length in each memory run",
    )
    parser.add_argument(
        "--prompt-tokens", type=int, default=8000, help="the prompt's length in the gap runs"
    )
    parser.add_argument(
        "--gaps",
        type=int,
        nargs="*",
        default=[250, 100],
        metavar="MS",
        help="the values of max_token_gap_ms to try, after a run without one",
    )
    arguments = parser.parse_args()
    for prompt_tokens in arguments.memory_tokens:
        measure_memory(arguments.model, prompt_tokens)
    for max_gap_ms in None, *arguments.gaps:
        measure_gaps(arguments.model, arguments.prompt_tokens, max_gap_ms)


if __name__ == "__main__":
    main()
