"""Bounds the log lines about calls that were refused, so that a flood cannot fill the log."""

import logging
import time
from collections import Counter

from nanoserve.common.errors import Reason

_WINDOW_SECONDS = 10
_MAX_LINES = 100  # in a window, for each key and reason

log = logging.getLogger(__name__)


class RefusalLog:
    """Lets each key's first refusals of each reason have their lines, and sums up the rest."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, Reason]] = Counter()
        self._window_start = time.monotonic()

    def allows(self, key_name: str, reason: Reason) -> bool:
        """Counts a refusal, and returns whether it may have a line of its own."""
        self._counts[key_name, reason] += 1
        return self._counts[key_name, reason] <= _MAX_LINES

    def tick(self) -> None:
        """Ends the window when it is over. It must run several times a second."""
        if time.monotonic() >= self._window_start + _WINDOW_SECONDS:
            self.flush()

    def flush(self) -> None:
        for (key_name, reason), count in self._counts.items():
            if count > _MAX_LINES:
                fields = {"key": key_name or None, "reason": reason, "calls": count - _MAX_LINES}
                log.info("more calls were refused", extra={"fields": fields})
        self._counts.clear()
        self._window_start = time.monotonic()
