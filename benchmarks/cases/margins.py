"""Compares a cluster with `LLM` in one process, and top-p sampling with greedy decoding."""

import multiprocessing
from argparse import ArgumentParser, Namespace
from multiprocessing.connection import Connection

import psutil

from benchmarks.support.comparison import Side, compare
from benchmarks.support.targets import run_on_llm, serve_nanoserve, workload_rounds
from nanoserve import LLM
from nanoserve.bench.workloads import MAX_IN_FLIGHT, Job, Workload

_WORKLOADS = "single", "mixed"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)


def run(arguments: Namespace) -> None:
    llm = _start_llm_side(arguments.model)
    with (
        serve_nanoserve(arguments.model) as greedy,
        serve_nanoserve(arguments.model, temperature=0.8, top_p=0.9) as sampling,
    ):
        sides = [
            llm,
            greedy.as_side("cluster", baseline=llm.name),
            sampling.as_side("cluster with top-p", baseline="cluster"),
        ]
        for name in arguments.workloads:
            compare(name, sides, workload_rounds(name, arguments.rounds))


def _start_llm_side(model: str) -> Side[Workload]:
    """Runs an LLM in a child process, so that it can be suspended between turns like a cluster."""
    pipe, child_pipe = multiprocessing.Pipe()
    child = multiprocessing.Process(target=_serve_workloads, args=(model, child_pipe), daemon=True)
    child.start()
    child_pipe.close()

    def run_in_child(workload: Workload) -> int:
        pipe.send(workload)
        return int(pipe.recv())

    run_in_child(Workload([Job([100] * 16, 4)]))  # This waits for the model, and warms it up.
    return Side("LLM", run_in_child, process=psutil.Process(child.pid))


def _serve_workloads(model: str, pipe: Connection) -> None:
    llm = LLM(model, max_num_seqs=MAX_IN_FLIGHT, speculative_model="none")
    while True:
        pipe.send(run_on_llm(llm, pipe.recv()))
