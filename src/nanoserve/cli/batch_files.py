"""A batch's two files. Results are written in the input's order, so the output is also the record
of how far a run has got."""

import codecs
import fcntl
import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from nanoserve.common.cluster.network import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason, quote

# Damaged bytes become a lone surrogate, which fails their line and no other.
DAMAGE = "\udfff"
codecs.register_error("nanoserve.mark", lambda error: (DAMAGE, getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int  # in the file, from 1
    id: str  # from its text and its place among the lines that are not blank
    text: str  # cut short past the limit on a request's size


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (
            "another run is writing it" if isinstance(error, BlockingIOError) else error.strerror
        )
        raise NanoserveError(Reason.BAD_FILE, f"cannot use {quote(str(path))}: {cause}") from error


class Input:
    def __init__(self, path: Path) -> None:
        self._path = path
        with naming_faults(path):
            raw = path.open("rb")
            encoding = json.detect_encoding(raw.peek(4)[:4])
        self._file: TextIO = io.TextIOWrapper(raw, encoding, "nanoserve.mark")

    def count(self) -> int | None:
        """None for a pipe."""
        if not self._file.seekable():
            return None
        total = sum(1 for _ in self.lines())
        self._file.seek(0)
        return total

    def lines(self) -> Iterator[Line]:
        place = 0
        with naming_faults(self._path):
            for number, text in enumerate(iter(self._read_line, ""), 1):
                # Files that were joined end to end have byte order marks within.
                if text := text.lstrip("\ufeff").strip():
                    place += 1
                    digest = hashlib.sha256(f"{place} {text}".encode(errors="replace"))
                    yield Line(number, f"batch_req_{digest.hexdigest()[:24]}", text)

    def close(self) -> None:
        self._file.close()

    def _read_line(self) -> str:
        rest = text = self._file.readline(MAX_REQUEST_BYTES + 1)
        while rest and not rest.endswith("\n"):
            rest = self._file.readline(MAX_REQUEST_BYTES)
        return text


class Output:
    """The file of results. What an earlier run wrote stays untouched until `mend`."""

    def __init__(self, path: Path) -> None:
        self.num_written = self.num_failed = 0
        # Each model's name and fingerprint, with the first line that it answered. The first
        # release wrote no fingerprints, so there they are empty.
        self.earlier_models: dict[tuple[str, str], int] = {}
        self._torn_at: int | None = None
        self._lacks_line_end = False
        self._path = path
        with naming_faults(path):
            # Written without a buffer, so that a full disk fails one write and not also the close.
            self._file: BinaryIO = path.open("ab", buffering=0)
            if path.is_file():
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def skip_done(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Checks what an earlier run wrote against `lines`, and returns those left to do."""
        if not self._path.is_file():
            return lines
        with naming_faults(self._path), self._path.open("rb") as earlier:
            for number, raw in enumerate(earlier, 1):
                if raw.isspace() and raw.endswith(b"\n"):
                    continue
                line, record = next(lines, None), _record(raw)
                if line and record.get("id") == line.id:
                    self._count(record)
                    self._note_model(record, number)
                    self._lacks_line_end = not raw.endswith(b"\n")
                elif line and _is_torn(raw, line):
                    self._torn_at = earlier.tell() - len(raw)
                    return chain([line], lines)
                else:
                    raise self.refusal(number, "is no result of this input")
        return lines

    def refusal(self, number: int, problem: str) -> NanoserveError:
        message = f"line {number} of {quote(str(self._path))} {problem}; name another output"
        return NanoserveError(Reason.BAD_FILE, message)

    def mend(self) -> None:
        """Drops or completes a last line that a crash left half written."""
        if self._torn_at is not None:
            with naming_faults(self._path):
                self._file.truncate(self._torn_at)
        elif self._lacks_line_end:
            self._write(b"\n")

    def append(self, record: dict[str, Any]) -> None:
        self._write(json.dumps(record).encode() + b"\n")
        self._count(record)

    def close(self) -> None:
        with suppress(OSError):  # a pipe has nothing to sync
            os.fsync(self._file.fileno())
        self._file.close()

    def _write(self, data: bytes) -> None:
        with naming_faults(self._path):
            while data:
                data = data[self._file.write(data) :]

    def _note_model(self, record: dict[str, Any], number: int) -> None:
        match record:
            case {"response": {"body": {"model": str(name)} as body}}:
                fingerprint = str(body.get("system_fingerprint") or "")
                self.earlier_models.setdefault((name, fingerprint), number)

    def _count(self, record: dict[str, Any]) -> None:
        self.num_written += 1
        self.num_failed += record.get("error") is not None


def _record(raw: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(raw), dict):
            return record
    return {}


def _is_torn(raw: bytes, line: Line) -> bool:
    """Whether this is the start of the line's result, cut off by a crash."""
    start = json.dumps({"id": line.id}).encode()[:-1]
    return not raw.endswith(b"\n") and raw[: len(start)] == start[: len(raw)]
