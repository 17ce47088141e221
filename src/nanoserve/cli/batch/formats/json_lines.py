"""JSON Lines: an object on each line. It is read a line at a time, so the file may be huge."""

import re
from collections.abc import Iterator, Sequence

from nanoserve.cli.batch.formats.interface import (
    BYTE_ORDER_MARK,
    ENCODING_ADVICE,
    INVALID_BYTES_MARK,
    TABLE_SUFFIXES,
    InputFormat,
    InputRow,
    row_of_json,
)
from nanoserve.common.api import checks
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason

_OBJECT = re.compile(r'\{\s*"[^"]+"\s*:.*\}')


class JsonLines(InputFormat):
    """Each line stands alone, so even one that cannot be decoded or parsed fails alone."""

    row_name = "line"

    @staticmethod
    def recognizes(suffix: str, first_lines: Sequence[str]) -> bool:
        if not first_lines or first_lines[0].startswith("{"):
            return True
        # The first lines may be bad ones. But a cell of a table can hold such a line too.
        return suffix not in TABLE_SUFFIXES and any(map(_OBJECT.fullmatch, first_lines))

    def rows(self) -> Iterator[InputRow]:
        self._file.seek(0)
        for number, raw_text in enumerate(iter(self._read_line, ""), 1):
            # A file that was concatenated from several has byte order marks inside it.
            text = raw_text.lstrip(BYTE_ORDER_MARK).strip()
            if text:
                yield _parse_line(number, text)

    def _read_line(self) -> str:
        """Returns "" at the end of the file. The rest of a line that is too long is skipped."""
        text = self._file.readline(MAX_REQUEST_BYTES + 1)
        last_read = text
        while last_read and not last_read.endswith("\n"):
            last_read = self._file.readline(MAX_REQUEST_BYTES)
        return text


def _parse_line(number: int, text: str) -> InputRow:
    # A line with invalid bytes is parsed too, so that its error has its custom_id.
    readable = text.replace(INVALID_BYTES_MARK, "\N{REPLACEMENT CHARACTER}")
    try:
        checks.text("the line", readable, MAX_REQUEST_BYTES)
        row = row_of_json(number, checks.parse_json("the line", readable), "the line", text)
    except NanoserveError as error:
        row = InputRow(number, {}, error, text)
    if INVALID_BYTES_MARK in text:
        problem = f"the line is not valid Unicode at character {text.index(INVALID_BYTES_MARK)}"
        row = row._replace(
            error=NanoserveError(Reason.INVALID_FIELD, f"{problem}; {ENCODING_ADVICE}")
        )
    return row
