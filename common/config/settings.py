"""Builds the settings from keywords, flags and variables. They are declared in declarations/."""

import json
import logging
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from nanoserve.common.config.declarations.cluster import ClusterSettings
from nanoserve.common.config.declarations.engine import EngineSettings
from nanoserve.common.config.declarations.model import ModelSettings
from nanoserve.common.config.declarations.server import ServerSettings
from nanoserve.common.config.keywords import Keywords
from nanoserve.common.config.setting_checks import (
    PREFIX,
    Component,
    SettingSpec,
    is_from_kubernetes,
)
from nanoserve.common.config.vllm.kinds import Alias
from nanoserve.common.config.vllm.options import KEY_VARIABLE, OPTIONS
from nanoserve.common.config.vllm.values import is_list_of_names
from nanoserve.common.errors import NanoserveError, Reason

CLIENT_KEY_VARIABLE = "NANOSERVE_API_KEY"
_KEY_SETTINGS = {"api_key", "api_keys", "keys_file"}

log = logging.getLogger(__name__)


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

        Only the settings that `component` reads are accepted, under our names or under vLLM's.
        None counts as not given.
        """
        values = Keywords(specs_for(component)).check(given)
        return cls(**with_variables(values, component, environ))

    def environment(self, component: Component) -> dict[str, str]:
        """The environment for a child process. Of our variables, it has only those that it reads.

        This keeps secrets from the services that do not need them.
        """
        environ = {name: text for name, text in os.environ.items() if not name.startswith(PREFIX)}
        environ.pop(KEY_VARIABLE, None)
        for name in specs_for(component):
            value = getattr(self, name)
            if value is not None:
                environ[PREFIX + name.upper()] = str(value)
        return environ

    @property
    def model_names(self) -> list[str]:
        """All the names that clients may use."""
        if self.served_model_name and is_list_of_names(self.served_model_name):
            return list(json.loads(self.served_model_name))
        return [self.served_model_name or self.model]

    @property
    def model_name(self) -> str:
        """The name in logs and metrics."""
        return self.model_names[0]

    @property
    def adapter_paths(self) -> dict[str, str]:
        """`lora_modules`, by name."""
        return dict(word.split("=", 1) for word in shlex.split(self.lora_modules or ""))

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_dir or self.lora_modules)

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
        is_method = self.speculative_model in ("auto", "ngram", "none")
        return None if is_method else self.speculative_model


SPECS: dict[str, SettingSpec] = {each.name: each.metadata["spec"] for each in fields(Settings)}
_ALIASES_WITH_VARIABLES = [
    keyword for keyword, each in OPTIONS.items() if isinstance(each, Alias) and each.has_variable
]
# Maps each environment variable to its keyword.
VARIABLES = {PREFIX + keyword.upper(): keyword for keyword in (*SPECS, *_ALIASES_WITH_VARIABLES)}


def specs_for(component: Component) -> dict[str, SettingSpec]:
    return {name: spec for name, spec in SPECS.items() if component in spec.read_by}


def with_variables(
    given: Mapping[str, Any], component: Component, environ: Mapping[str, str]
) -> dict[str, Any]:
    """Adds the settings that only variables give to the checked values in `given`."""
    specs = specs_for(component)
    keywords = Keywords(specs)
    values = dict(given)

    def read(variable: str, keyword: str) -> None:
        name = keywords.setting_of(keyword)
        text = environ[variable]
        if name is None or name in values or is_from_kubernetes(variable, text):
            return
        if text:
            values.update(keywords.check_one(keyword, text, label=variable))
        elif specs[name].is_protective or specs[name].is_secret:
            message = f"{variable} is empty; give it a value, or unset it to go without"
            raise NanoserveError(Reason.INVALID_SETTING, message)

    for variable in environ:
        if variable in VARIABLES:
            read(variable, VARIABLES[variable])
    # A deployment that moves from vLLM must not lose its key.
    if KEY_VARIABLE in environ and "api_key" in specs and not values.keys() & _KEY_SETTINGS:
        read(KEY_VARIABLE, "api_key")
        note = "clients need the key in %s; give it to nanoserve's commands in %s"
        log.warning(note, KEY_VARIABLE, CLIENT_KEY_VARIABLE)
    if "model" in specs and "model" not in values and "models" not in values:
        message = "no model is given: name a Hugging Face model or a folder"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return values
