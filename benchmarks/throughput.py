"""Compares a whole cluster with other engines, in output tokens per second, prefill included."""

import json
import statistics
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

from benchmarks.peers.precisions import stored_bits
from benchmarks.peers.selection import (
    OURS,
    EngineSpeeds,
    SelectedEngine,
    make_parser,
    start_engines,
)
from benchmarks.support.comparison import measure_round
from benchmarks.support.limits import LIMIT_NAME, LimitsProbe, Roofline
from benchmarks.support.models import model_config
from benchmarks.support.summaries import median_and_range, ratio_and_interval
from benchmarks.support.targets import CPU_WORKLOADS
from nanoserve.bench.workloads import SHAPES


def measure(
    workload_name: str,
    engines: list[SelectedEngine],
    num_rounds: int,
    probe: LimitsProbe,
    model: str,
) -> EngineSpeeds:
    config = model_config(model)
    results: EngineSpeeds = {str(engine.bits): {} for engine in engines}
    sides = [engine.as_side() for engine in engines]
    for round_number in range(1, num_rounds + 1):
        # The token ids are new, because a --url peer keeps its prefix cache from run to run.
        workload = SHAPES[workload_name].make_workload(uuid4())
        limits = probe.measure()
        print(f"{workload_name}, round {round_number}: {limits}", flush=True)
        speeds = measure_round(sides, workload)
        for engine in engines:
            speed = speeds[engine.label]
            results[str(engine.bits)].setdefault(engine.name, []).append(speed)
            print(f"  {engine.label}: {speed:.2f} tokens/s", flush=True)
        for bits, by_engine in results.items():
            roofline = Roofline(config, stored_bits(model, int(bits)), limits)
            limit = roofline.tokens_per_second(workload)
            by_engine.setdefault(LIMIT_NAME, []).append(limit)
    return results


def report(results: EngineSpeeds) -> None:
    print(f"{'':22} {'tokens/s: median (range)':26} nanoserve's ratio (95% interval)")
    for bits, by_engine in results.items():
        fastest_first = sorted(by_engine.items(), key=lambda item: -statistics.median(item[1]))
        for name, speeds in fastest_first:
            ratio = "" if name == OURS else ratio_and_interval(by_engine[OURS], speeds)
            summary = median_and_range(speeds, ".2f")
            print(f"{bits:>2} bits {name:14} {summary:26} {ratio}", flush=True)


def main() -> None:
    parser = make_parser(__doc__, default_bits=[16, 8])
    parser.add_argument("--workloads", nargs="+", choices=CPU_WORKLOADS, default=CPU_WORKLOADS)
    parser.add_argument("--output", type=Path, help="writes JSON, for benchmarks.chart")
    arguments, server_flags = parser.parse_known_args()
    probe = LimitsProbe(avx2=arguments.avx2 or "avx2" in server_flags)
    results = {}
    for name in arguments.workloads:
        # The engines restart for each workload, so that a full cache cannot slow the next one.
        with ExitStack() as stack:
            engines = start_engines(stack, arguments, server_flags, name)
            results[name] = measure(name, engines, arguments.rounds, probe, arguments.model)
        report(results[name])
        if arguments.output:
            arguments.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
