"""Output tokens per second of wall time, prefill included, beside transformers in the same run.

Flags that are not listed here go to `nanoserve serve`. Run it on a machine that is otherwise idle.
"""

import argparse
import statistics
import time

from benchmarks.cluster import Cluster
from benchmarks.contenders import Nanoserve, Transformers
from benchmarks.workloads import NAMES, Job, Workload, make_workload
from nanoserve.common.checkpoint import Checkpoint
from nanoserve.common.model_registry import load_config

_COMPARED = "single", "mixed"  # transformers has no prefix cache, and no chunked prefill
_MIB = 2**20


def measure(engine: Nanoserve | Transformers, workload: Workload) -> float:
    if workload.seen_before:
        engine.run([workload.seen_before])
    start = time.perf_counter()
    engine.run(workload.jobs)
    return workload.output_tokens / (time.perf_counter() - start)


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def report_memory(cluster: Nanoserve, model: str) -> None:
    config = load_config(Checkpoint(model))
    weights = 2 * config.num_parameters
    cache = cluster.computed_tokens * 4 * config.num_layers * config.num_kv_heads * config.head_size
    peak = cluster.peak_memory()
    print(
        f"peak memory {peak / _MIB:.0f} MiB = 16-bit weights {weights / _MIB:.0f}"
        f" + KV written {cache / _MIB:.0f} + the rest {(peak - weights - cache) / _MIB:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out transformers")
    arguments, server_flags = parser.parse_known_args()

    with Cluster(arguments.model, *server_flags) as server:
        print(f"ready in {server.seconds_to_ready:.1f} s")
        cluster = Nanoserve(server)
        peers = [] if arguments.alone else [Transformers(arguments.model)]
        for engine in cluster, *peers:
            engine.run([Job([100] * 32, 4)])
        for name in arguments.workloads:
            engines = [cluster, *(peers if name in _COMPARED else [])]
            workloads = [make_workload(name, number) for number in range(arguments.rounds)]
            rounds = [[measure(engine, each) for engine in engines] for each in workloads]
            for column, engine in enumerate(engines):
                line = f"{name:7} {engine.name:13} {summary([r[column] for r in rounds])} tokens/s"
                if column:
                    line += f"; nanoserve's ratio {summary([r[0] / r[column] for r in rounds])}"
                print(line, flush=True)
            report_memory(cluster, arguments.model)


if __name__ == "__main__":
    main()
