"""Compares a cluster of two ranks with a cluster of one. Every rank has one thread.

Perfect scaling would give a ratio of 2.
"""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from benchmarks.support.comparison import compare
from benchmarks.support.targets import CPU_WORKLOADS, serve_nanoserve, workload_rounds

TAKES_SERVER_FLAGS = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--ways", nargs="+", choices=["pipeline", "tensor"], default=["pipeline"])
    parser.add_argument("--workload", choices=CPU_WORKLOADS, default="mixed")


def run(arguments: Namespace) -> None:
    flags = "--num-threads", 1, *arguments.server_flags
    with ExitStack() as stack:
        one_rank = stack.enter_context(serve_nanoserve(arguments.model, *flags))
        sides = [one_rank.as_side("one rank")]
        for way in arguments.ways:
            split = f"--{way}-parallel-size", 2
            two_ranks = stack.enter_context(serve_nanoserve(arguments.model, *split, *flags))
            sides.append(two_ranks.as_side(f"{way} parallel", baseline="one rank"))
        compare(arguments.workload, sides, workload_rounds(arguments.workload, arguments.rounds))
