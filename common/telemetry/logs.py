"""Formats log lines as text or JSON. To add fields to a line, pass `extra={"fields": {...}}`."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TextIO

from nanoserve.common.config.settings import Settings

_TIMEOUTS_BEFORE_A_WARNING = 2
_HANDLER = logging.StreamHandler()


class DelayedWarning:
    """Logs one warning about a problem, once it has lasted longer than a peer's usual restart."""

    def __init__(self, log: logging.Logger, settings: Settings) -> None:
        self._log = log
        self._delay = _TIMEOUTS_BEFORE_A_WARNING * settings.heartbeat_timeout
        self.reset()

    def reset(self) -> None:
        """Call this when the problem is over."""
        self._first_seen_at: float | None = None
        self._has_warned = False

    def note(self, message: str) -> None:
        """Call this each time that the problem is seen."""
        now = time.monotonic()
        if self._first_seen_at is None:
            self._first_seen_at = now
        if not self._has_warned and now > self._first_seen_at + self._delay:
            self._log.warning("%s", message)
            self._has_warned = True


class _Formatter(logging.Formatter):
    """What both formats know: the process's service, and its model if there are several."""

    def __init__(self, service: str, model: str | None) -> None:
        super().__init__()
        self._service = service
        self._model = model

    def _extra_fields(self, record: logging.LogRecord) -> dict[str, object]:
        fields = {"model": self._model, **getattr(record, "fields", {})}
        return {name: value for name, value in fields.items() if value is not None}


class _TextFormatter(_Formatter):
    """Writes `nanoserve: MESSAGE name=value ...`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"nanoserve: {record.getMessage()}"
        for name, value in self._extra_fields(record).items():
            # JSON's escapes keep a client's text from breaking out of its quotes or its line.
            line += f" {name}={json.dumps(value)}"
        return line


class _JsonFormatter(_Formatter):
    """Writes one JSON object for each record."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": super().format(record),
        }
        return json.dumps(line | self._extra_fields(record))


def set_up_logs(log_format: str | None = None, service: str = "", model: str | None = None) -> None:
    """Sends logs and warnings to standard error. A second call changes the format."""
    formatter = _JsonFormatter if log_format == "json" else _TextFormatter
    _HANDLER.setFormatter(formatter(service, model))
    logging.basicConfig(handlers=[_HANDLER])
    logging.captureWarnings(True)
    logging.getLogger("nanoserve").setLevel(logging.INFO)


@contextmanager
def logs_written_to(stream: TextIO) -> Iterator[None]:
    """Sends the logs to another stream until the block ends."""
    previous = _HANDLER.stream
    _HANDLER.setStream(stream)
    try:
        yield
    finally:
        with suppress(OSError):  # this flushes the stream, whose terminal may have closed
            _HANDLER.setStream(previous)


@contextmanager
def log_level(logger_name: str, level: int) -> Iterator[None]:
    """Sets a library's log level until the block ends."""
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
