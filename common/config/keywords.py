"""Turns what a user gave, under our names or under vLLM's, into checked values of settings."""

from collections.abc import Mapping
from typing import Any

from nanoserve.common.config.setting_checks import SettingSpec, check_boolean
from nanoserve.common.config.vllm.kinds import Alias, Fixed
from nanoserve.common.config.vllm.options import OPTIONS, opposite_name
from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion


class Keywords:
    """The keywords that stand for some settings: their names, and vLLM's options."""

    def __init__(self, specs: Mapping[str, SettingSpec]) -> None:
        self._specs = specs
        # A setting's own name is an alias that changes nothing, unless the table has it.
        self.options: dict[str, Alias | Fixed] = {name: Alias(name) for name in specs}
        for keyword, option in OPTIONS.items():
            if isinstance(option, Fixed) or option.setting in specs:
                self.options[keyword] = option
        # The keywords that mean the opposite of a switch, each with that switch.
        self.opposites: dict[str, str] = {}
        for keyword in filter(self.is_switch, self.options):
            self.opposites[f"no_{keyword}"] = keyword
            if opposite := opposite_name(keyword):
                self.opposites[opposite] = keyword

    def __contains__(self, keyword: str) -> bool:
        return keyword in self.options or keyword in self.opposites

    def setting_of(self, keyword: str) -> str | None:
        option = self.options.get(self.opposites.get(keyword, keyword))
        return option.setting if isinstance(option, Alias) else None

    def is_switch(self, keyword: str) -> bool:
        option = self.options[keyword]
        if isinstance(option, Fixed):
            return option.is_switch
        return self._specs[option.setting].value_type is bool

    def is_secret(self, keyword: str) -> bool:
        option = self.options[keyword]
        if isinstance(option, Fixed):
            return option.is_secret
        return self._specs[option.setting].is_secret

    def check(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Returns the values by their settings' names. A keyword that is None is left out."""
        values: dict[str, Any] = {}
        for keyword, value in given.items():
            if keyword not in self:
                message = f"unknown setting {quote(keyword)}{suggestion(keyword, self.options)}"
                raise NanoserveError(Reason.INVALID_SETTING, message)
            if value is None:
                continue
            for name, checked in self.check_one(keyword, value, label=keyword).items():
                if name in values:
                    raise NanoserveError(Reason.INVALID_SETTING, f"{name} is given under two names")
                values[name] = checked
        return values

    def check_one(self, keyword: str, value: object, label: str) -> dict[str, Any]:
        """Returns the one setting that the keyword gives, or none. An error names `label`."""
        if keyword in self.opposites:
            value = not check_boolean(label, value)
            keyword = label = self.opposites[keyword]
        option = self.options[keyword]
        if isinstance(option, Fixed):
            option.check(label, value)
            return {}
        name, value = option.translate(label, value)
        spec = self._specs[name]
        if value is None:
            return {name: spec.default}
        try:
            return {name: spec.check(label, value)}
        except NanoserveError as error:
            raise option.advise(error) from None
