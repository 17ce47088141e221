"""Kills and freezes routers, schedulers and workers under streams whose answers must not change.

A run has a part for each set-up and seed. With --results, each part is saved as it ends, a saved
part is not run again, and the summary covers every part in that folder.
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

from benchmarks.faults.ledger import Moment, Strike
from benchmarks.faults.run import Part, PartReport, run_part
from benchmarks.faults.setups import SETUPS

_FAULT_KINDS = [
    (service, how) for service in ("router", "scheduler", "worker") for how in ("killed", "frozen")
]
_MAX_FAILURES_SHOWN = 5


def run_parts(parts: Sequence[Part], num_jobs: int) -> Iterator[PartReport]:
    """Yields each report as its part ends. A part mostly waits, so several share a core well."""
    with (
        tempfile.TemporaryDirectory(prefix="chaos-") as folder,
        ProcessPoolExecutor(num_jobs, get_context("spawn")) as processes,
    ):
        if tiny_setups := [SETUPS[part.setup] for part in parts if not part.model]:
            from benchmarks.faults.checkpoints import save_checkpoints  # it imports torch

            save_checkpoints(tiny_setups, Path(folder))
        futures = [processes.submit(run_part, part, Path(folder)) for part in parts]
        for future in as_completed(futures):
            yield future.result()


def print_part(report: PartReport) -> None:
    name = f"{report.setup}, seed {report.seed}, {report.seconds:.0f} s"
    print(f"{name}: {_outcome([report])}", flush=True)
    for failure in report.failures[:_MAX_FAILURES_SHOWN]:
        print(f"  {failure}", flush=True)


def print_summary(reports: Sequence[PartReport]) -> None:
    print(f"\nIn all, {_outcome(reports)}")
    for what, number in sorted(_total_counts(reports).items()):
        print(f"  {what}: {number}")

    landed = Counter(
        (strike.moment, strike.victim.split()[0], strike.how)
        for report in reports
        for strike in report.strikes
    )
    print(f"\n{'':20}" + "".join(f"{f'{service} {how}':>18}" for service, how in _FAULT_KINDS))
    for moment in Moment:
        print(f"{moment:20}" + "".join(f"{landed[moment, *kind]:18}" for kind in _FAULT_KINDS))

    pauses: defaultdict[str, list[float]] = defaultdict(list)
    for report in reports:
        for kind, seconds in report.pauses.items():
            pauses[kind] += seconds
    print()
    for kind, seconds in sorted(pauses.items()):
        times = f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        print(f"{kind}, {len(seconds)} times: every stream resumed after {times}")


def _outcome(reports: Sequence[PartReport]) -> str:
    counts = _total_counts(reports)
    num_faults = sum(len(report.strikes) for report in reports)
    num_failures = sum(len(report.failures) for report in reports)
    return (
        f"{num_faults} faults: {counts['answers']} answers, {num_failures} failed or changed,"
        f" {counts['blocks leaked']} blocks leaked"
    )


def _total_counts(reports: Sequence[PartReport]) -> Counter[str]:
    return sum((Counter(report.counts) for report in reports), Counter())


def _load_reports(folder: Path) -> list[PartReport]:
    reports = [PartReport(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]
    for report in reports:
        report.strikes = [Strike(*fields) for fields in report.strikes]
    return reports


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--faults", type=int, default=100, help="in each part")
    parser.add_argument("--jobs", type=int, default=3, help="the parts that run at once")
    parser.add_argument("--results", type=Path, metavar="FOLDER")
    parser.add_argument("--heartbeat-timeout", type=float, default=1)
    parser.add_argument(
        "--cold", action="store_true", help="restart services with new interpreters, not by fork"
    )
    parser.add_argument("--model", help="in place of the set-ups' tiny checkpoints")
    arguments = parser.parse_args()
    for name in arguments.setups:
        needs_tiny_model = SETUPS[name].checkpoint != "dense" or "{folder}" in SETUPS[name].flags
        if arguments.model and needs_tiny_model:
            parser.error(f"the set-up {name} has a model of its own; choose --setups without it")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    reports = []
    if arguments.results:
        arguments.results.mkdir(parents=True, exist_ok=True)
        reports = _load_reports(arguments.results)
    for report in reports:
        print_part(report)
    saved = {(report.setup, report.seed) for report in reports}
    options = arguments.faults, arguments.heartbeat_timeout, arguments.cold, arguments.model
    parts = [
        Part(setup, seed, *options)
        for seed in arguments.seeds
        for setup in arguments.setups
        if (setup, seed) not in saved
    ]
    for report in run_parts(parts, arguments.jobs):
        print_part(report)
        reports.append(report)
        if arguments.results:
            path = arguments.results / f"{report.setup}-{report.seed}.json"
            path.write_text(json.dumps(asdict(report), indent=1))
    print_summary(reports)
    has_failed = any(report.failures or report.counts["blocks leaked"] for report in reports)
    raise SystemExit(1 if has_failed else 0)


if __name__ == "__main__":
    main()
