"""Latency under Poisson arrivals of `mixed`, at 70% of the best peer's capacity."""

from contextlib import ExitStack
from uuid import uuid4

from benchmarks.contenders import speeds
from benchmarks.entrants import OURS, Entrant, make_parser, start_all
from benchmarks.turns import spread
from nanoserve.bench.workloads import SHAPES

_LOAD = 0.7


def compare(ours: Entrant, peers: list[Entrant], rounds: int) -> None:
    workload = SHAPES["mixed"].draw(uuid4())
    capacities = speeds([each.contender for each in peers], workload)
    capacity, best = max(zip(capacities, peers, strict=True), key=lambda pair: pair[0])
    rate = _LOAD * capacity * len(workload.jobs) / workload.output_tokens
    print(f"{best.bits} bits: {best.name} does {capacity:.1f} tokens/s; {rate:.2f} requests/s")
    # Whole runs in turn: to suspend a server would be to add to its latency.
    runs = {ours.name: [], best.name: []}
    for number in range(rounds):
        for each in (best, ours) if number % 2 else (ours, best):
            runs[each.name].append(each.contender.run(SHAPES["mixed"].draw(uuid4()).jobs, rate))
    for name, own in runs.items():
        for field in "first_token_ms", "token_gap_ms":
            ranks = [
                f"{r} {spread([getattr(f, field)[r] for f in own], '.0f')}" for r in ("p50", "p99")
            ]
            print(f"{name:14} {field:15} {'; '.join(ranks)}", flush=True)


def main() -> None:
    arguments, flags = make_parser(__doc__, bits=[16]).parse_known_args()
    with ExitStack() as stack:
        entrants = start_all(stack, arguments, flags, "mixed")
        for ours in (each for each in entrants if each.name == OURS):
            peers = [each for each in entrants if each.bits == ours.bits and each is not ours]
            if not peers:
                raise SystemExit(f"no peer has {ours.bits} bits")
            compare(ours, peers, arguments.rounds)


if __name__ == "__main__":
    main()
