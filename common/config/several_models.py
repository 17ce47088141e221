"""The settings of each model, when one router serves several.

A model is written as one word: its name, and then any settings of its own, as in
`intfloat/e5-small-v2,dtype=float32,served_model_name=e5`. The setting `models` holds such words.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nanoserve.common.config.files import find_path
from nanoserve.common.config.keywords import Keywords
from nanoserve.common.config.setting_checks import Component
from nanoserve.common.config.settings import SPECS, Settings, specs_for
from nanoserve.common.errors import NanoserveError, Reason, quote

# These apply to every model, unless a model gives a value of its own.
SHARED_SETTINGS = (
    *("device", "attention_backend", "cpu_kernels", "num_threads", "enforce_eager"),
    *("gpu_memory_utilization", "scheduling_policy", "max_waiting"),
    *("step_timeout", "load_timeout", "recovery_timeout"),
)
# These describe one model, and never pass to another. A new setting that `LLM` takes is among them
# unless it is excepted here, because that is the safe side. All other settings are the server's.
OWN_SETTINGS = (
    *(
        name
        for name in specs_for("llm")
        if name not in (*SHARED_SETTINGS, "profile", "heartbeat_timeout")
    ),
    "scheduler_address",
)

_ALL_KEYWORDS = Keywords(SPECS)
# Only a comma before NAME= ends a value, so a value may be a list or JSON.
_BEFORE_A_SETTING = re.compile(r",(?=[\w-]+=)")


def settings_of_each_model(server: Settings, component: Component) -> list[Settings]:
    """Returns complete settings for each model, in order. `component` is "serve" or "router"."""
    if server.models is None:
        return [server]
    words = _split_words(server.models)
    if server.model or not words:
        raise NanoserveError(Reason.INVALID_SETTING, "give either model or models")
    if len(words) > 1:
        _refuse_settings_without_a_model(server)
    models = [replace(server, models=None, **_parse_model(word, component)) for word in words]

    names = [name for each in models for name in each.model_names]
    for name in names:
        if names.count(name) > 1:
            message = f"two models are named {quote(name)}; give one of them a served_model_name"
            raise NanoserveError(Reason.INVALID_SETTING, message)
    return models


def settings_for_router(server: Settings, models: Sequence[Settings]) -> Settings:
    """The reverse of `settings_of_each_model`, for the settings that a router reads."""
    if len(models) == 1:
        return models[0]
    words = []
    for each in models:
        pairs = [
            f"{name}={getattr(each, name)}"
            for name in specs_for("router")
            if name not in ("model", "models") and getattr(each, name) != getattr(server, name)
        ]
        words.append(",".join([each.model, *pairs]))
    return replace(server, models=shlex.join(words))


def setting_for_words(words: Sequence[str]) -> dict[str, str]:
    """Turns the models that a command line names into the setting `model` or `models`."""
    if len(words) == 1 and not _BEFORE_A_SETTING.search(words[0]):
        return {"model": words[0]}
    return {"models": shlex.join(words)}


@contextmanager
def naming_the_model(name: str | None) -> Iterator[None]:
    """Starts the message of an error with the model's name, unless that is None."""
    try:
        yield
    except NanoserveError as error:
        if name is None:
            raise
        raise error.reworded(f"model {quote(name)}: {error}") from error


def _parse_model(word: str, component: Component) -> dict[str, Any]:
    """Returns the checked settings that one model's word gives, `model` among them."""
    parts = _BEFORE_A_SETTING.split(word)
    # The name of a local folder may itself look like settings, as "run,lr=0.1" does.
    lengths = range(len(parts), 1, -1)
    length = next((each for each in lengths if find_path(",".join(parts[:each]))), 1)
    given = {"model": ",".join(parts[:length])}
    with naming_the_model(given["model"]):
        for pair in parts[length:]:
            keyword, _, value = pair.partition("=")
            keyword = keyword.replace("-", "_")
            if keyword in given:
                raise NanoserveError(Reason.INVALID_SETTING, f"{keyword} is given twice")
            name = _ALL_KEYWORDS.setting_of(keyword)
            if name and name not in (*OWN_SETTINGS, *SHARED_SETTINGS):
                message = f"{keyword} is a setting of the whole server, and not of one model"
                raise NanoserveError(Reason.INVALID_SETTING, message)
            if name and name not in specs_for(component):
                message = f"nanoserve {component} does not take {keyword}"
                raise NanoserveError(Reason.INVALID_SETTING, message)
            given[keyword] = value
        return Keywords(specs_for(component)).check(given)


def _refuse_settings_without_a_model(server: Settings) -> None:
    """In `serve A B --quantization int8`, the flag could mean A, B or both. We do not guess."""
    for name in OWN_SETTINGS:
        if getattr(server, name) != getattr(Settings, name):
            advice = f"write it after the name of each model that it is for, as in MODEL,{name}=..."
            message = f"{name} describes one model, and several are given; {advice}"
            raise NanoserveError(Reason.INVALID_SETTING, message)


def _split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        message = f"cannot split models into words: {error}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
