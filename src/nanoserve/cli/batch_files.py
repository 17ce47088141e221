"""The input and output files of `nanoserve batch`.

Results are written in the order of the input. So the output is also the record of how far a run
got, and a later run can resume from it.
"""

import codecs
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.config.files import decode_stream
from nanoserve.common.errors import NanoserveError, Reason, quote

# Bytes that cannot be decoded become this lone surrogate, so that only their own line fails.
INVALID_BYTES_MARK = "\udfff"
_MARK_INVALID_BYTES = "nanoserve.mark"  # the name of the codec error handler that does so
codecs.register_error(
    _MARK_INVALID_BYTES, lambda error: (INVALID_BYTES_MARK, getattr(error, "end", 0))
)


class InputLine(NamedTuple):
    """A line of the input that is not blank."""

    number: int  # counts every line of the file, from 1
    id: str  # a hash of the text and of its position among the lines that are not blank
    text: str  # truncated just beyond the limit on a request's size


class BatchInput:
    """The file of requests. It is read a line at a time, so it may be huge, or a pipe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reporting_errors_of(path):
            self._file = decode_stream(path.open("rb"), _MARK_INVALID_BYTES)

    def count(self) -> int | None:
        """The number of requests, or None for a pipe, which can be read only once."""
        if not self._file.seekable():
            return None
        total = sum(1 for _ in self.lines())
        self._file.seek(0)
        return total

    def lines(self) -> Iterator[InputLine]:
        position = 0
        with _reporting_errors_of(self._path):
            for number, raw_text in enumerate(iter(self._read_line, ""), 1):
                # A file that was concatenated from several has byte order marks inside it.
                text = raw_text.lstrip("\ufeff").strip()
                if not text:
                    continue
                position += 1
                digest = hashlib.sha256(f"{position} {text}".encode(errors="replace"))
                yield InputLine(number, f"batch_req_{digest.hexdigest()[:24]}", text)

    def close(self) -> None:
        self._file.close()

    def _read_line(self) -> str:
        """Returns "" at the end of the file. The rest of a line that is too long is skipped."""
        text = self._file.readline(MAX_REQUEST_BYTES + 1)
        last_read = text
        while last_read and not last_read.endswith("\n"):
            last_read = self._file.readline(MAX_REQUEST_BYTES)
        return text


class BatchOutput:
    """The file of results. What an earlier run wrote is untouched until `repair_last_line`."""

    def __init__(self, path: Path) -> None:
        self.num_written = 0
        self.num_failed = 0
        # For each (name, fingerprint) of a model in an earlier run's results, the number of the
        # first line that it answered. The fingerprint is empty in the first release's files.
        self.earlier_models: dict[tuple[str, str], int] = {}
        self._partial_line_offset: int | None = None
        self._lacks_final_newline = False
        self._path = path
        with _reporting_errors_of(path):
            # Without a buffer, a full disk fails one write, and does not fail the close as well.
            self._file: BinaryIO = path.open("ab", buffering=0)
            if path.is_file():
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def skip_done(self, lines: Iterator[InputLine]) -> Iterator[InputLine]:
        """Checks what an earlier run wrote against `lines`, and returns the lines left to do."""
        if not self._path.is_file():
            return lines
        with _reporting_errors_of(self._path), self._path.open("rb") as earlier:
            for number, raw in enumerate(earlier, 1):
                if raw.isspace() and raw.endswith(b"\n"):
                    continue
                line = next(lines, None)
                record = _parse_record(raw)
                if line and record.get("id") == line.id:
                    self._count(record)
                    self._remember_model(record, number)
                    self._lacks_final_newline = not raw.endswith(b"\n")
                elif line and _is_partial_result(raw, line):
                    self._partial_line_offset = earlier.tell() - len(raw)
                    return chain([line], lines)
                else:
                    raise self.line_error(number, "is no result of this input")
        return lines

    def line_error(self, number: int, problem: str) -> NanoserveError:
        message = f"line {number} of {quote(str(self._path))} {problem}; name another output"
        return NanoserveError(Reason.BAD_FILE, message)

    def repair_last_line(self) -> None:
        """Removes a last line that a crash left half written, or adds its missing newline."""
        if self._partial_line_offset is not None:
            with _reporting_errors_of(self._path):
                self._file.truncate(self._partial_line_offset)
        elif self._lacks_final_newline:
            self._write(b"\n")

    def append(self, record: dict[str, Any]) -> None:
        self._write(json.dumps(record).encode() + b"\n")
        self._count(record)

    def close(self) -> None:
        with suppress(OSError):  # a pipe cannot be synced
            os.fsync(self._file.fileno())
        self._file.close()

    def _write(self, data: bytes) -> None:
        with _reporting_errors_of(self._path):
            while data:  # an unbuffered write may take only a part
                num_written = self._file.write(data)
                data = data[num_written:]

    def _remember_model(self, record: dict[str, Any], number: int) -> None:
        match record:
            case {"response": {"body": {"model": str(name)} as body}}:
                fingerprint = str(body.get("system_fingerprint") or "")
                self.earlier_models.setdefault((name, fingerprint), number)

    def _count(self, record: dict[str, Any]) -> None:
        self.num_written += 1
        if record.get("error") is not None:
            self.num_failed += 1


@contextmanager
def _reporting_errors_of(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_locked = isinstance(error, BlockingIOError)
        cause = "another run is writing it" if is_locked else error.strerror
        raise NanoserveError(Reason.BAD_FILE, f"cannot use {quote(str(path))}: {cause}") from error


def _parse_record(raw: bytes) -> dict[str, Any]:
    """Returns an empty record for a line that is not a JSON object."""
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _is_partial_result(raw: bytes, line: InputLine) -> bool:
    """Whether `raw` is the start of the line's result, cut off by a crash."""
    if raw.endswith(b"\n"):
        return False
    expected_start = json.dumps({"id": line.id}).encode().removesuffix(b"}")
    return raw.startswith(expected_start) or expected_start.startswith(raw)
