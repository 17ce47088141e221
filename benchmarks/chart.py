"""SamplingMetadata what `benchmarks.throughput --output` wrote, from one file or several."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

from benchmarks.entrants import OURS
from benchmarks.throughput import LIMIT, Rounds

_TITLES = {"openvino": "OpenVINO GenAI"}


def draw(results: dict[str, Rounds], path: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure = pyplot.figure(figsize=(9, 1.1 + 2.3 * -(-len(results) // 2)), layout="constrained")
    figure.suptitle("Output tokens/s, prefill included")
    for index, (workload, rounds) in enumerate(results.items(), 1):
        axes = figure.add_subplot(-(-len(results) // 2), 2, index)
        bars = [
            (int(bits), statistics.median(own), name)
            for bits, engines in rounds.items()
            for name, own in engines.items()
            if name != LIMIT
        ]
        bars.sort(key=lambda bar: (-bar[0], bar[1]))
        labels = [_TITLES.get(name, name) + ", int8" * (bits == 8) for bits, _, name in bars]
        colours = ["#1f6feb" if name == OURS else "#b1bac4" for _, _, name in bars]
        speeds = [speed for _, speed, _ in bars]
        figures = [f"{speed:.{(speed < 10) + (speed < 100)}f}" for speed in speeds]
        axes.bar_label(axes.barh(labels, speeds, color=colours), figures, padding=3)
        axes.set(title=workload, xticks=[], xlim=(0, 1.15 * max(speeds)))
        axes.tick_params(length=0)
        axes.spines[["bottom", "top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=Path("docs/speed.svg"))
    arguments = parser.parse_args()
    files = [json.loads(path.read_text()) for path in arguments.results]
    results = {name: rounds for file in files for name, rounds in file.items()}
    if len(results) < sum(map(len, files)):
        raise SystemExit("a workload is in two files, and speeds compare only within a run")
    draw(results, arguments.output)


if __name__ == "__main__":
    main()
