"""Bounds the work of a chat template, which is a program that a caller's messages can drive.

The bounds that count are steps and characters, which do not depend on the machine or its load. A
limit on processor time backs them up, for a template whose single steps are slow.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from nanoserve.common.errors import NanoserveError, Reason

# Any chat may take the first number of steps, and more for each JSON value and character in it.
_BASE_STEPS = 100_000
_STEPS_PER_VALUE = 1000
_STEPS_PER_CHARACTER = 10
# Gemma 4's template scans all the other messages for each one. This lets it show 3,000 or so.
_MAX_STEPS = 6_000_000
_STEPS_PER_CALL = 10  # A call through the sandbox takes as long as this many turns of a loop.
_MAX_LENGTH = 1 << 25  # of a string or a list, and of all that one rendering prints
_MAX_SECONDS = 60


class _Clock:
    """Counts the processor time of the thread that made it."""

    def __init__(self) -> None:
        self._end = time.thread_time() + _MAX_SECONDS
        # The wall clock is much cheaper to read, and the time cannot be up before this.
        self.next_check = time.monotonic() + _MAX_SECONDS

    def check(self) -> None:
        seconds_left = self._end - time.thread_time()
        if seconds_left <= 0:
            _refuse(Reason.CHAT_TEMPLATE, f"runs for more than {_MAX_SECONDS} s", _MAX_SECONDS)
        self.next_check = time.monotonic() + seconds_left


class RenderMeter:
    """Counts the steps and the output of one rendering."""

    def __init__(self, variables: Mapping[str, Any], clock: _Clock) -> None:
        self._variables = variables
        self._clock = clock
        self._num_steps = 0
        self._max_steps = min(_BASE_STEPS, _MAX_STEPS)
        self._num_printed = 0

    def count_loop(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._num_steps += 1
            if self._num_steps > self._max_steps or time.monotonic() > self._clock.next_check:
                self._check()
            yield item

    def count_call(self) -> None:
        self._num_steps += _STEPS_PER_CALL
        if self._num_steps > self._max_steps or time.monotonic() > self._clock.next_check:
            self._check()

    def count_output(self, length: int) -> None:
        self._num_printed += length
        if self._num_printed > _MAX_LENGTH:
            problem = f"writes a prompt longer than {_MAX_LENGTH:,} characters"
            _refuse(Reason.PROMPT_TOO_LONG, problem, _MAX_LENGTH)

    def _check(self) -> None:
        self._clock.check()
        if self._num_steps <= self._max_steps:
            return
        # Few chats get this far, so only now is this one measured.
        self._max_steps = min(_BASE_STEPS + _steps_for(self._variables), _MAX_STEPS)
        if self._num_steps <= self._max_steps:
            return
        problem = f"loops more than {self._max_steps:,} times"
        if self._max_steps < _MAX_STEPS:
            _refuse(Reason.CHAT_TEMPLATE, problem, self._max_steps)
        # This reason makes a client, or `drop_oldest_turns`, shorten the chat.
        _refuse(Reason.PROMPT_TOO_LONG, f"{problem}; send fewer messages", _MAX_STEPS)


current_meter: ContextVar[RenderMeter] = ContextVar("current_meter")
_current_clock: ContextVar[_Clock | None] = ContextVar("current_clock", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    """Makes all the renderings in the block share one limit. The outermost block counts."""
    token = _current_clock.set(_current_clock.get() or _Clock())
    try:
        yield
    finally:
        _current_clock.reset(token)


@contextmanager
def metered(variables: Mapping[str, Any]) -> Iterator[None]:
    """Bounds one rendering of a template with these variables."""
    token = current_meter.set(RenderMeter(variables, _current_clock.get() or _Clock()))
    try:
        yield
    finally:
        current_meter.reset(token)


def check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        problem = f"makes a text or a list longer than {_MAX_LENGTH:,}"
        _refuse(Reason.CHAT_TEMPLATE, problem, _MAX_LENGTH)


def _steps_for(value: object) -> int:
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return _STEPS_PER_VALUE + sum(map(_steps_for, items))
    num_characters = len(value) if isinstance(value, str) else 0
    return _STEPS_PER_VALUE + _STEPS_PER_CHARACTER * num_characters


def _refuse(reason: Reason, problem: str, limit: int) -> NoReturn:
    raise NanoserveError(reason, f"the chat template {problem}", field="messages", limit=limit)
