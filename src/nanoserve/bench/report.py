"""Latency against throughput, with a point for each load."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from nanoserve.bench.load import Figures

_PANELS = {"first_token_ms": "Time to the first token", "token_gap_ms": "Time between tokens"}


def plot(runs: Sequence[Figures], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, (field, heading) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), index)
        timed = [run for run in runs if getattr(run, field)]
        timed.sort(key=lambda run: run.rate or run.concurrency or 0)
        speeds = [run.output_tokens_per_second for run in timed]
        for rank in "p99", "p50":
            axes.plot(speeds, [getattr(run, field)[rank] for run in timed], "o-", label=rank)
        for run, speed in zip(timed, speeds, strict=True):
            point = speed, getattr(run, field)["p99"]
            axes.annotate(run.load, point, (0, 6), textcoords="offset points", ha="center", size=8)
        axes.margins(0.12)
        axes.set(title=heading, xlabel="Output tokens/s", ylabel="ms", xlim=0, ylim=0)
        axes.legend(loc="upper left")
    figure.savefig(path)
