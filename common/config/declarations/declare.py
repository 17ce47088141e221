"""What the declarations of settings are written with."""

from dataclasses import field
from typing import Any

from nanoserve.common.config.setting_checks import Component, SettingSpec

# The usual groups of components that read a setting. `LLM` does the work of all three services, so
# it takes their settings too, except those that concern serving clients over a network.
ROUTER: tuple[Component, ...] = ("llm", "serve", "router")
SCHEDULER: tuple[Component, ...] = ("llm", "serve", "scheduler")
WORKER: tuple[Component, ...] = ("llm", "serve", "worker")
ROUTER_AND_WORKER: tuple[Component, ...] = ("llm", "serve", "router", "worker")
ROUTER_NOT_LLM: tuple[Component, ...] = ("serve", "router")
SERVICES: tuple[Component, ...] = ("router", "scheduler", "worker")

SECONDS_RANGE = {"minimum": 0.1, "maximum": 86400}


def setting(
    default: object, value_type: type, read_by: tuple[Component, ...], help: str, **limits: Any
) -> Any:
    """Declares a field of Settings. `limits` are further fields of SettingSpec."""
    spec = SettingSpec(value_type, read_by, help, default, **limits)
    return field(default=default, repr=not spec.is_secret, metadata={"spec": spec})
