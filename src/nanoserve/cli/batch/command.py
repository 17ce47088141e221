"""Reads the command's flags, and puts the parts of a batch together."""

import argparse
import asyncio
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

from nanoserve.cli.batch.csv_results import records_path_for, write_table
from nanoserve.cli.batch.formats.interface import NOT_TEXT_SUFFIXES, TABLE_SUFFIXES
from nanoserve.cli.batch.output import BatchOutput
from nanoserve.cli.batch.runner import BatchRunner
from nanoserve.cli.batch.source import BatchInput
from nanoserve.cli.batch.template import Fields, RequestTemplate
from nanoserve.cli.connection import client_options
from nanoserve.client import AsyncClient
from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.openai.requests import known_fields
from nanoserve.router.api.pooling_routes import EMBEDDING_FIELDS

# These sampling flags set a request field of another name.
_FIELD_OF_FLAG = {"json_schema": "guided_json", "regex": "guided_regex", "choice": "guided_choice"}


def run_batch(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    if str(arguments.output) == "-":
        arguments.output = Path("/dev/stdout")
    template = RequestTemplate(
        arguments.prompt_template, arguments.system, arguments.chat, _defaults(arguments)
    )
    wants_table = arguments.output.suffix.lower() in TABLE_SUFFIXES
    with ExitStack() as cleanup:
        source = BatchInput(arguments.input, arguments.encoding, template, cleanup)
        # A fault of the whole file is found here, before any output exists.
        num_lines = sum(1 for _ in source.lines())
        records_path = arguments.output
        if wants_table:
            records_path = records_path_for(arguments.output, arguments.input)
        output = BatchOutput(records_path, source.lines(), cleanup)
        # Even with no line left to do, the server is needed to check the earlier results' model.
        if num_lines:
            with client_options(arguments) as options:
                runner = BatchRunner(source, output, arguments.concurrency)
                asyncio.run(runner.run(AsyncClient(**options), arguments.priority))
            output.finish()
        if wants_table:
            write_table(arguments.output, source, output.file)

    totals = output.totals
    row_name = source.format.row_name
    print(f"nanoserve: {totals.summary(row_name)}", file=sys.stderr)
    if totals.num_failed:
        problem = f"{totals.num_failed:,} of {totals.num_lines:,} {row_name}s failed"
        advice = "each has its `error` in the output, and the same command tries them again"
        raise NanoserveError(Reason.BAD_FILE, f"{problem}; {advice}")


def _check_flags(arguments: argparse.Namespace) -> None:
    checks.integer("--concurrency", arguments.concurrency, 1, 4096)
    checks.integer("--priority", arguments.priority, -(2**31), 2**31 - 1)
    suffix = arguments.output.suffix.lower()
    if suffix in NOT_TEXT_SUFFIXES:
        message = f"{suffix} files are not written; end the output's name in .csv or .jsonl"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    has_system = arguments.system is not None
    if arguments.prompt_template is None and (has_system or not arguments.chat):
        flag = "--system" if has_system else "--no-chat"
        message = f"{flag} needs a --prompt-template, such as '{{prompt}}'"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    if has_system and not arguments.chat:
        raise NanoserveError(Reason.INVALID_SETTING, "--system cannot go with --no-chat")
    try:
        "".encode(arguments.encoding or "utf-8")
    except (LookupError, ValueError):
        message = f"--encoding {quote(arguments.encoding)} is unknown; try cp1252 or mac_roman"
        raise NanoserveError(Reason.INVALID_SETTING, message) from None


def _defaults(arguments: argparse.Namespace) -> Fields:
    """Returns the request fields of --defaults, and over them those of the sampling flags."""
    known = {*known_fields(is_chat=True), *known_fields(is_chat=False), *EMBEDDING_FIELDS}
    given = checks.json_object("--defaults", arguments.defaults)
    defaults = checks.mapping("--defaults", given, known)
    if "max_completion_tokens" in defaults:  # under that name, it would override a line's own limit
        defaults["max_tokens"] = defaults.pop("max_completion_tokens")

    flags = {}
    for field in fields(SamplingParams):
        value = getattr(arguments, field.name, None)
        if value is not None and value is not False:
            flags[field.name] = value
    SamplingParams(**flags)  # a bad value is refused once, and not for every line
    defaults |= {_FIELD_OF_FLAG.get(name, name): value for name, value in flags.items()}
    if arguments.adapter:
        defaults["model"] = arguments.adapter
    return defaults
