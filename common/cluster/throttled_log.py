"""Logs problems that any peer can cause at will, without letting them fill the log."""

import logging
import time
from collections import Counter

_INTERVAL_SECONDS = 60


class ThrottledLog:
    """Logs each message at most once a minute. The next line says how many were left out."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged_at: dict[str, float] = {}
        self._num_skipped: Counter[str] = Counter()

    def warn(self, message: str, **fields: object) -> None:
        """`message` must be one of a few. Whatever varies, such as an address, goes in `fields`."""
        now = time.monotonic()
        if message in self._logged_at and now < self._logged_at[message] + _INTERVAL_SECONDS:
            self._num_skipped[message] += 1
            return
        self._logged_at[message] = now
        fields["not_logged"] = self._num_skipped.pop(message, None)
        self._log.warning("%s", message, extra={"fields": fields})
