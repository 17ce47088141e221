"""Writes a finished batch as a table for spreadsheets, in which no cell is a formula.

The table is only a view. The records that a rerun needs are in a JSON Lines file beside it, so it
does no harm that a spreadsheet changes numbers and dates when it saves.
"""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from pathlib import Path

from nanoserve.cli.batch.records import RECORD_START, Record, RecordFile, reply_of
from nanoserve.cli.batch.source import BatchInput
from nanoserve.cli.output_files import atomic_file, reporting_errors_of
from nanoserve.common.errors import NanoserveError, Reason, quote

_RESULT_COLUMNS = (
    *("output", "finish_reason", "reasoning", "tool_calls", "choice"),
    *("prompt_tokens", "completion_tokens", "error"),
)
# Some spreadsheets skip spaces and control characters first, and take the full-width signs too.
_FORMULA_START = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")


def records_path_for(table_path: Path, input_path: Path) -> Path:
    """Returns where the table's records are kept. Refuses to replace a file that is not ours."""
    records_path = Path(f"{table_path}.jsonl")
    with reporting_errors_of(table_path):
        if not table_path.exists() or not table_path.stat().st_size:
            return records_path
        has_records = records_path.is_file() and records_path.stat().st_size > 0
        if has_records and table_path.is_file() and not table_path.samefile(input_path):
            return records_path
        problem = "exists, and is not this batch's table; name another output, or move that file"
        if table_path.is_file() and _starts_with_a_record(table_path):
            step = f"rename it to {quote(str(records_path))}"
            problem = f"holds results as JSON Lines; to keep them, {step} and run this again"
    raise NanoserveError(Reason.BAD_FILE, f"{quote(str(table_path))} {problem}")


def _starts_with_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(RECORD_START)) == RECORD_START


def write_table(path: Path, source: BatchInput, records: RecordFile) -> None:
    """Writes the input's own columns, and then the results. Each choice gets a row."""
    header = source.format.header
    delimiter = "\t" if path.suffix.lower() == ".tsv" else source.format.delimiter
    with (
        reporting_errors_of(path),
        atomic_file(Path(os.path.realpath(path))) as partial,
        # Without the byte order mark, Excel would read the file in a legacy encoding.
        partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        # The quotes keep a spreadsheet that also splits at other delimiters out of the cells.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        names = [*(header or ["custom_id"]), *(_unused(name, header) for name in _RESULT_COLUMNS)]
        writer.writerow(map(_as_plain_text, names))
        in_order = (record for _, _, record in records.scan())
        for line, record in zip_longest(source.lines(), in_order):
            if not line or not record or line.id != record["id"]:
                raise NanoserveError(Reason.BAD_FILE, "the input has changed; run the batch again")
            for result in _results(record):
                cells = [*(line.cells or [line.custom_id]), *map(result.get, _RESULT_COLUMNS)]
                writer.writerow(map(_as_plain_text, cells))


def _results(record: Record) -> Iterator[Record]:
    """Yields the cells of each choice or embedding, by their column."""
    reply = reply_of(record)
    if reply is None:
        yield {"error": record["error"]["message"]}
        return
    # Only the first row has the request's token counts, so that a column's sum is right.
    usage = reply["usage"]
    for choice in reply.get("choices") or reply["data"]:
        message = choice.get("message", {})
        yield usage | {
            "output": choice.get("text") or choice.get("embedding") or message.get("content"),
            "finish_reason": choice.get("finish_reason"),
            "reasoning": message.get("reasoning_content"),
            "tool_calls": message.get("tool_calls"),
            "choice": choice["index"],
        }
        usage = {}


def _unused(name: str, header: Sequence[str]) -> str:
    """Returns the name, with a number added if the input has such a column too."""
    taken = {each.casefold() for each in header}
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in candidates if each not in taken)


def _as_plain_text(value: object) -> str:
    """Puts an apostrophe before text that a spreadsheet would evaluate."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_formula = _FORMULA_START.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
