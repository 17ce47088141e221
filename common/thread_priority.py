"""Lets a thread's work yield to the threads that streams wait for."""

import os
import sys
import threading

_NICENESS = 10


def lower_thread_priority() -> None:
    """Applies to the calling thread, and to those that it starts. It cannot be undone."""
    # On other systems, a priority applies to the whole process.
    if sys.platform == "linux":
        niceness = max(_NICENESS, os.nice(0))
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)
