"""A worker's memory over a 32,000-token prompt, and a stream's gaps beside a long prompt."""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.cluster import Cluster
from nanoserve import Client, SamplingParams
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import parse_config

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS = 4  # for the memory run: working memory is that of one layer
_ONE_TOKEN = SamplingParams(max_tokens=1)


def _prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(100, 10_000), k=length)


def measure_memory() -> None:
    raw = open_checkpoint(_MODEL).read_config()
    raw |= {"max_position_embeddings": 32_768, "num_hidden_layers": _LAYERS}
    config = parse_config(raw)
    token_bytes = _LAYERS * 2 * config.num_kv_heads * config.head_size * 2
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        for length in 2000, 32_000:
            with (
                Cluster(folder, "--load-format", "dummy") as cluster,
                Client(cluster.address) as client,
            ):
                worker = cluster.services()["worker 0"]
                Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # forgets loading's peak
                before = worker.memory_info().rss
                client.generate(_prompt(length), _ONE_TOKEN)
                status = Path(f"/proc/{worker.pid}/status").read_text()
                peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
            kv = length * token_bytes
            print(
                f"{length:,} tokens: {kv / 2**20:.0f} MiB of KV,"
                f" and at most {(peak - before - kv) / 2**20:.0f} MiB more",
                flush=True,
            )


def measure_gaps(length: int, *flags: object) -> None:
    with (
        Cluster(_MODEL, *flags) as cluster,
        Client(cluster.address) as client,
        ThreadPoolExecutor() as thread,
    ):
        stream = client.stream("a", SamplingParams(ignore_eos=True))
        next(stream)
        times, answer = (
            [time.perf_counter()],
            thread.submit(client.generate, _prompt(length), _ONE_TOKEN),
        )
        while not answer.done():
            next(stream)
            times.append(time.perf_counter())
        stream.close()
        answer.result()
    gaps = sorted(1e3 * (b - a) for a, b in pairwise(times))
    print(
        f"{' '.join(map(str, flags)) or 'no limit'}: the prompt took {times[-1] - times[0]:.1f} s;"
        f" gap median {statistics.median(gaps):.0f} ms, p99 {gaps[int(0.99 * len(gaps))]:.0f} ms,"
        f" longest {gaps[-1]:.0f} ms",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gaps", type=int, nargs="+", default=[250, 100], metavar="MS")
    arguments = parser.parse_args()
    measure_memory()
    measure_gaps(8000)
    for gap in arguments.gaps:
        measure_gaps(8000, "--max-token-gap-ms", gap)


if __name__ == "__main__":
    main()
