"""The two kinds of entry in the table of vLLM's options."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from nanoserve.common.config.setting_checks import check_boolean
from nanoserve.common.errors import NanoserveError, invalid_setting, quote

# With these values, an option that takes a number, a name or JSON asks for nothing.
_EMPTY_VALUES = "", "0", "{}", "[]", "false"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Alias:
    """An option that one of our settings stands for, maybe under the same name.

    A value that is translated to None means the setting's default.
    """

    setting: str
    values: Mapping[str, object] = field(default_factory=dict)  # vLLM's values, with ours for each
    takes_other_values: bool = True
    # This reads vLLM's ways to write a value. It raises ValueError with what the option must be.
    convert: Callable[[object], object] | None = None
    advice: str = ""  # for a value that is refused
    short_flag: str | None = None
    takes_several: bool = False  # its flag takes all the words up to the next flag
    setting_for_several: str | None = None  # takes several values, with commas between them
    has_variable: bool = False  # its name also makes a NANOSERVE_* variable

    def translate(self, label: str, value: object) -> tuple[str, object]:
        """Returns a setting's name, and a value that has yet to be checked."""
        try:
            if self.setting_for_several and isinstance(value, list | tuple):
                return self._join(value, self.setting_for_several)
            return self.setting, self._translate_value(value)
        except ValueError as error:
            raise self.advise(invalid_setting(f"{label} must be {error}")) from None

    def advise(self, error: NanoserveError) -> NanoserveError:
        return error.reworded(f"{error}; {self.advice}") if self.advice else error

    def _join(self, values: Sequence[object], setting_for_several: str) -> tuple[str, object]:
        if len(values) == 1:
            return self.setting, values[0]
        if not all(isinstance(each, str) and "," not in each for each in values):
            raise ValueError("a list of strings without commas")
        return setting_for_several, ",".join(map(str, values))

    def _translate_value(self, value: object) -> object:
        if self.convert:
            return self.convert(value)
        # The value may be an object that is known by its name, such as torch.float16.
        if str(value) in self.values:
            return self.values[str(value)]
        if not self.takes_other_values:
            raise ValueError(f"one of {', '.join(self.values)}, not {quote(value)}")
        return value


@dataclass(frozen=True)
class Fixed:
    """An option for which we have no setting. A value is accepted if it cannot change an answer."""

    accepted: tuple[str, ...] | None  # None accepts any value
    advice: str = ""  # for a value that is refused
    note: str = ""  # is logged when the option asks for something
    is_switch: bool = False  # its flag takes no value
    short_flag: str | None = None
    takes_several: bool = False
    is_secret: bool = False

    def check(self, label: str, value: object) -> None:
        text = _as_text(check_boolean(label, value) if self.is_switch else value)
        if self.accepted is not None and text not in self.accepted:
            raise invalid_setting(f"{label} {self._describe_limit(self.accepted)}; {self.advice}")
        if self.note and text not in (*_EMPTY_VALUES, "auto"):
            log.warning("%s has no effect: %s", label, self.note)

    @staticmethod
    def _describe_limit(accepted: tuple[str, ...]) -> str:
        if accepted == _EMPTY_VALUES:
            return "is not supported"
        if accepted == ("true",):
            return "cannot be turned off"
        return f"can only be {' or '.join(accepted)}"


def always_on(advice: str) -> Fixed:
    """A switch for what we always do. `advice` is for those who turn it off."""
    return Fixed(("true",), advice, is_switch=True)


def only(*accepted: str, advice: str, short_flag: str | None = None) -> Fixed:
    return Fixed(accepted, advice, short_flag=short_flag)


def refused(
    advice: str, is_switch: bool = False, takes_several: bool = False, is_secret: bool = False
) -> Fixed:
    """An option that is accepted only if it is off or empty."""
    return Fixed(
        _EMPTY_VALUES, advice, is_switch=is_switch, takes_several=takes_several, is_secret=is_secret
    )


def _as_text(value: object) -> str:
    """Writes a keyword's value as a flag would have it."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=str, skipkeys=True)
    return f"{value:g}" if isinstance(value, float) else str(value)
