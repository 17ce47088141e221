"""Compares a model that runs as transformers' modules with the same model's native code."""

from argparse import ArgumentParser, Namespace

from benchmarks.support.comparison import compare
from benchmarks.support.targets import CPU_WORKLOADS, serve_nanoserve, workload_rounds

TAKES_SERVER_FLAGS = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=CPU_WORKLOADS, default=["mixed"])


def run(arguments: Namespace) -> None:
    command = arguments.model, *arguments.server_flags
    with (
        serve_nanoserve(*command, "--model-impl", "native") as native,
        serve_nanoserve(*command, "--model-impl", "transformers") as transformers,
    ):
        sides = [native.as_side("native"), transformers.as_side("transformers", baseline="native")]
        for name in arguments.workloads:
            compare(name, sides, workload_rounds(name, arguments.rounds))
