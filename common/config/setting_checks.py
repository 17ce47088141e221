"""Checks what users give as settings: the value of each, and the names of variables."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

# A part of nanoserve that takes settings: the class `LLM`, `nanoserve serve`, or one service. The
# first two also take the settings of the services that they run.
Component = Literal["llm", "serve", "router", "scheduler", "worker"]

PREFIX = "NANOSERVE_"  # of the environment variables

_BOOLEANS = {
    **dict.fromkeys(["1", "true", "yes", "on"], True),
    **dict.fromkeys(["0", "false", "no", "off"], False),
}
# Kubernetes sets such variables in every pod, for each Service whose name starts with "nanoserve".
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://.*")
# A name that is this similar to one of our variables differs from it by a letter or two.
_TYPO_SIMILARITY = 0.9


@dataclass(frozen=True)
class SettingSpec:
    """One setting's type, help text and limits, and the components that read it."""

    value_type: type
    read_by: tuple[Component, ...]
    help: str
    default: object = None
    choices: tuple[object, ...] = ()
    # The range of a number. For a secret, `minimum` is its shortest length.
    minimum: float = 1
    maximum: float = 2**31 - 1
    # A secret is never shown in a message.
    is_secret: bool = False
    # An empty variable usually means "unset". For a secret or a setting that protects the server
    # it is an error, so that a broken deployment script cannot turn the protection off.
    is_protective: bool = False

    def check(self, label: str, value: object) -> Any:
        """Returns the value as this setting's type, or raises an error that names `label`."""
        # Flags and variables arrive as text.
        parsed: Any = self._parse(value) if isinstance(value, str) else value
        if isinstance(parsed, os.PathLike):
            parsed = os.fspath(parsed)
        if self.value_type is float and type(parsed) is int:
            parsed = float(parsed)
        # isinstance would accept True as an integer.
        if type(parsed) is self.value_type and self._is_within_limits(parsed):
            return parsed
        message = f"{label} must be {self._describe_limits()}"
        if not self.is_secret:
            message += f", not {quote(value)}"
        raise NanoserveError(Reason.INVALID_SETTING, message)

    def _parse(self, text: str) -> object:
        """Returns None if the text is not a value of this setting's type."""
        if self.value_type is bool:
            return _BOOLEANS.get(text.lower())
        try:
            return self.value_type(text)
        except ValueError:
            return None

    def _is_within_limits(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        if self.is_secret:
            # A key travels in a header, so it must be printable ASCII without spaces.
            pattern = rf"[!-~]{{{self.minimum},}}"
            return all(re.fullmatch(pattern, key) for key in value.split(","))
        if self.value_type in (int, float):
            return bool(self.minimum <= value <= self.maximum)
        return bool(value != "")

    def _describe_limits(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        if self.is_secret:
            return f"at least {self.minimum} printable ASCII characters, without spaces"
        if self.value_type is int:
            return f"an integer from {self.minimum:,} to {self.maximum:,}"
        if self.value_type is float:
            return f"a number from {self.minimum:,} to {self.maximum:,}"
        if self.value_type is bool:
            return "true or false"
        return "a string that is not empty"


def check_boolean(label: str, value: object) -> bool:
    return bool(SettingSpec(bool, read_by=(), help="").check(label, value))


def is_from_kubernetes(variable: str, value: str) -> bool:
    """Whether Kubernetes set the variable for a Service, as in NANOSERVE_HTTP_PORT=tcp://..."""
    is_service_url = variable.endswith("_PORT") and _SERVICE_URL.fullmatch(value)
    return bool(is_service_url or _SERVICE_VARIABLE.fullmatch(variable))


def misspelt_variables(environ: Mapping[str, str], known: Collection[str]) -> list[str]:
    """Returns a message for each variable that looks like a setting, but is not one.

    The mistake may also be in the prefix, or in the case of the letters.
    """
    messages = []
    for variable, value in environ.items():
        if variable in known or is_from_kubernetes(variable, value):
            continue
        name = variable.upper()
        close_matches = difflib.get_close_matches(name, known, n=1, cutoff=_TYPO_SIMILARITY)
        if name.startswith(PREFIX) or close_matches:
            messages.append(f"{quote(variable)} is not a setting{suggestion(name, known)}")
    return messages
