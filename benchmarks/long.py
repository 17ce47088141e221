"""Measures what a long prompt costs: a worker's memory, and the waits of other requests."""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.cluster import MIB, Cluster, peak_memory
from benchmarks.support.models import (
    SMALL_MODEL,
    kv_bytes_per_token,
    model_config,
    raw_model_config,
)
from benchmarks.support.targets import NO_GAP_LIMIT, NO_SPECULATION
from nanoserve import Client, SamplingParams

# The memory runs use only a few layers to save time. Layers share their working memory.
_MEMORY_RUN_CONFIG = {"num_hidden_layers": 4, "max_position_embeddings": 32_768}
_ONE_TOKEN = SamplingParams(max_tokens=1)
_CHAT_TOKENS = 40
_CHAT_PAUSE_SECONDS = 2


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


class Waits(NamedTuple):
    """What other requests saw while a long prompt was being prefilled. Times are in seconds."""

    prompt_seconds: float
    gaps: list[float]  # between one stream's tokens
    first_tokens: list[float]  # of the short chats


def run_beside_prompt(client: Client, prompt_tokens: int, has_stream: bool) -> Waits:
    """Prefills a long prompt while short chats arrive, and one stream decodes if `has_stream`."""
    token_times = []
    with ThreadPoolExecutor() as threads:
        stream = client.stream("a", SamplingParams(ignore_eos=True))
        if has_stream:
            next(stream)
        start = time.perf_counter()
        long_request = threads.submit(_seconds_to_first_token, client, prompt_tokens)
        chats = threads.submit(_time_short_chats, client, long_request)
        while has_stream and not long_request.done():
            next(stream)
            token_times.append(time.perf_counter())
        stream.close()
    gaps = [later - earlier for earlier, later in pairwise([start, *token_times])]
    return Waits(long_request.result(), gaps, chats.result())


def measure_waits(model: str, prompt_tokens: int, settings: dict[str, list[str]]) -> None:
    """Reports the waits under each setting. The first is the baseline for the prompt's time."""
    with ExitStack() as stack:
        clusters = [
            stack.enter_context(Cluster(model, *NO_SPECULATION, *flags))
            for flags in settings.values()
        ]
        clients = [stack.enter_context(Client(cluster.address)) for cluster in clusters]
        for name, client in zip(settings, clients, strict=True):
            # The machine's speed drifts, so the baseline is measured on both sides of each run.
            before = _seconds_to_first_token(clients[0], prompt_tokens)
            beside = run_beside_prompt(client, prompt_tokens, has_stream=True)
            alone = (before + _seconds_to_first_token(clients[0], prompt_tokens)) / 2
            without_stream = run_beside_prompt(client, prompt_tokens, has_stream=False)
            gaps_ms = sorted(1000 * gap for gap in beside.gaps)
            print(
                f"{name}: the prompt took {beside.prompt_seconds:.1f} s,"
                f" {beside.prompt_seconds / alone:.2f} times as long as alone;"
                f" gap median {statistics.median(gaps_ms):.0f} ms,"
                f" p99 {gaps_ms[int(0.99 * len(gaps_ms))]:.0f} ms, longest {gaps_ms[-1]:.0f} ms;"
                f" slowest short chat {1000 * max(beside.first_tokens):.0f} ms,"
                f" and {1000 * max(without_stream.first_tokens):.0f} ms without the stream",
                flush=True,
            )


def _time_short_chats(client: Client, long_request: Future[float]) -> list[float]:
    """Sends one short prompt at a time, with pauses, until the long prompt is through."""
    seconds: list[float] = []
    while not (seconds and long_request.done()):
        wait([long_request], timeout=_CHAT_PAUSE_SECONDS)
        seconds.append(_seconds_to_first_token(client, _CHAT_TOKENS))
    return seconds


def _seconds_to_first_token(client: Client, prompt_tokens: int) -> float:
    start = time.perf_counter()
    client.generate(_random_prompt(prompt_tokens), _ONE_TOKEN)
    return time.perf_counter() - start


def _random_prompt(length: int) -> list[int]:
    """Each call gives other tokens, so that no prompt is cached."""
    return random.choices(range(100, 10_000), k=length)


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
        default=[],
        metavar="MS",
        help="the values of max_token_gap_ms to try, besides no limit and the default",
    )
    arguments = parser.parse_args()
    for prompt_tokens in arguments.memory_tokens:
        measure_memory(arguments.model, prompt_tokens)
    settings = {"no limit": NO_GAP_LIMIT, "default": []}
    settings |= {f"{gap} ms": ["--max-token-gap-ms", str(gap)] for gap in arguments.gaps}
    measure_waits(arguments.model, arguments.prompt_tokens, settings)


if __name__ == "__main__":
    main()
