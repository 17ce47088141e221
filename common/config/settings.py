"""Builds the settings from keywords, flags and variables. They are declared in declarations/."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from nanoserve.common.config.declarations.cluster import ClusterSettings
from nanoserve.common.config.declarations.engine import EngineSettings
from nanoserve.common.config.declarations.model import ModelSettings
from nanoserve.common.config.declarations.server import ServerSettings
from nanoserve.common.config.setting_checks import (
    PREFIX,
    Component,
    SettingSpec,
    is_from_kubernetes,
)
from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

# Other names for settings, as vLLM has them.
ALIASES = {"max_model_len": "max_seq_len"}
CLIENT_KEY_VARIABLE = "NANOSERVE_API_KEY"


# A dataclass takes the fields of its last base first.
@dataclass(frozen=True)
class Settings(ClusterSettings, ServerSettings, EngineSettings, ModelSettings):
    """The values of all the settings. Use `resolve` to build them from what a user gave."""

    @classmethod
    def resolve(
        cls,
        component: Component,
        given: Mapping[str, object],
        environ: Mapping[str, str] = os.environ,
    ) -> "Settings":
        """Takes each setting from `given`, or else from `environ`, or else uses its default.

        Only the settings that `component` reads are accepted. None counts as not given.
        """
        specs = specs_for(component)
        values = check_keywords(given, specs)
        remaining = {name: spec for name, spec in specs.items() if name not in values}
        values |= _check_variables(environ, remaining)
        if "model" in specs and "model" not in values and "models" not in values:
            message = "no model is given: name a Hugging Face model or a folder"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        return cls(**values)

    def environment(self, component: Component) -> dict[str, str]:
        """The environment for a child process. Of our variables, it has only those that it reads.

        This keeps secrets from the services that do not need them.
        """
        environ = {name: text for name, text in os.environ.items() if not name.startswith(PREFIX)}
        for name in specs_for(component):
            value = getattr(self, name)
            if value is not None:
                environ[PREFIX + name.upper()] = str(value)
        return environ

    @property
    def model_name(self) -> str:
        """The name that clients use."""
        return self.served_model_name or self.model

    @property
    def num_ranks(self) -> int:
        """The number of workers in a replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def num_local_ranks(self) -> int:
        """The number of workers on this host."""
        return self.ranks_per_host or self.num_ranks

    @property
    def draft_model(self) -> str | None:
        """The speculative model, if it is a real model that workers must load."""
        return None if self.speculative_model == "ngram" else self.speculative_model


SPECS: dict[str, SettingSpec] = {each.name: each.metadata["spec"] for each in fields(Settings)}
# Maps each environment variable to the name of its setting.
VARIABLES = {PREFIX + name.upper(): ALIASES.get(name, name) for name in (*SPECS, *ALIASES)}


def specs_for(component: Component) -> dict[str, SettingSpec]:
    return {name: spec for name, spec in SPECS.items() if component in spec.read_by}


def check_keywords(given: Mapping[str, object], specs: Mapping[str, SettingSpec]) -> dict[str, Any]:
    """Returns the given values by their settings' names, and with their settings' types."""
    values = {}
    for keyword, value in given.items():
        name = ALIASES.get(keyword, keyword)
        if name not in specs:
            message = f"unknown setting {quote(keyword)}{suggestion(keyword, specs)}"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        if value is None:
            continue
        if name in values:
            raise NanoserveError(Reason.INVALID_SETTING, f"{name} is given under two names")
        values[name] = specs[name].check(keyword, value)
    return values


def _check_variables(
    environ: Mapping[str, str], specs: Mapping[str, SettingSpec]
) -> dict[str, Any]:
    values = {}
    for variable, text in environ.items():
        name = VARIABLES.get(variable, "")
        if name not in specs or name in values or is_from_kubernetes(variable, text):
            continue
        spec = specs[name]
        if text:
            values[name] = spec.check(variable, text)
        elif spec.is_protective or spec.is_secret:
            message = f"{variable} is empty; give it a value, or unset it to go without"
            raise NanoserveError(Reason.INVALID_SETTING, message)
    return values
