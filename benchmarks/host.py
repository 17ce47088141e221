"""Measures the host's part of a step, which is the ceiling on the speed of any GPU.

First a whole cluster runs with kernels that do nothing. Then a real model decodes one stream, and
the time inside its kernels is subtracted. Those evict the interpreter from the processor's caches,
so the same Python takes longer there.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.support.light_clients import MAX_TOKENS, Messages, grpc_messages
from benchmarks.support.models import MODEL, SMALL_MODEL, raw_model_config
from benchmarks.support.simulated_cluster import SimulatedCluster
from benchmarks.support.summaries import median_and_range
from nanoserve import LLMEngine, SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.cpu.library import KernelLibrary

_WARM_UP_STEPS = 200
_BLOCK_SIZE = 16


def measure_cluster(stream_counts: list[int], num_steps: int, num_rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, SimulatedCluster() as cluster:
        # A replay takes no time however many layers it has, and one layer's cache is small.
        config = raw_model_config(SMALL_MODEL) | {"num_hidden_layers": 1}
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = Settings(
            model=folder,
            tokenizer=SMALL_MODEL,
            device="cpu",
            load_format="dummy",
            num_kvcache_blocks=max(stream_counts) * (MAX_TOKENS // _BLOCK_SIZE + 12),
        )
        cluster.add_null_replica(settings)
        router = cluster.add_router()
        [scheduler] = cluster.schedulers
        services = {"worker": cluster.workers[0], "scheduler": scheduler, "router": router.process}
        for num_streams in stream_counts:
            for _ in range(num_rounds):
                with closing(grpc_messages(router.grpc_address, num_streams)) as messages:
                    print(_time_steps(messages, num_streams, num_steps, services), flush=True)
                time.sleep(0.5)  # The router needs a moment to cancel the streams.


def _time_steps(
    messages: Messages, num_streams: int, num_steps: int, services: Mapping[str, psutil.Process]
) -> str:
    def read_steps(count: int) -> float:
        num_tokens = 0
        while num_tokens < count * num_streams:
            num_tokens += next(messages)[1]
        return num_tokens / num_streams

    read_steps(_WARM_UP_STEPS)
    before = {name: _cpu_seconds(process) for name, process in services.items()}
    start = time.perf_counter()
    steps = read_steps(num_steps)
    step_seconds = (time.perf_counter() - start) / steps
    shares = [
        f"{name} {1000 * (_cpu_seconds(process) - before[name]) / steps:.2f}"
        for name, process in services.items()
    ]
    return (
        f"{num_streams} stream(s): {1000 * step_seconds:.2f} ms a step,"
        f" {num_streams / step_seconds:,.0f} tokens/s; processor ms a step: {', '.join(shares)}"
    )


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def measure_real_steps(model: str, num_steps: int, num_rounds: int) -> None:
    kernel_seconds = 0.0
    run = KernelLibrary.run

    def timed_run(library: KernelLibrary, calls: bytes) -> None:
        nonlocal kernel_seconds
        start = time.perf_counter()
        run(library, calls)
        kernel_seconds += time.perf_counter() - start

    medians = []
    params = SamplingParams(max_tokens=num_steps, temperature=0, ignore_eos=True)
    with patch.object(KernelLibrary, "run", timed_run):
        engine = LLMEngine(model, speculative_model="none")
        for _ in range(num_rounds):
            engine.add_request("Once upon a time", params)
            host_ms = []
            while not engine.is_finished():
                kernel_seconds = 0
                start = time.perf_counter()
                engine.step()
                host_ms.append(1000 * (time.perf_counter() - start - kernel_seconds))
            medians.append(statistics.median(host_ms))
    print(f"a real step of one stream, outside its kernels: {median_and_range(medians, '.2f')} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="for the real steps")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 256])
    parser.add_argument("--steps", type=int, default=2000, help="in each round of the cluster")
    parser.add_argument("--real-steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.steps > MAX_TOKENS - 2 * _WARM_UP_STEPS:
        parser.error(f"--steps is at most {MAX_TOKENS - 2 * _WARM_UP_STEPS}")
    if arguments.streams:
        measure_cluster(arguments.streams, arguments.steps, arguments.rounds)
    if arguments.real_steps:
        measure_real_steps(arguments.model, arguments.real_steps, arguments.rounds)


if __name__ == "__main__":
    main()
