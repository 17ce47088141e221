"""Compares throughput under the default limit on gaps with throughput under no limit."""

from argparse import ArgumentParser, Namespace

from benchmarks.support.comparison import compare
from benchmarks.support.targets import NO_GAP_LIMIT, serve_nanoserve, workload_rounds
from nanoserve.bench.workloads import SHAPES

TAKES_SERVER_FLAGS = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=["mixed"])


def run(arguments: Namespace) -> None:
    with (
        # NO_GAP_LIMIT comes last, so that a limit among the flags applies only to the other side.
        serve_nanoserve(arguments.model, *arguments.server_flags, *NO_GAP_LIMIT) as unlimited,
        serve_nanoserve(arguments.model, *arguments.server_flags, has_gap_limit=True) as default,
    ):
        sides = [unlimited.as_side("no limit"), default.as_side("default", baseline="no limit")]
        for name in arguments.workloads:
            compare(name, sides, workload_rounds(name, arguments.rounds))
