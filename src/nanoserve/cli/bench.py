"""`nanoserve bench`. The table goes to standard output, and progress to standard error."""

import argparse
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from nanoserve.bench import report
from nanoserve.bench.load import Figures, run_load
from nanoserve.bench.streams import GrpcStream, OpenAiStream
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Job, Shape
from nanoserve.cli.connection import TLS_OPTIONS, client_options
from nanoserve.cli.output_files import check_writable, reporting_file_errors
from nanoserve.cli.setting_flags import flag_name, given_keywords
from nanoserve.client import Client
from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason

_MAX_TOTAL_TOKENS = 10**8  # in all of a run's prompts together, which are held in memory


class _Load(NamedTuple):
    """How hard one run drives the server. A rate, if there is one, overrides the concurrency."""

    concurrency: int
    rate: float | None


def run_bench(arguments: argparse.Namespace) -> None:
    shape = _workload_shape(arguments)
    loads = _loads(arguments, shape.requests)
    # Reject bad sampling flags before a server is started.
    SamplingParams(temperature=arguments.temperature, top_p=arguments.top_p)
    _check_outputs(arguments.output, arguments.plot)
    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed

    runs: list[Figures] = []
    with _open_stream(arguments) as stream:
        [warm_up] = replace(shape, requests=1).make_workload((seed, "warm-up")).jobs
        list(stream(Job(warm_up.prompt[:32], output_tokens=2)))
        report.print_header()
        for index, load in enumerate(loads):
            workload = shape.make_workload((seed, index))
            with tqdm(total=shape.requests, unit=" requests", leave=False, disable=None) as bar:
                runs.append(run_load(stream, workload, load.concurrency, load.rate, bar.update))
            report.print_row(runs[-1])
            # Save after every run, because a long sweep may be interrupted.
            _save(arguments, stream.model, shape, seed, runs)

    num_failed = sum(run.num_failed for run in runs)
    if num_failed:
        first_error = next(message for run in runs for message in run.errors)
        failed = f"{num_failed:,} of {len(runs) * shape.requests:,}"
        raise NanoserveError(Reason.UNAVAILABLE, f"{failed} requests failed: {first_error}")


def _workload_shape(arguments: argparse.Namespace) -> Shape:
    """The named workload, with the parts that flags override."""
    given: dict[str, Any] = {
        "requests": checks.integer("--requests", arguments.requests, 1, 100_000),
        "input_tokens": _parse_range("--input-tokens", arguments.input_tokens),
        "output_tokens": _parse_range("--output-tokens", arguments.output_tokens),
        "shared_tokens": checks.integer("--shared-tokens", arguments.shared_tokens, 0, 10**7),
    }
    overrides = {name: value for name, value in given.items() if value is not None}
    shape = replace(SHAPES[arguments.workload], **overrides)
    longest_prompt = shape.shared_tokens + shape.input_tokens[1]
    total_tokens = shape.requests * longest_prompt
    checks.integer("the tokens in all prompts together", total_tokens, 1, _MAX_TOTAL_TOKENS)
    return shape


def _parse_range(flag: str, text: str | None) -> tuple[int, int] | None:
    """Parses "32-256" or "32" into the lowest and the highest value."""
    if text is None:
        return None
    expected = "a count above 0, or a range such as 32-256"
    match = re.fullmatch(r"([0-9]{1,8})(?:-([0-9]{1,8}))?", text)
    if match is None:
        checks.refuse(flag, expected, text)
    low = int(match[1])
    high = int(match[2] or match[1])
    if not 0 < low <= high:
        checks.refuse(flag, expected, text)
    return low, high


def _loads(arguments: argparse.Namespace, num_requests: int) -> list[_Load]:
    if arguments.rate:
        rates = [checks.number("--rate", rate, 1e-3, 1e4) for rate in arguments.rate]
        return [_Load(num_requests, rate) for rate in rates]
    if not arguments.concurrency:
        return [_Load(MAX_IN_FLIGHT, rate=None)]
    for count in arguments.concurrency:
        checks.integer("--concurrency", count, 1, 4096)
        if count > num_requests:
            problem = f"needs as many --requests, and there are {num_requests}"
            raise NanoserveError(Reason.INVALID_SETTING, f"--concurrency {count} {problem}")
    return [_Load(count, rate=None) for count in arguments.concurrency]


def _check_outputs(output: Path | None, plot: Path | None) -> None:
    if plot:
        if plot.suffix.lower() not in (".svg", ".png", ".pdf"):
            checks.refuse("--plot", "a file that ends in .svg, .png or .pdf", str(plot))
        if output and plot.resolve() == output.resolve():
            raise NanoserveError(Reason.INVALID_SETTING, "--output and --plot name the same file")
        if not find_spec("matplotlib"):
            raise NanoserveError(Reason.INVALID_SETTING, "--plot needs `pip install matplotlib`")
    for path in output, plot:
        if path:
            check_writable(path)


@contextmanager
def _open_stream(arguments: argparse.Namespace) -> Iterator[GrpcStream | OpenAiStream]:
    sampling = {"temperature": arguments.temperature, "top_p": arguments.top_p}
    if arguments.url is None:
        # A failed request must be counted, so the client does not retry.
        with client_options(arguments) as options, Client(**options, retry_seconds=0) as client:
            model = arguments.name or client.model_info().model
            yield GrpcStream(client, model, **sampling)
        return
    _reject_flags_that_conflict_with_url(arguments)
    # NANOSERVE_API_KEY is not sent: it is for the user's own servers, and this URL may be anyone's.
    stream = OpenAiStream(arguments.url, arguments.api_key, arguments.name, **sampling)
    with closing(stream):
        yield stream


def _reject_flags_that_conflict_with_url(arguments: argparse.Namespace) -> None:
    conflicts = [name for name in ("server", *TLS_OPTIONS) if getattr(arguments, name)]
    conflicts.extend(given_keywords(arguments))
    if not conflicts:
        return
    message = f"--url cannot go with {flag_name(conflicts[0])}"
    if conflicts[0] == "model":
        message += "; --name chooses among a server's models"
    raise NanoserveError(Reason.INVALID_SETTING, message)


def _save(
    arguments: argparse.Namespace, model: str, shape: Shape, seed: int, runs: list[Figures]
) -> None:
    sampling = {"temperature": arguments.temperature, "top_p": arguments.top_p}
    with reporting_file_errors():
        if arguments.output:
            report.save_json(arguments.output, model, shape, sampling, seed, runs)
        if arguments.plot:
            report.save_plot(arguments.plot, model, runs)
