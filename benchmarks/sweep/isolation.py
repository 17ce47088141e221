"""Calls a function in a forked process, which may hang, crash or use up memory without harm.

A fork starts with the modules that its parent has imported, which saves seconds for each call.
"""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import psutil

Result = TypeVar("Result")

_MAX_BYTES = 4 * 2**30
_POLL_SECONDS = 0.1
_MAX_MESSAGE_LENGTH = 300


class ChildFailure(Exception):
    """The function raised an error, or its process died or passed a limit."""


def call_isolated(function: Callable[[], Result], log: Path, timeout_seconds: float) -> Result:
    """Returns the function's result. Its output and its traceback go to `log`."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_run, args=(function, log, sender))
    child.start()
    sender.close()
    process = psutil.Process(child.pid)
    try:
        _wait(receiver, process, timeout_seconds)
        result: Result | ChildFailure = receiver.recv()
    except EOFError:
        child.join()
        raise ChildFailure(f"its process ended with status {child.exitcode}") from None
    finally:
        _kill_tree(process)
        child.join()
        receiver.close()
    if isinstance(result, ChildFailure):
        raise result
    return result


def _run(function: Callable[[], object], log: Path, sender: Connection) -> None:
    with log.open("w") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    try:
        result = function()
    except Exception as error:
        traceback.print_exc()
        message = " ".join(f"{type(error).__name__}: {error}".split())
        result = ChildFailure(message[:_MAX_MESSAGE_LENGTH])
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(result)


def _wait(receiver: Connection, process: psutil.Process, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not receiver.poll(_POLL_SECONDS):
        if time.monotonic() > deadline:
            raise ChildFailure(f"it did not finish in {timeout_seconds:g} s")
        if process.memory_info().rss > _MAX_BYTES:
            raise ChildFailure(f"it used more than {_MAX_BYTES / 2**30:g} GiB of memory")


def _kill_tree(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
