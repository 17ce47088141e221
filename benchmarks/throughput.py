"""Output tokens per second of wall time, prefill included: a whole cluster against its peers."""

import json
import statistics
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

from benchmarks.contenders import WORKLOADS, speeds
from benchmarks.entrants import OURS, Entrant, make_parser, start_all
from benchmarks.limits import Probe, Work
from benchmarks.turns import ratio, spread
from nanoserve.bench.workloads import SHAPES
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config

LIMIT = "the limit"
# Each round's tokens/s, by the bits of the weights and the engine's name.
Rounds = dict[str, dict[str, list[float]]]


def race(
    name: str, entrants: list[Entrant], count: int, probe: Probe, model: ModelConfig
) -> Rounds:
    rounds: Rounds = {str(each.bits): {} for each in entrants}
    for number in range(count):
        # New tokens, as a peer that outlives a run keeps its prefix cache.
        workload, limits = SHAPES[name].draw(uuid4()), probe.measure()
        print(f"{name}, round {number + 1}: {limits}", flush=True)
        measured = speeds([each.contender for each in entrants], workload)
        for each, speed in zip(entrants, measured, strict=True):
            rounds[str(each.bits)].setdefault(each.name, []).append(speed)
            print(f"  {each.name}, {each.bits} bits: {speed:.2f} tokens/s", flush=True)
        for bits, engines in rounds.items():
            engines.setdefault(LIMIT, []).append(Work(model, int(bits), limits).speed(workload))
    return rounds


def report(rounds: Rounds) -> None:
    print(f"{'':22} {'tokens/s: median (range)':26} nanoserve's ratio (95% interval)")
    for bits, engines in rounds.items():
        for name, own in sorted(engines.items(), key=lambda item: -statistics.median(item[1])):
            compared = "" if name == OURS else ratio(engines[OURS], own)
            print(f"{bits:>2} bits {name:14} {spread(own, '.2f'):26} {compared}", flush=True)


def main() -> None:
    parser = make_parser(__doc__, bits=[16, 8])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--output", type=Path, help="JSON, for benchmarks.chart")
    arguments, flags = parser.parse_known_args()
    model, results = load_config(open_checkpoint(arguments.model)), {}
    probe = Probe(arguments.avx2 or "avx2" in flags)
    for name in arguments.workloads:
        with ExitStack() as stack:  # afresh, so that no workload's cache burdens the next
            entrants = start_all(stack, arguments, flags, name)
            results[name] = race(name, entrants, arguments.rounds, probe, model)
        report(results[name])
        if arguments.output:
            arguments.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
