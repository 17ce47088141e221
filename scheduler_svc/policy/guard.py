"""Loads a policy, and keeps its faults from the scheduler."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote, suggestion
from nanoserve.scheduler_svc.policy.policies import BUILT_IN, RequestInfo, SchedulingPolicy

Answer = TypeVar("Answer")

log = logging.getLogger(__name__)


class GuardedPolicy:
    """Where the policy raises or gives nonsense, that is logged, and a safe answer stands in."""

    def __init__(self, named: object = "priority") -> None:
        """`named` is a built-in's name, MODULE:CLASS, or a class."""
        try:
            self._policy = _class_of(named)()
        except Exception as error:
            message = f"scheduling_policy {quote(named)} cannot be used: {first_line(error)}"
            raise NanoserveError(Reason.INVALID_SETTING, message) from error
        self.refreshes_keys = bool(self._policy.refreshes_keys)
        # Describing every running request in every step would be wasted on these.
        self.may_displace = type(self._policy).displaces is not SchedulingPolicy.displaces
        self._faults: Counter[str] = Counter()

    def key(self, request: RequestInfo) -> tuple[float, ...]:
        return self._ask("key", lambda: _numbers(self._policy.key(request)), (math.inf,))

    def displaces(self, waiting: RequestInfo, running: RequestInfo) -> bool:
        return self._ask("displaces", lambda: bool(self._policy.displaces(waiting, running)), False)

    def victim(self, running: list[RequestInfo]) -> int:
        def place() -> int:
            chosen = self._policy.victim(tuple(running))
            if not (places := [i for i, each in enumerate(running) if each is chosen]):
                raise TypeError(f"a victim must be one of those that run, not {quote(chosen)}")
            return places[0]

        return self._ask("victim", place, -1)

    def refuses(self, request: RequestInfo) -> bool:
        return self._ask("refuses", lambda: bool(self._policy.refuses(request)), False)

    def _ask(self, method: str, question: Callable[[], Answer], fallback: Answer) -> Answer:
        try:
            return question()
        except Exception:
            self._faults[method] += 1
            if (count := self._faults[method]).bit_count() == 1:  # ever more rarely
                name = type(self._policy).__name__
                log.exception("scheduling policy %s.%s failed (fault %d)", name, method, count)
            return fallback


def _class_of(named: object) -> type[SchedulingPolicy]:
    if isinstance(named, str) and ":" in named:
        sys.path.append(str(Path.cwd()))
        named = resolve_name(named)
    elif isinstance(named, str):
        if named not in BUILT_IN:
            choices = f"it must be one of {', '.join(BUILT_IN)}, or MODULE:CLASS"
            raise ValueError(choices + suggestion(named, BUILT_IN))
        named = BUILT_IN[named]
    if not (isinstance(named, type) and issubclass(named, SchedulingPolicy)):
        raise TypeError("it is not a subclass of SchedulingPolicy; give the class itself")
    return named


def _numbers(key: object) -> tuple[float, ...]:
    """Keys that cannot be ordered would corrupt the queue."""
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, Real) and not math.isnan(part) for part in parts):
        raise TypeError(f"a key must be a number or a tuple of numbers, not {quote(key)}")
    return parts
