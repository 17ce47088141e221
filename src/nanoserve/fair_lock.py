"""A lock that a busy thread cannot keep from the others."""

import threading

_TURNSTILE_SECONDS = 1


class FairLock:
    """With a plain lock, a thread that steps in a loop would take it again before another woke.

    It is reentrant, because a signal handler may close the engine in the middle of a step.
    """

    def __init__(self) -> None:
        self._turnstile = threading.RLock()  # held by the thread that is next
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        # Only fairness depends on the turnstile. Its holder may be waiting for this very thread.
        is_next = self._turnstile.acquire(timeout=_TURNSTILE_SECONDS)
        try:
            self._lock.acquire()
        finally:
            if is_next:
                self._turnstile.release()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
