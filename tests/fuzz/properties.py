"""Runs seeded cases against one property: the result is an answer or a named refusal."""

import random
import resource
import signal
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

from nanoserve import NanoserveError

_MAX_CPU_SECONDS = 20  # for one case, which may have to import a part of transformers
_MAX_GROWTH = 512 << 20
_MIN_SHARE = 0.1  # of the cases that are accepted, and of those that are refused
_MIN_CASES_FOR_SHARES = 30
_MAX_MESSAGE_LENGTH = 1000


class Refused(Exception):
    """A case raises this for a refusal that it has checked itself."""


class Hang(BaseException):
    """No `except Exception` in the code under test can swallow this."""


def counts(usual, sweep, marks=()):
    """Runs a test with the usual `num_cases`, and with many more as a sweep."""
    sweep_marks = pytest.mark.sweep, pytest.mark.timeout(3600)
    params = pytest.param(usual, marks=marks), pytest.param(sweep, marks=sweep_marks)
    return pytest.mark.parametrize("num_cases", params)


def check_cases(name, num_cases, attempt):
    """Calls `attempt(rng, notes)` for each case. It appends to `notes` what it has damaged.

    Each case has its own seed, so a failure can be run alone. The first of each kind is printed.
    """
    outcomes = Counter()
    failures = []
    for index in range(num_cases):
        notes = []
        try:
            with _bounded():
                attempt(random.Random(f"{name} {index}"), notes)
            outcomes["accepted"] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            if _is_named_refusal(error):
                outcomes["refused"] += 1
            elif (kind := _kind_of(error)) not in failures:
                failures.append(kind)
                print(f"\n{kind}\n{name} {index}: {ascii(notes)[:1500]}\n{ascii(error)[:600]}")
    print(f"{name}: {dict(outcomes)}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if num_cases >= _MIN_CASES_FOR_SHARES:
        assert outcomes["accepted"] >= _MIN_SHARE * num_cases, outcomes
        assert outcomes["refused"] >= _MIN_SHARE * num_cases, outcomes


def is_clean(message):
    """A message is one short line, whatever the input was."""
    return message.isprintable() and 0 < len(message) < _MAX_MESSAGE_LENGTH


def _is_named_refusal(error):
    if isinstance(error, NanoserveError):
        return error.reason != "INTERNAL" and is_clean(error.message)
    return isinstance(error, Refused)


def _kind_of(error):
    """Names the error's type, and the last line of ours that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "site-packages" not in frame.filename][-1]
    kind = f"{type(error).__name__} at {ours.filename}:{ours.lineno}"
    return f"{kind}: {str(error)[:60]}" if isinstance(error, AssertionError) else kind


@contextmanager
def _bounded():
    """Fails a case that spins, or that takes much memory, before it harms the machine."""

    def give_up(*_):
        raise Hang

    old_handler = signal.signal(signal.SIGVTALRM, give_up)
    old_limits = resource.getrlimit(resource.RLIMIT_DATA)
    old_peak = _peak_memory()
    if sys.platform == "linux":
        limit = psutil.Process().memory_info().data + 4 * _MAX_GROWTH
        resource.setrlimit(resource.RLIMIT_DATA, (limit, old_limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old_handler)
        resource.setrlimit(resource.RLIMIT_DATA, old_limits)
        assert _peak_memory() - old_peak < _MAX_GROWTH, "a huge allocation"


def _peak_memory():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
