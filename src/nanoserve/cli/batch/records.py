"""A line's result in OpenAI's batch format, and a file that holds one such record on each line."""

import errno
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from nanoserve.cli.batch.source import HASH_LENGTH, ID_PREFIX, BatchLine
from nanoserve.cli.output_files import reporting_errors_of
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.field_spellings import respell, spellings_in
from nanoserve.router.api.openai.errors import error_body

Record = dict[str, Any]

_ID = re.compile(rf"{ID_PREFIX}[0-9a-f]{{{HASH_LENGTH}}}")
RECORD_START = f'{{"id": "{ID_PREFIX}'.encode()
_ADVICE = "name another output"
# What fsync says of a pipe, a device, or a file system that does not have it.
_CANNOT_SYNC = errno.EINVAL, errno.EROFS, errno.ENOTSUP, errno.ENOSYS


def answered(line: BatchLine, body: Record) -> Record:
    response = {"status_code": 200, "request_id": body["id"], "body": body}
    return _record(line, response, error=None)


def refused(line: BatchLine, error: NanoserveError) -> Record:
    """The response is what HTTP would have sent. `error` adds where the line is in the input."""
    error = respell(error, spellings_in(line.request.get("body", line.request)))
    status = error.reason.http_status
    response = {"status_code": status, "request_id": line.id, "body": error_body(error, status)}
    details = {"code": error.reason, "message": error.message, "line": line.number}
    return _record(line, response, details)


def _record(line: BatchLine, response: Record, error: Record | None) -> Record:
    return {
        "id": line.id,
        "custom_id": line.custom_id,
        "response": response,
        "error": error,
        "digest": line.digest,
    }


def reply_of(record: Record) -> Record | None:
    """Returns the body of the reply, or None if the line failed."""
    match record:
        case {"error": None, "response": {"body": dict(body)}}:
            return body
    return None


class RecordAddress(NamedTuple):
    """Where a record is stored. Results stay on disk, because together they may be huge."""

    file: "RecordFile"
    offset: int
    length: int

    def read(self) -> Record:
        record: Record = json.loads(self.file.read(self.offset, self.length))
        return record


class RecordFile:
    """Records are only ever appended, each in one write, so a kill can damage only the last."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        """`file` must be unbuffered, so that a full disk fails one write and not the close too."""
        self.path = path
        self._file = file
        self._size = 0
        self._torn_offset: int | None = None
        self._lacks_final_newline = False

    def scan(self, advice: str = _ADVICE) -> Iterator[tuple[int, RecordAddress, Record]]:
        """Yields each whole record with its line's number. Raises at anything else."""
        with reporting_errors_of(self.path), self.path.open("rb") as file:
            self._size = 0
            for number, raw in enumerate(file, 1):
                address = RecordAddress(self, self._size, len(raw))
                is_last = not raw.endswith(b"\n")
                if record := _parse_record(raw):
                    self._lacks_final_newline = is_last
                    yield number, address, record
                elif is_last and RECORD_START.startswith(raw[: len(RECORD_START)]):
                    self._torn_offset = self._size
                    return
                elif not raw.isspace():
                    raise self.line_error(number, "is no result of a batch", advice)
                self._size += len(raw)

    def line_error(self, number: int, problem: str, advice: str = _ADVICE) -> NanoserveError:
        message = f"line {number} of {quote(str(self.path))} {problem}; {advice}"
        return NanoserveError(Reason.BAD_FILE, message)

    def repair(self) -> None:
        """After `scan`, removes a last line that is half written, or adds its missing newline."""
        if self._torn_offset is not None:
            with reporting_errors_of(self.path):
                self._file.truncate(self._torn_offset)
        elif self._lacks_final_newline:
            self._write(b"\n")

    def append(self, record: Record) -> RecordAddress:
        data = json.dumps(record).encode() + b"\n"
        address = RecordAddress(self, self._size, len(data))
        self._write(data)
        return address

    def read(self, offset: int, length: int) -> bytes:
        with reporting_errors_of(self.path):
            return os.pread(self._file.fileno(), length, offset)

    def sync(self) -> None:
        """A network file system may report a full disk only here, long after the write."""
        with reporting_errors_of(self.path):
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                if error.errno not in _CANNOT_SYNC:
                    raise

    def _write(self, data: bytes) -> None:
        with reporting_errors_of(self.path):
            while data:  # an unbuffered write may take only a part
                num_written = self._file.write(data)
                self._size += num_written
                data = data[num_written:]


def _parse_record(raw: bytes) -> Record | None:
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"id": str(record_id), "response": _} if _ID.fullmatch(record_id):
            return dict(record)
    return None
