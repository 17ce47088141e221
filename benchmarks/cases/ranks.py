"""Two ranks with a core each, against one rank with one core, through whole clusters."""

import argparse
from contextlib import ExitStack

from benchmarks.contenders import MODEL, WORKLOADS, nanoserve, speeds
from benchmarks.turns import spread
from nanoserve.bench.workloads import SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--ways", nargs="+", choices=["pipeline", "tensor"], default=["pipeline"])
    parser.add_argument("--workload", choices=WORKLOADS, default="mixed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()

    ways = [(), *((f"--{way}-parallel-size", 2) for way in arguments.ways)]
    with ExitStack() as stack:
        starts = [nanoserve(arguments.model, "--num-threads", 1, *way, *flags) for way in ways]
        clusters, shape = [*map(stack.enter_context, starts)], SHAPES[arguments.workload]
        rounds = [speeds(clusters, shape.draw(number)) for number in range(arguments.rounds)]
    print(f"one rank: {spread([each[0] for each in rounds])} tokens/s")
    for column, way in enumerate(arguments.ways, 1):
        shares = spread([50 * each[column] / each[0] for each in rounds])
        print(
            f"{way}: {spread([each[column] for each in rounds])} tokens/s; {shares}% of twice that"
        )


if __name__ == "__main__":
    main()
