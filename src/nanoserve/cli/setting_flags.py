"""The flags for settings, generated from their declarations and the table of vLLM's options."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from nanoserve.common.config.files import find_path
from nanoserve.common.config.keywords import Keywords
from nanoserve.common.config.setting_checks import PREFIX, Component, SettingSpec
from nanoserve.common.config.settings import specs_for, with_variables
from nanoserve.common.config.several_models import setting_for_words
from nanoserve.common.config.vllm.kinds import Alias, Fixed
from nanoserve.common.errors import NanoserveError, Reason

_MODEL_SETTINGS = "model", "models"


def flag_name(name: str) -> str:
    """Turns max_num_seqs into --max-num-seqs."""
    return f"--{name.replace('_', '-')}"


def add_setting_flags(
    parser: argparse.ArgumentParser,
    specs: Mapping[str, SettingSpec],
    title: str = "settings",
    takes_lists: bool = False,
) -> None:
    """Adds a flag for each keyword. Values stay text, for `Keywords` to check.

    With `takes_lists`, a flag takes several words if vLLM's does. That suits only a command whose
    other words come first.
    """
    keywords = Keywords(specs)
    own_group = parser.add_argument_group(f"{title} (also NANOSERVE_* variables)")
    vllm_group = parser.add_argument_group("vLLM's names for settings")
    names = list(keywords.options)
    for keyword, option in keywords.options.items():
        flags = [flag_name(keyword), *filter(None, [option.short_flag])]
        details: dict[str, Any] = {"help": _help_text(keyword, option, specs)}
        if keywords.is_switch(keyword):
            details["action"] = argparse.BooleanOptionalAction
        else:
            details["metavar"] = _metavar(keyword, option, specs)
            details["nargs"] = "+" if takes_lists and option.takes_several else None
        group = own_group if keyword in specs else vllm_group
        group.add_argument(*flags, **details)
    for keyword in keywords.opposites:
        if not keyword.startswith("no_"):  # argparse has added those
            names.append(keyword)
            action = argparse.BooleanOptionalAction
            vllm_group.add_argument(flag_name(keyword), action=action, help=argparse.SUPPRESS)
    parser.set_defaults(setting_keywords=names)


def given_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The values of the flags that `add_setting_flags` added, and that were given."""
    given = {keyword: getattr(arguments, keyword) for keyword in arguments.setting_keywords}
    return {keyword: value for keyword, value in given.items() if value is not None}


def service_values(
    arguments: argparse.Namespace, environ: Mapping[str, str] = os.environ
) -> dict[str, Any]:
    """The checked settings that a service was given: by flag, else by config file or variable."""
    service: Component = arguments.command
    specs = specs_for(service)
    keywords = Keywords(specs)
    saved = {}
    if arguments.config:
        from nanoserve.common.config.config_file import read_config_file  # imports PyYAML

        saved = read_config_file(arguments.config, service)
    given = given_keywords(arguments)
    _refuse_models_among_keys(given, keywords)

    named = getattr(arguments, "model_argument", None)
    if named and _has_model(given):
        raise NanoserveError(Reason.INVALID_SETTING, "the model is given twice")
    has_variable = any(environ.get(PREFIX + name.upper()) for name in _MODEL_SETTINGS)
    if not (named or _has_model(given) or _has_model(saved) or has_variable):
        named = _take_model_from_names(given)
    if named:
        given |= setting_for_words(named) if "models" in specs else {"model": named}
    if _has_model(given):
        saved = {name: value for name, value in saved.items() if name not in _MODEL_SETTINGS}
    return with_variables(saved | keywords.check(given), service, environ)


def _has_model(settings: Mapping[str, object]) -> bool:
    return any(name in settings for name in _MODEL_SETTINGS)


def _take_model_from_names(given: dict[str, Any]) -> list[str]:
    """In `serve --served-model-name NAME MODEL`, the flag has taken the model too."""
    names = given.get("served_model_name", [])
    return [names.pop()] if len(names) > 1 else []


def _refuse_models_among_keys(given: Mapping[str, object], keywords: Keywords) -> None:
    """In `serve --api-key KEY MODEL`, the model's name must not become a second key."""
    for keyword, words in given.items():
        if not isinstance(words, list) or not keywords.is_secret(keyword):
            continue
        if any("/" in word or find_path(word) for word in words[1:]):
            problem = f"{flag_name(keyword)} takes several keys, and one of them looks like a model"
            advice = "name the model first, or write the keys as --api-keys KEY,KEY"
            raise NanoserveError(Reason.INVALID_SETTING, f"{problem}; {advice}")


def _help_text(keyword: str, option: Alias | Fixed, specs: Mapping[str, SettingSpec]) -> str:
    if isinstance(option, Fixed):
        return argparse.SUPPRESS
    if keyword not in specs:
        return f"Sets {flag_name(option.setting)}."
    spec = specs[keyword]
    if spec.value_type is bool or spec.default in (None, ""):
        return spec.help
    return f"{spec.help} Default: {spec.default}."


def _metavar(keyword: str, option: Alias | Fixed, specs: Mapping[str, SettingSpec]) -> str:
    if isinstance(option, Fixed):
        return "VALUE"
    spec = specs[option.setting]
    if spec.choices and keyword in specs:
        return "|".join(map(str, spec.choices))
    return "TEXT" if spec.value_type is str else "N"
