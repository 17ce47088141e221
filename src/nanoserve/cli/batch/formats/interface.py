"""What every input format provides: the rows of a file, each with named fields."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TextIO

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError

TABLE_SUFFIXES = ".csv", ".tsv"
NOT_TEXT_SUFFIXES = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip"
BYTE_ORDER_MARK = "\ufeff"
# Bytes that cannot be decoded become this lone surrogate, so that a format can say where they are.
INVALID_BYTES_MARK = "\udfff"
MARK_INVALID_BYTES = "nanoserve.mark"  # the name of the codec error handler that does so
codecs.register_error(
    MARK_INVALID_BYTES, lambda error: (INVALID_BYTES_MARK, getattr(error, "end", 0))
)
ENCODING_ADVICE = "save the file as UTF-8, or name its encoding, as in --encoding cp1252"


class InputRow(NamedTuple):
    """A line, an item or a row of the input that is not blank."""

    number: int  # as the user's editor or spreadsheet counts it, from 1
    fields: dict[str, Any]  # a request or, with a prompt template, the values to fill in
    error: NanoserveError | None = None  # why this row alone cannot run
    text: str = ""  # the row as it was written, if the format keeps that
    cells: Sequence[str] = ()  # in a table, one for each name in the header


class InputFormat(ABC):
    """Reads one kind of file. A fault of the whole file raises, and a row's own fault does not."""

    row_name: ClassVar[str]  # what messages call a row
    # Only a table has these. Results that are written as CSV repeat its columns.
    header: Sequence[str] = ()
    delimiter = ","

    def __init__(self, file: TextIO, template_names: Sequence[str]) -> None:
        """`template_names` are the fields that the prompt template uses, if there is one."""
        self._file = file
        self._template_names = template_names

    @staticmethod
    @abstractmethod
    def recognizes(suffix: str, first_lines: Sequence[str]) -> bool:
        """`first_lines` are the file's first few that are not blank, without their outer spaces."""

    @abstractmethod
    def rows(self) -> Iterator[InputRow]:
        """Reads the file from its start. It is called several times."""


def row_of_json(number: int, value: object, name: str, text: str = "") -> InputRow:
    """Makes a row of a parsed JSON value, whose nulls mean "unset"."""
    try:
        if not isinstance(value, dict):
            checks.refuse(name, "a JSON object", value)
    except NanoserveError as error:
        return InputRow(number, {}, error, text)
    fields = {key: item for key, item in value.items() if item is not None}
    return InputRow(number, fields, None, text)
