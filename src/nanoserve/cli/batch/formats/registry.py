"""Chooses the format of an input by its name and its first lines."""

from collections.abc import Sequence
from itertools import islice
from typing import TextIO

from nanoserve.cli.batch.formats.csv_table import CsvTable
from nanoserve.cli.batch.formats.interface import BYTE_ORDER_MARK, NOT_TEXT_SUFFIXES, InputFormat
from nanoserve.cli.batch.formats.json_array import JsonArray
from nanoserve.cli.batch.formats.json_lines import JsonLines
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason

# The first that recognizes a file reads it, and the last recognizes any.
FORMATS: list[type[InputFormat]] = [JsonArray, JsonLines, CsvTable]

_NUM_FIRST_LINES = 20


def open_format(file: TextIO, suffix: str, template_names: Sequence[str]) -> InputFormat:
    if suffix in NOT_TEXT_SUFFIXES:
        message = f"{suffix} files are not read; save it as CSV in UTF-8, or as JSON Lines"
        raise NanoserveError(Reason.BAD_FILE, message)
    raw_lines = iter(lambda: file.readline(MAX_REQUEST_BYTES), "")
    lines = (line.lstrip(BYTE_ORDER_MARK).strip() for line in raw_lines)
    first_lines = list(islice(filter(None, lines), _NUM_FIRST_LINES))
    chosen = next(each for each in FORMATS if each.recognizes(suffix, first_lines))
    return chosen(file, template_names)
