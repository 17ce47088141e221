"""Loads the scheduling policy, and shields the scheduler from its faults."""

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

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class GuardedPolicy:
    """Wraps a policy, which may be a user's code.

    If one of its methods raises or returns something invalid, the fault is logged and a safe
    default is used instead.
    """

    def __init__(self, setting: object = "priority") -> None:
        """`setting` is the name of a built-in policy, MODULE:CLASS, or a class."""
        try:
            self._policy = _policy_class(setting)()
        except Exception as error:
            message = f"scheduling_policy {quote(setting)} cannot be used: {first_line(error)}"
            raise NanoserveError(Reason.INVALID_SETTING, message) from error
        self.refreshes_keys = bool(self._policy.refreshes_keys)
        # A policy that keeps the default `displaces` is never asked. That saves building a
        # RequestInfo for every running sequence in every step.
        self.may_displace = type(self._policy).displaces is not SchedulingPolicy.displaces
        self._num_faults: Counter[str] = Counter()  # by method

    def key(self, request: RequestInfo) -> tuple[float, ...]:
        def call() -> tuple[float, ...]:
            return _validated_key(self._policy.key(request))

        return self._guard("key", call, default=(math.inf,))

    def displaces(self, waiting: RequestInfo, running: RequestInfo) -> bool:
        def call() -> bool:
            return bool(self._policy.displaces(waiting, running))

        return self._guard("displaces", call, default=False)

    def victim(self, running: list[RequestInfo]) -> int:
        """Returns the index in `running` of the policy's choice."""

        def call() -> int:
            chosen = self._policy.victim(tuple(running))
            for index, request in enumerate(running):
                if request is chosen:
                    return index
            raise TypeError(f"a victim must be one of those that run, not {quote(chosen)}")

        return self._guard("victim", call, default=len(running) - 1)

    def refuses(self, request: RequestInfo) -> bool:
        def call() -> bool:
            return bool(self._policy.refuses(request))

        return self._guard("refuses", call, default=False)

    def _guard(self, method: str, call: Callable[[], Result], default: Result) -> Result:
        try:
            return call()
        except Exception:
            self._num_faults[method] += 1
            count = self._num_faults[method]
            # Only faults 1, 2, 4, 8 and so on are logged, so that they cannot flood the log.
            if count.bit_count() == 1:
                name = type(self._policy).__name__
                log.exception("scheduling policy %s.%s failed (fault %d)", name, method, count)
            return default


def _policy_class(setting: object) -> type[SchedulingPolicy]:
    found = setting
    if isinstance(setting, str) and ":" in setting:
        sys.path.append(str(Path.cwd()))  # the module may be in the working folder
        found = resolve_name(setting)
    elif isinstance(setting, str):
        if setting not in BUILT_IN:
            choices = f"it must be one of {', '.join(BUILT_IN)}, or MODULE:CLASS"
            raise ValueError(choices + suggestion(setting, BUILT_IN))
        found = BUILT_IN[setting]
    if not (isinstance(found, type) and issubclass(found, SchedulingPolicy)):
        raise TypeError("it is not a subclass of SchedulingPolicy; give the class itself")
    return found


def _validated_key(key: object) -> tuple[float, ...]:
    """Returns the key as a tuple of numbers. One that cannot be ordered would corrupt the queue."""
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, Real) and not math.isnan(part) for part in parts):
        raise TypeError(f"a key must be a number or a tuple of numbers, not {quote(key)}")
    return parts
