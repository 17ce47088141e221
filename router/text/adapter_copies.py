"""Keeps the content of each adapter that a request uses, for as long as the request runs.

An adapter's files may be replaced, overwritten or deleted at any time, and a worker may have to
load the old content after that. It then gets it from here, through its scheduler. The router is the
place for the copy, because everything downstream of it may be lost.
"""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import NamedTuple

from nanoserve.common.config.adapter_files import AdapterContent, AdapterFiles
from nanoserve.common.config.files import FileState
from nanoserve.common.errors import NanoserveError, first_line, quote
from nanoserve.protos.worker_pb2 import AdapterPiece, AdapterQuery

_MAX_BYTES = 4 * 2**30
_MAX_COPIES = 256  # each takes a file descriptor
_PIECE_BYTES = 2 * 2**20
_SWEEP_SECONDS = 5

log = logging.getLogger(__name__)


class AdapterCopy:
    """One version of an adapter, in a temporary file.

    The file has no name, so it is gone once nothing refers to this, or if the process dies.
    """

    def __init__(self, size: int) -> None:
        self.size = size  # of both the adapter's files
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, content: AdapterContent) -> None:
        self._config_size = len(content.config)
        self.size = self._file.write(content.config) + self._file.write(content.weights)
        self._file.flush()

    def read_piece(self, query: AdapterQuery) -> AdapterPiece:
        data = os.pread(self._file.fileno(), _PIECE_BYTES, query.offset)
        return AdapterPiece(query=query, data=data, size=self.size, config_size=self._config_size)


class _CurrentCopy(NamedTuple):
    """The copy of what an adapter's files hold now. It is kept for the next request."""

    states: list[FileState]
    copy: AdapterCopy


class AdapterCopies:
    """The copies of one model's adapters. Threads may share it."""

    def __init__(self, files: AdapterFiles) -> None:
        self._files = files
        self._lock = threading.RLock()  # the garbage collector may call `clear` on any thread
        # Only requests and `_current` keep a copy alive.
        self._all: weakref.WeakSet[AdapterCopy] = weakref.WeakSet()  # also those being written
        self._by_digest: weakref.WeakValueDictionary[str, AdapterCopy] = (
            weakref.WeakValueDictionary()
        )
        self._current: dict[str, _CurrentCopy] = {}  # by name, the least recently used first
        self._is_sweep_due = False
        self._last_warning = ""

    def pin(self, name: str) -> tuple[str, AdapterCopy | None]:
        """Returns the digest of an adapter's content, and a copy for the request to hold.

        If there is no room for a copy, the request runs without one.
        """
        states = self._files.states(name)
        digest = self._files.digest(name)
        copy = self._by_digest.get(digest)
        if copy is None:
            try:
                digest, copy = self._make_copy(name, sum(state.size for state in states))
            except OSError as error:
                self._warn_of_no_copy(name, error)
                return digest, None
        with self._lock:
            self._current.pop(name, None)
            self._current[name] = _CurrentCopy(states, copy)
            self._schedule_sweep()
        return digest, copy

    def read_piece(self, query: AdapterQuery) -> AdapterPiece:
        """Answers a worker. The piece is empty if there is no such copy."""
        if copy := self._by_digest.get(query.digest):
            with suppress(OSError):
                return copy.read_piece(query)
        return AdapterPiece(query=query)

    def clear(self) -> None:
        """Lets go of every copy that no request holds."""
        with self._lock:
            self._current.clear()

    def _make_copy(self, name: str, size: int) -> tuple[str, AdapterCopy]:
        # The files may be large, so the room is checked before they are read, and the lock is not
        # held while they are.
        with self._lock:
            self._make_room(size)
            copy = AdapterCopy(size)
            self._all.add(copy)
        content = self._files.read(name)
        copy.write(content)
        with self._lock:  # another thread may have made the same copy meanwhile
            return content.digest, self._by_digest.setdefault(content.digest, copy)

    def _make_room(self, size: int) -> None:
        """Lets go of the copies that were used longest ago. Those that requests hold stay."""
        while len(self._all) >= _MAX_COPIES or size + sum(c.size for c in self._all) > _MAX_BYTES:
            if size > _MAX_BYTES or not self._current:
                raise OSError(f"copies are limited to {_MAX_COPIES} and {_MAX_BYTES / 2**30:g} GiB")
            del self._current[next(iter(self._current))]
        if shutil.disk_usage(tempfile.gettempdir()).free < 2 * size:
            raise OSError("the folder for temporary files is nearly full")

    def _schedule_sweep(self) -> None:
        if self._is_sweep_due or not self._current:
            return
        self._is_sweep_due = True
        timer = threading.Timer(_SWEEP_SECONDS, self._sweep)
        timer.daemon = True
        timer.start()

    def _sweep(self) -> None:
        """Lets go of the copies of files that have changed or gone. Requests keep theirs."""
        with self._lock:
            known = {name: current.states for name, current in self._current.items()}
        outdated = [name for name, states in known.items() if self._has_changed(name, states)]
        with self._lock:
            for name in outdated:
                if name in self._current and self._current[name].states == known[name]:
                    del self._current[name]
            self._is_sweep_due = False
            self._schedule_sweep()

    def _has_changed(self, name: str, states: list[FileState]) -> bool:
        try:
            return self._files.states(name) != states
        except NanoserveError:
            return True

    def _warn_of_no_copy(self, name: str, error: OSError) -> None:
        cause = error.strerror or first_line(error)
        if cause != self._last_warning:
            self._last_warning = cause
            risk = "its open requests may fail if it is replaced"
            log.warning("adapter %s has no copy, so %s: %s", quote(name), risk, cause)
