"""What one setting accepts."""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from nanoserve.common.errors import NanoserveError, Reason, quote

# Who reads a setting. "llm" and "serve" also take everything that their own services read.
Reader = Literal["llm", "serve", "router", "scheduler", "worker"]

_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Spec:
    kind: type
    readers: tuple[Reader, ...]
    help: str
    choices: tuple[object, ...] = ()
    low: float = 1
    high: float = 2**31 - 1
    is_secret: bool = False
    protects: bool = False  # so, as for a secret, an empty variable is a mistake and not "unset"

    def check(self, label: str, value: object) -> Any:
        """The value as this setting's type; flags and variables arrive as text."""
        parsed: Any = self._parse(value) if isinstance(value, str) else value
        if isinstance(parsed, os.PathLike):
            parsed = os.fspath(parsed)
        if self.kind is float and type(parsed) is int:
            parsed = float(parsed)
        if type(parsed) is self.kind and self._allows(parsed):
            return parsed
        message = f"{label} must be {self._expectation()}"
        message += "" if self.is_secret else f", not {quote(value)}"
        raise NanoserveError(Reason.INVALID_SETTING, message)

    def _parse(self, text: str) -> object:
        try:
            return _BOOLEANS[text.lower()] if self.kind is bool else self.kind(text)
        except (KeyError, ValueError):
            return None

    def _allows(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        if self.is_secret:  # it travels in a header
            return all(re.fullmatch(rf"[!-~]{{{self.low},}}", key) for key in value.split(","))
        return bool(self.low <= value <= self.high) if self.kind in (int, float) else value != ""

    def _expectation(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        if self.is_secret:
            return f"at least {self.low} printable ASCII characters, without spaces"
        span = f"from {self.low:,} to {self.high:,}"
        kinds = {int: f"an integer {span}", float: f"a number {span}", bool: "true or false"}
        return kinds.get(self.kind, "a string that is not empty")
