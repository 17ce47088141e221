"""Formats log lines as text or JSON. To add fields to a line, pass `extra={"fields": {...}}`."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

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


class _TextFormatter(logging.Formatter):
    """Writes `nanoserve: MESSAGE name=value ...`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"nanoserve: {record.getMessage()}"
        for name, value in _extra_fields(record).items():
            # JSON's escapes keep a client's text from breaking out of its quotes or its line.
            line += f" {name}={json.dumps(value)}"
        return line


class _JsonFormatter(logging.Formatter):
    """Writes one JSON object for each record."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": super().format(record),
        }
        return json.dumps(line | _extra_fields(record))


def _extra_fields(record: logging.LogRecord) -> dict[str, object]:
    fields = getattr(record, "fields", {})
    return {name: value for name, value in fields.items() if value is not None}


def set_up_logs(log_format: str | None = None, service: str = "") -> None:
    """Sends logs and warnings to standard error. A second call changes the format."""
    _HANDLER.setFormatter(_JsonFormatter(service) if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[_HANDLER])
    logging.captureWarnings(True)
    logging.getLogger("nanoserve").setLevel(logging.INFO)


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
