"""Presents the figures of a series of runs: as a table, as JSON, and as a plot."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from nanoserve.bench.load import Figures, Percentiles
from nanoserve.bench.workloads import Shape

_JSON_FORMAT_VERSION = 1
_TABLE_ROW = "{:>12} {:>9} {:>7} {:>26} {:>26}"
_TABLE_PERCENTILES = "p50", "p90", "p99"
# A client that uses more of a core than this may be slower than the server that it measures.
_BUSY_CLIENT_CPU_SHARE = 0.8
# The field of Figures that each panel of the plot shows, and the panel's title.
_PANELS = {"first_token_ms": "Time to the first token", "token_gap_ms": "Time between tokens"}


def print_header() -> None:
    percentiles = _align(_TABLE_PERCENTILES)
    print(_TABLE_ROW.format("", "", "", "first token, ms", "between tokens, ms"))
    print(_TABLE_ROW.format("load", "tokens/s", "failed", percentiles, percentiles))


def print_row(run: Figures) -> None:
    row = _TABLE_ROW.format(
        run.load,
        f"{run.output_tokens_per_second:.1f}",
        run.num_failed,
        _format_percentiles(run.first_token_ms),
        _format_percentiles(run.token_gap_ms),
    )
    print(row, flush=True)
    if run.client_cpu_share > _BUSY_CLIENT_CPU_SHARE:
        share = f"{run.client_cpu_share:.0%}"
        print(f"this client used {share} of a core: the server may be faster", file=sys.stderr)


def _format_percentiles(times: Percentiles) -> str:
    return _align(f"{times[name]:.1f}" if times else "-" for name in _TABLE_PERCENTILES)


def _align(cells: Iterable[str]) -> str:
    return " ".join(f"{cell:>8}" for cell in cells)


def save_json(
    path: Path,
    model: str,
    shape: Shape,
    sampling: Mapping[str, float],
    seed: int,
    runs: Sequence[Figures],
) -> None:
    content = {
        "format_version": _JSON_FORMAT_VERSION,
        "model": model,
        "workload": asdict(shape),
        **sampling,
        "seed": seed,
        "runs": [asdict(run) for run in runs],
    }
    path.write_text(json.dumps(content, indent=2) + "\n")


def save_plot(path: Path, title: str, runs: Sequence[Figures]) -> None:
    """Plots latency against throughput, with a point for each run."""
    from matplotlib.figure import Figure  # an optional extra

    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    runs_by_load = sorted(runs, key=lambda run: run.rate or run.concurrency or 0)
    for number, (field, panel_title) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), number)
        timed_runs = [run for run in runs_by_load if getattr(run, field)]
        speeds = [run.output_tokens_per_second for run in timed_runs]
        for percentile in "p99", "p50":
            latencies = [getattr(run, field)[percentile] for run in timed_runs]
            axes.plot(speeds, latencies, "o-", label=percentile)
        for run in timed_runs:
            point = run.output_tokens_per_second, getattr(run, field)["p99"]
            axes.annotate(run.load, point, (0, 6), textcoords="offset points", ha="center", size=8)
        axes.margins(0.12)
        axes.set(title=panel_title, xlabel="Output tokens/s", ylabel="ms", xlim=0, ylim=0)
        axes.legend(loc="upper left")
    figure.savefig(path)
