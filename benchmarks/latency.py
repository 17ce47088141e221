"""Compares latency with the best peer's, when `mixed` arrives at 70% of that peer's capacity."""

from contextlib import ExitStack
from uuid import uuid4

from benchmarks.peers.selection import OURS, SelectedEngine, make_parser, start_engines
from benchmarks.support.comparison import measure_round
from benchmarks.support.summaries import median_and_range
from nanoserve.bench.load import Figures
from nanoserve.bench.workloads import SHAPES

_SHARE_OF_CAPACITY = 0.7


def find_best_peer(peers: list[SelectedEngine]) -> tuple[SelectedEngine, float]:
    """Returns the peer with the highest throughput, and the requests per second to send."""
    workload = SHAPES["mixed"].make_workload(uuid4())
    speeds = measure_round([peer.as_side() for peer in peers], workload)
    best = max(peers, key=lambda peer: speeds[peer.label])
    capacity = speeds[best.label]
    tokens_per_request = workload.output_tokens / len(workload.jobs)
    rate = _SHARE_OF_CAPACITY * capacity / tokens_per_request
    print(f"{best.bits} bits: {best.name} does {capacity:.1f} tokens/s; {rate:.2f} requests/s")
    return best, rate


def measure(ours: SelectedEngine, peer: SelectedEngine, rate: float, num_rounds: int) -> None:
    """The engines alternate whole runs, because suspending a server would add to its latency."""
    runs: dict[str, list[Figures]] = {ours.name: [], peer.name: []}
    order = [ours, peer]
    for _ in range(num_rounds):
        for engine in order:
            jobs = SHAPES["mixed"].make_workload(uuid4()).jobs
            runs[engine.name].append(engine.target.run(jobs, rate))
        order.reverse()
    for name, figures in runs.items():
        report(name, figures)


def report(name: str, runs: list[Figures]) -> None:
    for field in "first_token_ms", "token_gap_ms":
        summaries = []
        for percentile in "p50", "p99":
            values = [getattr(run, field)[percentile] for run in runs]
            summaries.append(f"{percentile} {median_and_range(values, '.0f')}")
        print(f"{name:14} {field:15} {'; '.join(summaries)}", flush=True)


def main() -> None:
    parser = make_parser(__doc__, default_bits=[16], has_gap_limit=True)
    arguments, server_flags = parser.parse_known_args()
    with ExitStack() as stack:
        engines = start_engines(stack, arguments, server_flags, "mixed")
        for bits in arguments.bits:
            by_name = {engine.name: engine for engine in engines if engine.bits == bits}
            ours = by_name.pop(OURS)
            if not by_name:
                raise SystemExit(f"no peer has {bits} bits")
            best_peer, rate = find_best_peer(list(by_name.values()))
            measure(ours, best_peer, rate, arguments.rounds)


if __name__ == "__main__":
    main()
