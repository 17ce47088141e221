"""A table as spreadsheets save it: with commas, semicolons or tabs, and a header.

The header is the first row that names the columns that are needed. That also settles the
delimiter, so nothing is guessed from the data, and a title above the header does no harm.
"""

import csv
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TextIO

from nanoserve.cli.batch.formats.csv_cells import REQUEST_COLUMNS, field_value
from nanoserve.cli.batch.formats.interface import (
    BYTE_ORDER_MARK,
    ENCODING_ADVICE,
    INVALID_BYTES_MARK,
    InputFormat,
    InputRow,
)
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason, quote

_DELIMITERS = ",;\t|"
# With one column, spreadsheets quote only their own delimiter, and the header cannot show which
# that is. So such a table is split at a character that no text has.
_NO_DELIMITER = "\udffe"
_PROMPT_COLUMNS = "prompt", "messages"
_MAX_TITLE_ROWS = 20

log = logging.getLogger("nanoserve")


class _Header(NamedTuple):
    """A row that may be the header, if the file is split at `delimiter`."""

    number: int
    cells: list[str]
    delimiter: str


class CsvTable(InputFormat):
    """Without a prompt template, the columns that are named after request fields set them."""

    row_name = "row"

    def __init__(self, file: TextIO, template_names: Sequence[str]) -> None:
        super().__init__(file, template_names)
        csv.field_size_limit(MAX_REQUEST_BYTES)
        self._skips_spaces = False
        self._header_number, cells, self._split_at = self._find_header()
        if self._split_at != _NO_DELIMITER:
            self.delimiter = self._split_at
        # A table that was typed as `a, b` has such spaces in its header. Elsewhere they are data.
        self._skips_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        self.header = [cell.strip() for cell in self._read_header()]
        self._index_of_field = self._find_columns()

    @staticmethod
    def recognizes(suffix: str, first_lines: Sequence[str]) -> bool:
        """A table has no mark of its own. Excel saves one with tabs as .txt, for example."""
        return True

    def rows(self) -> Iterator[InputRow]:
        for number, cells in islice(self._split(self._split_at), self._header_number, None):
            stripped = [cell.strip() for cell in cells]
            # Tables that were joined end to end repeat their header.
            is_header_again = len(cells) > 1 and stripped == self.header
            if any(stripped) and not is_header_again:
                yield self._make_row(number, cells)

    def _make_row(self, number: int, cells: list[str]) -> InputRow:
        width = len(self.header)
        error = None
        if any(cell.strip() for cell in cells[width:]):
            problem = f"the row has {len(cells)} cells, and the header has {width}"
            advice = f"put quotes around a cell that holds {quote(self.delimiter)}"
            error = NanoserveError(Reason.INVALID_FIELD, f"{problem}; {advice}")
        # Spreadsheets may leave out the empty cells at the end of a row.
        cells = cells[:width] + [""] * (width - len(cells))
        fields = {}
        for name, index in self._index_of_field.items():
            if name in self._template_names:
                fields[name] = cells[index]
            elif cells[index].strip():
                fields[name] = field_value(name, cells[index])
        return InputRow(number, fields, error, cells=cells)

    def _split(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Yields every row with its number. A row may take several lines of the file."""
        self._file.seek(0)
        lines = (line.lstrip(BYTE_ORDER_MARK) for line in self._file)
        # Without `strict`, one quote that is never closed would swallow the rows after it.
        reader = csv.reader(
            lines, delimiter=delimiter, skipinitialspace=self._skips_spaces, strict=True
        )
        number = 0
        try:
            for number, cells in enumerate(reader, 1):
                if any(INVALID_BYTES_MARK in cell for cell in cells):
                    # In the wrong encoding, the rows that do decode may be garbled too.
                    problem = f"row {number} is not valid {self._file.encoding}"
                    raise NanoserveError(Reason.BAD_FILE, f"{problem}; {ENCODING_ADVICE}")
                yield number, cells
        except csv.Error as error:
            problem = f"row {number + 1} is not valid CSV ({error})"
            advice = 'a cell that starts with " must end with one, and write "" for each inside it'
            raise NanoserveError(Reason.BAD_FILE, f"{problem}; {advice}") from None

    def _find_header(self) -> _Header:
        candidates: list[_Header] = []
        errors = []
        for delimiter in *_DELIMITERS, _NO_DELIMITER:
            try:
                for candidate in self._header_candidates(delimiter):
                    candidates.append(candidate)  # those before an error count too
            except NanoserveError as error:  # most likely, this is not the delimiter
                errors.append(error)
        candidates.sort(key=lambda each: (each.number, -len(each.cells)))
        for candidate in candidates:
            if not self._missing_columns(candidate.cells):
                return candidate
        if not candidates or len(errors) > len(_DELIMITERS):
            raise errors[0] if errors else NanoserveError(Reason.BAD_FILE, "it has no header")
        closest = min(candidates, key=lambda each: len(self._missing_columns(each.cells)))
        raise self._no_header_error(closest)

    def _header_candidates(self, delimiter: str) -> Iterator[_Header]:
        """Titles are narrower than the header. That keeps a row of data from passing for it."""
        widest = 0
        for number, cells in islice(self._split(delimiter), _MAX_TITLE_ROWS + 1):
            width = len([cell for cell in cells if cell.strip()])
            is_split = len(cells) > 1 or delimiter == _NO_DELIMITER
            if width and is_split and (width > widest or widest == 1):
                yield _Header(number, cells, delimiter)
            widest = max(widest, width)

    def _missing_columns(self, cells: Sequence[str]) -> list[str]:
        keys = set(map(_column_key, cells))
        if self._template_names:
            return [name for name in self._template_names if _column_key(name) not in keys]
        return [] if keys.intersection(_PROMPT_COLUMNS) else ["prompt"]

    def _no_header_error(self, closest: _Header) -> NanoserveError:
        missing = self._missing_columns(closest.cells)[0]
        found = f"row {closest.number} has {quote([cell.strip() for cell in closest.cells])}"
        advice = (
            "name one so, or use the columns in a --prompt-template such as 'Summarize: {text}'"
        )
        if self._template_names:
            advice = "in a template, {NAME} stands for a column, and {{ and }} for braces"
        problem = f"as a table, it has no column {quote(missing)} ({found})"
        return NanoserveError(Reason.BAD_FILE, f"{problem}; {advice}")

    def _read_header(self) -> list[str]:
        *above, (_, cells) = islice(self._split(self._split_at), self._header_number)
        if any(cell.strip() for _, title in above for cell in title):
            log.info("the header is row %d; skipping the rows above it", self._header_number)
        return cells

    def _find_columns(self) -> dict[str, int]:
        """Returns the index of each column that is used. The others may have any name, or none."""
        keys = list(map(_column_key, self.header))
        if self._template_names:
            # Here a column such as "model" or "priority" is more likely data than a request field.
            names = [*self._template_names, "custom_id"]
        else:
            names = sorted(REQUEST_COLUMNS)
            unused = [name for name in self.header if name and _column_key(name) not in names]
            if unused:
                log.info(
                    "these columns are not request fields, and are not sent: %s", quote(unused)
                )
        index_of_field = {}
        for name in names:
            indices = [index for index, key in enumerate(keys) if key == _column_key(name)]
            if len(indices) > 1:
                problem = f"columns {indices[0] + 1} and {indices[1] + 1} are both {quote(name)}"
                raise NanoserveError(Reason.BAD_FILE, f"{problem}; rename one of them")
            if indices:
                index_of_field[name] = indices[0]
        return index_of_field


def _column_key(name: str) -> str:
    """Makes "Max Tokens" and "max_tokens" the same name."""
    bare = unicodedata.normalize("NFKC", name).strip().strip('"')
    return re.sub(r"[\s_-]+", "_", bare.casefold())
