"""A lock that a busy thread cannot keep from the others."""

import threading


class FairLock:
    """With a plain lock, a thread that steps in a loop would take it again before another woke."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()  # held by the thread that is next
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
