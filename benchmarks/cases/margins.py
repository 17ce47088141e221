"""What the cluster costs against `LLM` in one process, and sampling against greedy decoding."""

import argparse
import multiprocessing
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

import psutil

from benchmarks.contenders import MODEL, nanoserve
from benchmarks.turns import ratio, seconds_in_turns, spread
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job

_WORKLOADS = "single", "mixed"


def _answer_in_process(model: str, pipe: Connection) -> None:
    from nanoserve import LLM, SamplingParams

    llm, greedy = LLM(model, max_num_seqs=MAX_IN_FLIGHT), partial(SamplingParams, temperature=0)
    while jobs := pipe.recv():
        params = [greedy(max_tokens=job.output_tokens, ignore_eos=True) for job in jobs]
        answers = llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
        pipe.send([len(answer.token_ids) for answer in answers])


def _ask(pipe: Connection, jobs: list[Job]) -> None:
    pipe.send(jobs)
    assert pipe.recv() == [job.output_tokens for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, (pipe, far_end) = parser.parse_args(), multiprocessing.Pipe()
    child = multiprocessing.Process(
        target=_answer_in_process, args=(arguments.model, far_end), daemon=True
    )
    child.start()
    far_end.close()
    _ask(pipe, [Job([100] * 16, 4)])
    with ExitStack() as stack:
        greedy = stack.enter_context(nanoserve(arguments.model))
        sampling = stack.enter_context(nanoserve(arguments.model, temperature=0.8, top_p=0.9))
        runs = [(each.process, each.run) for each in (greedy, sampling)]
        runs.append((psutil.Process(child.pid), partial(_ask, pipe)))
        for name in arguments.workloads:
            rounds = []
            for workload in map(SHAPES[name].draw, range(arguments.rounds)):
                sides = [(process, partial(run, workload.jobs)) for process, run in runs]
                rounds.append([workload.output_tokens / s for s in seconds_in_turns(sides)])
            cluster, sampled, in_process = zip(*rounds, strict=True)
            print(f"{name}: the cluster does {spread(cluster)} tokens/s")
            print(f"  against LLM: {ratio(cluster, in_process, '.3f')}")
            print(f"  with top-p, against greedy: {ratio(sampled, cluster, '.3f')}", flush=True)


if __name__ == "__main__":
    main()
