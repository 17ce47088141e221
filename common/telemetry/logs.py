"""Log lines, as text or JSON. A record's `extra={"fields": {...}}` go with its message."""

import json
import logging
import time
from datetime import UTC, datetime

from nanoserve.common.config.settings import Settings

_HEARTBEATS_BEFORE_A_WARNING = 2
_HANDLER = logging.StreamHandler()


class SlowWarning:
    """One line about a trouble, once it has lasted too long to be a peer's ordinary restart."""

    def __init__(self, log: logging.Logger, settings: Settings) -> None:
        self._log = log
        self._patience = _HEARTBEATS_BEFORE_A_WARNING * settings.heartbeat_timeout
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._has_warned = False

    def note(self, message: str) -> None:
        self._since = self._since or time.monotonic()
        if not self._has_warned and time.monotonic() > self._since + self._patience:
            self._log.warning("%s", message)
            self._has_warned = True


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # As JSON, a caller's text stays within its quotes and its line.
        fields = (f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return f"nanoserve: {record.getMessage()}{''.join(fields)}"


class _Json(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "service": self._service}
        return json.dumps(line | {"message": super().format(record)} | _fields(record))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {k: v for k, v in getattr(record, "fields", {}).items() if v is not None}


def set_up_logs(log_format: str | None = None, service: str = "") -> None:
    _HANDLER.setFormatter(_Json(service) if log_format == "json" else _Text())
    logging.basicConfig(handlers=[_HANDLER])
    logging.captureWarnings(True)
    logging.getLogger("nanoserve").setLevel(logging.INFO)
