"""A clock that stands still while this process is paused, for the deadlines that judge others.

`time.monotonic` runs on through SIGSTOP, `docker pause` and a virtual machine's migration. A
deadline on that clock has then passed at once, though the work that it times was paused too.

A pause shows as a long gap between two readings. So a process that uses this clock must read it at
least every READ_INTERVAL_SECONDS while it waits. In a service, the heartbeat's thread does that.
"""

import threading
import time

READ_INTERVAL_SECONDS = 0.25
# No more than this much of a gap between two readings counts.
_LONGEST_GAP_SECONDS = 2 * READ_INTERVAL_SECONDS

_lock = threading.Lock()
_last_read_at = time.monotonic()
_paused_seconds = 0.0


def awake_time() -> float:
    """Like `time.monotonic`, without the time for which this process did not run."""
    global _last_read_at, _paused_seconds
    with _lock:
        now = time.monotonic()
        if now - _last_read_at > _LONGEST_GAP_SECONDS:
            _paused_seconds += now - _last_read_at - _LONGEST_GAP_SECONDS
        _last_read_at = now
        return now - _paused_seconds
