"""Checks nanoserve against transformers, on every architecture that transformers has.

Each gets a small random checkpoint. nanoserve runs it with batched sequences, chunked prefill,
decoding and a prefix-cache hit, and the logprobs at every position are compared with those of
transformers' eager fp32 model. The exit status is 1 if any architecture differs or crashes.
"""

import argparse
import gc
import shutil
import textwrap
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from benchmarks.sweep.checkpoints import MODEL_TYPES, Architecture, save_small_checkpoint
from benchmarks.sweep.isolation import ChildFailure, call_isolated
from benchmarks.sweep.oracle import run_oracle
from benchmarks.sweep.verdicts import Outcome, Verdict, judge
from nanoserve.common.errors import suggestion

_ORACLE_FILE = "oracle.pt"  # It is written last, so a folder that has it is complete.
# Every forked process would otherwise import these again.
_SHARED_MODULES = (
    "nanoserve.worker.model_runner",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def prepare(architecture: Architecture, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    save_small_checkpoint(architecture, folder)
    unfinished = folder / "oracle.tmp"
    torch.save(run_oracle(architecture, folder), unfinished)
    unfinished.rename(folder / _ORACLE_FILE)


def judge_folder(folder: Path, settings: dict[str, Any]) -> Verdict:
    return judge(folder, torch.load(folder / _ORACLE_FILE), settings)


def check(
    architecture: Architecture, root: Path, settings: dict[str, Any], timeout_seconds: float
) -> Verdict:
    folder = root / architecture.task / architecture.model_type
    folder.parent.mkdir(parents=True, exist_ok=True)
    log = folder.with_name(f"{folder.name}.log")
    try:
        if not (folder / _ORACLE_FILE).exists():
            call_isolated(partial(prepare, architecture, folder), log, timeout_seconds)
    except ChildFailure as failure:
        return Verdict(Outcome.NO_CHECKPOINT, str(failure))
    try:
        return call_isolated(partial(judge_folder, folder, settings), log, timeout_seconds)
    except ChildFailure as failure:
        return Verdict(Outcome.CRASHED, str(failure))


def report(task: str, verdicts: dict[str, Verdict]) -> None:
    """Prints the counts and the names, as Markdown."""
    outcomes = [verdict.outcome for verdict in verdicts.values()]
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in Outcome)
    version = transformers.__version__
    print(f"\n{len(verdicts)} {task} architectures of transformers {version}: {counts}\n")
    for outcome in Outcome:
        by_implementation = defaultdict(list)
        for name, verdict in verdicts.items():
            if verdict.outcome == outcome:
                by_implementation[verdict.implementation].append(name)
        for implementation, names in sorted(by_implementation.items()):
            title = f"{outcome}, {implementation}" if implementation else outcome
            line = f"- **{title.capitalize()}** ({len(names)}): {', '.join(names)}"
            print(textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("names", nargs="*", metavar="MODEL_TYPE", help="such as gpt2; by default, all of them")
    add("--tasks", nargs="+", choices=MODEL_TYPES, default=list(MODEL_TYPES))
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="keeps the checkpoints, the oracle's outputs and the logs here, and reuses them",
    )
    add("--ranks", type=int, default=1, help="the tensor-parallel size")
    add("--model-impl", choices=["auto", "native", "transformers"], default="auto")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add(
        "--quantization",
        choices=["int8", "int4"],
        help="with this or a 16-bit --dtype, the comparison finds only gross errors",
    )
    add("--timeout", type=float, default=120, help="in seconds, for each architecture")
    arguments = parser.parse_args()
    known = [name for task in arguments.tasks for name in MODEL_TYPES[task]]
    for name in arguments.names:
        if name not in known:
            tasks = " or ".join(arguments.tasks)
            parser.error(f"transformers has no {tasks} model {name!r}{suggestion(name, known)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    settings = {
        "tensor_parallel_size": arguments.ranks,
        "model_impl": arguments.model_impl,
        "dtype": arguments.dtype,
        "quantization": arguments.quantization,
        "num_threads": 1,
    }
    torch.set_num_threads(1)  # The models are tiny, and a pool of threads would not survive a fork.
    for module in _SHARED_MODULES:
        import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that holds an object.

    verdicts: defaultdict[str, dict[str, Verdict]] = defaultdict(dict)
    with TemporaryDirectory() as temporary:
        root = (arguments.keep or Path(temporary)).absolute()
        for task in arguments.tasks:
            for name in MODEL_TYPES[task]:
                if arguments.names and name not in arguments.names:
                    continue
                verdict = check(Architecture(name, task), root, settings, arguments.timeout)
                verdicts[task][name] = verdict
                ran = f" ({verdict.implementation})" if verdict.implementation else ""
                print(f"{task:10} {name:26} {verdict.outcome}{ran}: {verdict.detail}", flush=True)
    for task, by_name in verdicts.items():
        report(task, by_name)
    outcomes = {verdict.outcome for by_name in verdicts.values() for verdict in by_name.values()}
    if outcomes & {Outcome.DIFFERS, Outcome.CRASHED}:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
