"""Plots the results that `benchmarks.throughput --output` wrote, from one file or several."""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib import pyplot
from matplotlib.axes import Axes

from benchmarks.peers.precisions import FOUR_BIT_TYPE
from benchmarks.peers.selection import OURS, EngineSpeeds
from benchmarks.support.limits import LIMIT_NAME

_DISPLAY_NAMES = {"openvino": "OpenVINO GenAI"}
_PRECISION_SUFFIXES = {16: "", 8: ", int8", 4: f", {FOUR_BIT_TYPE}"}
_OUR_COLOUR = "#1f6feb"
_PEER_COLOUR = "#b1bac4"
_COLUMNS = 2


class _Bar(NamedTuple):
    """One engine's median speed on a workload."""

    engine: str
    bits: int
    speed: float

    @property
    def label(self) -> str:
        name = _DISPLAY_NAMES.get(self.engine, self.engine)
        return name + _PRECISION_SUFFIXES[self.bits]


def plot(results: dict[str, EngineSpeeds], path: Path) -> None:
    """Saves a figure with one panel for each workload."""
    # A fixed salt and no date make the same results give the same SVG file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    metadata = {"Date": None} if path.suffix == ".svg" else None
    num_rows = math.ceil(len(results) / _COLUMNS)
    figure = pyplot.figure(figsize=(9, 1.1 + 2.3 * num_rows), layout="constrained")
    figure.suptitle("Output tokens/s, prefill included")
    for position, (workload, speeds) in enumerate(results.items(), 1):
        _plot_workload(figure.add_subplot(num_rows, _COLUMNS, position), workload, speeds)
    figure.savefig(path, metadata=metadata)


def _plot_workload(axes: Axes, workload: str, results: EngineSpeeds) -> None:
    bars = []
    for bits, by_engine in results.items():
        for engine, rounds in by_engine.items():
            if engine != LIMIT_NAME:
                bars.append(_Bar(engine, int(bits), statistics.median(rounds)))
    bars.sort(key=lambda bar: (-bar.bits, bar.speed))

    speeds = [bar.speed for bar in bars]
    colours = [_OUR_COLOUR if bar.engine == OURS else _PEER_COLOUR for bar in bars]
    container = axes.barh([bar.label for bar in bars], speeds, color=colours)
    axes.bar_label(container, [_three_digits(speed) for speed in speeds], padding=3)
    axes.set(title=workload, xticks=[], xlim=(0, 1.15 * max(speeds)))
    axes.tick_params(length=0)
    axes.spines[["bottom", "top", "right"]].set_visible(False)


def _three_digits(speed: float) -> str:
    if speed < 10:
        return f"{speed:.2f}"
    if speed < 100:
        return f"{speed:.1f}"
    return f"{speed:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=Path("docs/speed.svg"))
    arguments = parser.parse_args()
    results: dict[str, EngineSpeeds] = {}
    for path in arguments.results:
        new_results = json.loads(path.read_text())
        if results.keys() & new_results.keys():
            raise SystemExit("a workload is in two files, and speeds compare only within a run")
        results |= new_results
    plot(results, arguments.output)


if __name__ == "__main__":
    main()
