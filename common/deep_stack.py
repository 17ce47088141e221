"""Runs a function on a very large stack, for compiling grammars.

llguidance recurses along a schema's chain of $refs, and a stack overflow kills the process.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# This is only address space. The longest chains that fit MAX_GRAMMAR_LENGTH touch a quarter of it.
_STACK_BYTES = 512 << 20
# Python has one stack size for all new threads, so only one caller may change it at a time.
_stack_size_lock = threading.Lock()

Result = TypeVar("Result")


def on_deep_stack(work: Callable[[], Result]) -> Result:
    """Calls `work` on a new thread, so that the stack's memory is released afterwards."""
    with ThreadPoolExecutor(1) as executor:
        with _stack_size_lock:
            usual_size = threading.stack_size(_STACK_BYTES)
            try:
                future = executor.submit(work)
            finally:
                threading.stack_size(usual_size)
        return future.result()
