"""Writes a batch's results in the input's order, and loses none of them if it is killed.

A result goes to a journal beside the output as soon as it is finished, and from there to the
output when its turn comes. If earlier records have to change, the output is written anew under
another name, and replaces the old one only when it is complete.
"""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from nanoserve.cli.batch.plan import ResumePlan
from nanoserve.cli.batch.records import Record, RecordAddress, RecordFile
from nanoserve.cli.batch.source import BatchLine
from nanoserve.cli.batch.totals import BatchTotals
from nanoserve.cli.output_files import reporting_errors_of
from nanoserve.common.errors import quote

log = logging.getLogger("nanoserve")


class BatchOutput:
    """The file of results. What an earlier run wrote is untouched until `start`."""

    def __init__(self, path: Path, lines: Iterable[BatchLine], cleanup: ExitStack) -> None:
        """Reads all of `lines` to make the plan. `cleanup` closes the files."""
        self.totals = BatchTotals()
        self._cleanup = cleanup
        # The other files go beside a link's target, which is also what gets replaced.
        self._real_path = Path(os.path.realpath(path))
        self._journal_path = self._beside("journal")
        with reporting_errors_of(path):
            is_new = not path.exists()
            self._is_file = is_new or path.is_file()  # or else it is a pipe or a device
            if is_new:
                # Whoever deletes the output wants to start again.
                self._journal_path.unlink(missing_ok=True)
        self.file = self._open(path, is_file=self._is_file)
        has_journal = self._is_file and self._journal_path.exists()
        self._journal = self._open(self._journal_path) if has_journal else None
        self.plan = ResumePlan(lines, self.file if self._is_file else None, self._journal)

        self._target = self.file  # where the records go in order
        self._old: RecordFile | None = None  # where the outdated results go
        self._next_position = 1
        self._waiting: dict[int, RecordAddress] = {}  # new results in the journal, by position

    def start(self) -> None:
        """Mends what a kill has left, and writes the kept results that come first."""
        if self._journal:
            self._journal.repair()
        if self.plan.outdated:
            self._old = self._open_old()
        partial_path = self._beside("partial")
        with reporting_errors_of(partial_path):
            if self._is_file and partial_path.exists():
                partial_path.unlink()  # a killed run left it, and it holds only copies
        if self.plan.can_append:
            self.file.repair()
        else:
            self._target = self._open_beside("partial")
            self._cleanup.callback(partial_path.unlink, missing_ok=True)
        self._write_in_order()

    def save(self, line: BatchLine, record: Record) -> None:
        self._journal = self._journal or self._new_journal()
        self._waiting[line.position] = self._journal.append(record)
        self._write_in_order()

    def finish(self) -> None:
        """Each step leaves every finished result in some file, so a kill between two is safe."""
        if self._old:
            self._set_outdated_aside(self._old)
        self._target.sync()
        with reporting_errors_of(self.file.path):
            if self._target is not self.file:
                self._target.path.replace(self._real_path)
            if self._journal and self._journal.path == self._journal_path:
                self._journal_path.unlink(missing_ok=True)

    def _write_in_order(self) -> None:
        """Writes the records whose turn has come."""
        while True:
            position = self._next_position
            kept = self.plan.kept.get(position)
            if kept:
                record = kept.earlier.address.read() | {"id": kept.id, "digest": kept.digest}
            elif position in self._waiting:
                record = self._waiting.pop(position).read()
            else:
                return
            is_there_already = self.plan.can_append and position <= self.plan.num_in_output
            if not is_there_already:
                self._target.append(record)
            self.totals.add(record, is_kept=kept is not None)
            self._next_position += 1

    def _open_old(self) -> RecordFile:
        """This is done before the run, because the user may have a file of that name."""
        file = self._open_beside("old")
        for _ in file.scan("move that file away"):  # this finds a record that a kill tore
            pass
        file.repair()
        return file

    def _set_outdated_aside(self, file: RecordFile) -> None:
        outdated = self.plan.outdated
        for address in outdated:
            file.append(address.read())
        file.sync()
        message = "moved the results of edited or removed lines (%d) to %s"
        log.info(message, len(outdated), quote(str(file.path)))

    def _new_journal(self) -> RecordFile:
        if self._is_file:
            if os.access(self._real_path.parent, os.W_OK):
                return self._open_beside("journal")
            log.warning("the output's folder is read-only, so a kill can lose the latest results")
        folder = Path(tempfile.gettempdir())
        with reporting_errors_of(folder):
            file = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        return RecordFile(folder, file)

    def _open(self, path: Path, is_file: bool = True) -> RecordFile:
        with reporting_errors_of(path):
            mode = "a+b" if is_file else "ab"
            file = self._cleanup.enter_context(path.open(mode, buffering=0))
            if is_file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    raise BlockingIOError  # another run has just replaced it
        return RecordFile(path, file)

    def _open_beside(self, suffix: str) -> RecordFile:
        """The file gets the output's permissions, because it holds the same results."""
        file = self._open(self._beside(suffix))
        with suppress(OSError):  # some file systems have no permissions
            shutil.copymode(self._real_path, file.path)
        return file

    def _beside(self, suffix: str) -> Path:
        return Path(f"{self._real_path}.{suffix}")
