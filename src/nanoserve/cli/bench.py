"""`nanoserve bench`: the table goes to standard output, and progress to standard error."""

import argparse
import json
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from nanoserve.bench.load import Figures, run_load
from nanoserve.bench.streams import GrpcStream, OpenAiStream
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job, Shape
from nanoserve.cli.connection import client_options
from nanoserve.cli.output_files import check_writable, naming_file_errors
from nanoserve.cli.parser import given_settings
from nanoserve.cli.profile import TLS_OPTIONS
from nanoserve.client import Client
from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason

_FORMAT_VERSION = 1
_MOST_TOKENS = 10**8  # in all prompts together; they are held in memory
_BUSY_CLIENT = 0.8
_ROW = "{:>12} {:>9} {:>7} {:>26} {:>26}"


def run_bench(arguments: argparse.Namespace) -> None:
    shape = _shape(arguments)
    loads = _loads(arguments, shape.requests)
    SamplingParams(temperature=arguments.temperature, top_p=arguments.top_p)  # checks them
    _check_outputs(arguments.output, arguments.plot)
    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
    runs: list[Figures] = []
    with _open_stream(arguments) as stream:
        [warm_up] = replace(shape, requests=1).draw((seed, "warm-up")).jobs
        list(stream(Job(warm_up.prompt[:32], 2)))
        print(_ROW.format("", "", "", "first token, ms", "between tokens, ms"))
        print(_ROW.format("load", "tokens/s", "failed", *[_columns("p50", "p90", "p99")] * 2))
        for concurrency, rate in loads:
            workload = shape.draw((seed, len(runs)))
            with tqdm(total=shape.requests, unit=" requests", leave=False, disable=None) as bar:
                runs.append(run_load(stream, workload, concurrency, rate, bar.update))
            _print_row(runs[-1])
            _save(arguments, stream.model, shape, seed, runs)  # now, as a sweep may be cut short
    if errors := [(message, count) for run in runs for message, count in run.errors.items()]:
        failed = f"{sum(count for _, count in errors):,} of {len(runs) * shape.requests:,}"
        raise NanoserveError(Reason.UNAVAILABLE, f"{failed} requests failed: {errors[0][0]}")


def _shape(arguments: argparse.Namespace) -> Shape:
    given = {
        "requests": checks.integer("--requests", arguments.requests, 1, 100_000),
        "input_tokens": _lengths("--input-tokens", arguments.input_tokens),
        "output_tokens": _lengths("--output-tokens", arguments.output_tokens),
        "shared_tokens": checks.integer("--shared-tokens", arguments.shared_tokens, 0, 10**7),
    }
    changes = {name: value for name, value in given.items() if value is not None}
    shape = replace(SHAPES[arguments.workload], **changes)  # type: ignore[arg-type]
    total = shape.requests * (shape.shared_tokens + shape.input_tokens[1])
    checks.integer("the tokens in all prompts together", total, 1, _MOST_TOKENS)
    return shape


def _lengths(flag: str, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,8})(?:-([0-9]{1,8}))?", text)
    least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < least <= most:
        checks.refuse(flag, "a count above 0, or a range such as 32-256", text)
    return least, most


def _loads(arguments: argparse.Namespace, requests: int) -> list[tuple[int, float | None]]:
    if arguments.rate:
        return [(requests, checks.number("--rate", rate, 1e-3, 1e4)) for rate in arguments.rate]
    for count in arguments.concurrency or ():
        checks.integer("--concurrency", count, 1, 4096)
        if count > requests:
            message = f"--concurrency {count} needs as many --requests, and there are {requests}"
            raise NanoserveError(Reason.INVALID_SETTING, message)
    return [(count, None) for count in arguments.concurrency or [MAX_IN_FLIGHT]]


def _check_outputs(output: Path | None, plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        checks.refuse("--plot", "a file that ends in .svg, .png or .pdf", str(plot))
    if plot and output and plot.resolve() == output.resolve():
        raise NanoserveError(Reason.INVALID_SETTING, "--output and --plot name the same file")
    if plot and not find_spec("matplotlib"):
        raise NanoserveError(Reason.INVALID_SETTING, "--plot needs `pip install matplotlib`")
    for path in filter(None, (output, plot)):
        check_writable(path)


@contextmanager
def _open_stream(arguments: argparse.Namespace) -> Iterator[GrpcStream | OpenAiStream]:
    sampling = arguments.temperature, arguments.top_p
    if arguments.url is None:
        with client_options(arguments) as options, Client(**options, retry_seconds=0) as client:
            yield GrpcStream(client, arguments.name or client.model_info().model, *sampling)
        return
    others = [name for name in ("server", *TLS_OPTIONS) if getattr(arguments, name)]
    for other in (*others, *given_settings(arguments, "llm")):
        hint = "; --name chooses among a server's models" if other == "model" else ""
        message = f"--url cannot go with --{other.replace('_', '-')}{hint}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    # NANOSERVE_API_KEY is for the user's own servers, and this URL may be anyone's.
    with closing(OpenAiStream(arguments.url, arguments.api_key, arguments.name, *sampling)) as http:
        yield http


def _columns(*cells: str) -> str:
    return " ".join(f"{cell:>8}" for cell in cells)


def _print_row(run: Figures) -> None:
    times = [
        _columns(*(f"{each[rank]:.1f}" if each else "-" for rank in ("p50", "p90", "p99")))
        for each in (run.first_token_ms, run.token_gap_ms)
    ]
    speed, failed = f"{run.output_tokens_per_second:.1f}", sum(run.errors.values())
    print(_ROW.format(run.load, speed, failed, *times), flush=True)
    if run.client_cpu_share > _BUSY_CLIENT:
        share = f"{run.client_cpu_share:.0%}"
        print(f"this client used {share} of a core: the server may do more", file=sys.stderr)


def _save(
    arguments: argparse.Namespace, model: str, shape: Shape, seed: int, runs: list[Figures]
) -> None:
    report = {"format_version": _FORMAT_VERSION, "model": model, "workload": asdict(shape)}
    report |= {"temperature": arguments.temperature, "top_p": arguments.top_p, "seed": seed}
    with naming_file_errors():
        if arguments.output:
            text = json.dumps(report | {"runs": [asdict(run) for run in runs]}, indent=2)
            arguments.output.write_text(text + "\n")
        if arguments.plot:
            from nanoserve.bench.report import plot

            plot(runs, model, arguments.plot)
